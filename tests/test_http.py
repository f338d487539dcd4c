"""What holds on every route."""

import socket
import uuid

import pytest

from harness.host import MIB

JSON = {"Content-Type": "application/json"}
PATH = {"path": "/x"}
# Each with a body that would be valid.
SANDBOX_ROUTES = [
    ("GET", "", None),
    ("PATCH", "", {}),
    ("DELETE", "", {}),
    *[("POST", f"/{op}", {}) for op in ("snapshot", "suspend", "fork")],
    ("POST", "/rollback", {"snapshot_id": "x"}),
    ("POST", "/exec", {"command": "true"}),
    *[("POST", f"/{op}", PATH) for op in ("read-file", "readlink", "list-dir", "stat", "mkdir", "remove")],
    ("POST", "/write-file", PATH | {"content_base64": ""}),
    ("POST", "/chmod", PATH | {"mode": 0}),
    ("POST", "/chown", PATH | {"uid": 0, "gid": 0}),
    ("POST", "/truncate", PATH | {"size": 0}),
    *[("POST", f"/{op}", {"from": "/x", "to": "/y"}) for op in ("rename", "copy")],
    ("POST", "/symlink", {"target": "/x", "link_path": "/y"}),
    *[(method, f"/{op}?path=/x", None) for method in ("GET", "PUT") for op in ("files", "archive")],
]
SNAPSHOT_ROUTES = [
    ("DELETE", "/snapshots/nothing", {}),
    ("POST", "/snapshots/nothing/resume", {}),
    ("POST", "/snapshots/nothing/fork", {}),
    ("GET", "/snapshots/nothing/export", None),
    ("DELETE", "/snapshots/history/nothing", {}),
    ("POST", "/snapshots/history/nothing/restore", {}),
]
LISTS = ["/sandboxes", "/sandboxes/history", "/snapshots", "/snapshots/history"]
ROUTES = [
    *[(method, f"/sandboxes/nothing{rest}", body) for method, rest, body in SANDBOX_ROUTES],
    *SNAPSHOT_ROUTES,
    *[("GET", route, None) for route in (*LISTS, "/status", "/events", "/sandboxes/by-name/nothing")],
    ("POST", "/sandboxes", {}),
    ("POST", "/sandboxes/get-or-create", {"name": "x"}),
    ("POST", "/snapshots/import", None),
]


def exchange(api, request):
    with socket.create_connection(("127.0.0.1", api.port)) as connection:
        connection.sendall(request)
        with connection.makefile("rb") as reply:
            return reply.read()


def test_a_missing_thing_is_called_by_its_kind(api):
    for method, rest, body in SANDBOX_ROUTES:
        reply = api.request(method, f"/sandboxes/nothing{rest}", body)
        reply.refused(404, "sandbox_not_found", "sandbox not found: nothing")
    for method, route, body in SNAPSHOT_ROUTES:
        api.request(method, route, body).refused(404, "snapshot_not_found", "nothing")


def test_no_route_ignores_a_query_key_or_a_field(api):
    for method, route, body in ROUTES:
        extended = route + ("&" if "?" in route else "?") + "surprise=1"
        api.request(method, extended, body).refused(400, "invalid_request", "surprise")
        if body is not None:
            api.request(method, route, body | {"surprise": 1}).refused(400, "invalid_request", "surprise")


def test_unknown_routes_and_methods(api):
    api.request("GET", "/nowhere").refused(404, "route_not_found", "/nowhere")
    api.request("GET", "/sandboxes/%ff").refused(400, "invalid_request", "UTF-8")
    reply = api.request("PUT", "/sandboxes")
    reply.refused(405, "method_not_allowed", "PUT")
    assert "POST" in reply.headers["allow"]


def test_a_bad_query_value_is_named_and_changes_nothing(api, box):
    api.request("DELETE", box.route, keep="no").refused(400, "invalid_request", "keep")
    api.request("POST", f"{box.route}/snapshot", stop="0").refused(400, "invalid_request", "stop")
    api.request("POST", "/snapshots/x/resume", retain_history="").refused(400, "invalid_request", "retain_")
    api.request("GET", f"{box.route}/files").refused(400, "invalid_request", "path")
    assert box.id in api.sandboxes()


def test_bad_bodies(api, box):
    route = f"{box.route}/exec"
    for malformed in (b"{", b'{"command": "true"} x', b'{"command": "\xff"}', b'["true"]', b"null"):
        api.request("POST", route, data=malformed, headers=JSON).refused(400, "invalid_request", "JSON")
        api.request("POST", "/sandboxes", data=malformed).refused(400, "invalid_request")
    api.request("POST", route).refused(422, "invalid_field", "command")
    api.request("POST", route, {"command": "true", "args": ["a", 1]}).refused(422, "invalid_field", "args[1]")
    api.request("POST", route, data=b'{"command": "true"}').refused(415, "unsupported_media_type")


def test_an_early_error_reaches_a_client_that_is_still_sending(api, box):
    route, megabyte = f"{box.route}/write-file", b" " * MIB
    api.request("POST", route, data=megabyte * 129, headers=JSON).refused(413, "too_large", "128 MiB")
    api.request("POST", route, data=iter([megabyte] * 129), headers=JSON).refused(413, "too_large", "128 MiB")
    api.request("PUT", "/sandboxes/x/files?path=/x", data=megabyte * 50).refused(404, "sandbox_not_found")


def test_a_post_needs_no_body_length_or_type(api):
    reply = exchange(api, b"POST /sandboxes HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n\r\n")
    assert reply.startswith(b"HTTP/1.1 200 OK\r\n")
    assert api.call("POST", "/sandboxes", data=b'{"name": "unlabelled"}')["id"] in api.sandboxes()


@pytest.mark.parametrize("route", ["/healthz", "/nowhere"])
def test_every_reply_has_a_request_id(api, route):
    def request_id(given):
        return api.request("GET", route, headers=given and {"X-Request-Id": given}).headers["x-request-id"]

    assert request_id(" mine-1 ") == "mine-1"
    assert len({uuid.UUID(request_id(unusable)) for unusable in (None, "two words", "x" * 201)}) == 3


def test_health(api):
    reply = api.request("GET", "/healthz")
    assert (reply.status, reply.body) == (200, b"ok")
