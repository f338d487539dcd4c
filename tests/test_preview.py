"""Previews over plain HTTP. What needs a browser is in test_browser.py."""

import hashlib
import os
import socket
from urllib.parse import urlsplit

import pytest
from websockets.sync.client import connect

from harness.api import Api
from harness.host import MIB, eventually
from harness.sockets import PATIENCE
from harness.web import replying, serve

NAVIGATION = {"Upgrade-Insecure-Requests": "1"}


@pytest.fixture(scope="module")
def web_server(shared_box):
    process = serve(shared_box, "127.0.0.1:8000", "::1:8001")
    yield
    shared_box.api.call("DELETE", f"{shared_box.route}/exec-stream/{process}")


@pytest.fixture
def prefix(box, web_server):
    return f"{box.route}/preview/8000"


class Link:
    """A preview's own origin, reached with no token of the daemon's."""

    def __init__(self, box, port, **fields):
        self.url = urlsplit(box.call("preview-url", port=port, **fields)["url"])
        self.api, self.origin = box.api, f"{self.url.scheme}://{self.url.netloc}"

    def request(self, target="/", method="GET", **headers):
        sent = {"Host": self.url.netloc, "Cookie": self.url.query}
        sent |= {name.replace("_", "-"): value for name, value in headers.items()}
        return Api(self.api.port).request(method, target, headers=sent)


def test_a_request_arrives_as_it_was_sent(api, prefix):
    headers = {
        "Authorization": "Bearer x",
        "Cookie": "a=1; sandfork_grant=x; b=2",
        "TE": "trailers",
        "X-A": "b",
    }
    reply = api.request("PROPFIND", f"{prefix}/a%2Fb/?x=%20+&token=t&status=207&&y", headers=headers)
    assert (reply.status, reply.headers["content-security-policy"]) == (207, "sandbox")
    assert (reply.json["method"], reply.json["target"]) == ("PROPFIND", "/a%2Fb/?x=%20+&status=207&&y")
    expected = {"host": "localhost:8000", "cookie": "a=1; b=2", "x-a": "b", "accept-encoding": "identity"}
    assert reply.json["headers"] == expected
    bare, slash = (api.call("GET", prefix + end) for end in ["", "/"])
    assert bare["target"] == slash["target"] == "/"
    eventually(lambda: api.call("GET", prefix)["peer_port"] == api.call("GET", prefix)["peer_port"])


def test_bodies_and_events_stream(api, prefix):
    body = os.urandom(3 * MIB)
    for data in [body, iter([body[:5], body[5:]])]:
        assert api.call("PUT", prefix, data=data)["sha256"] == hashlib.sha256(body).hexdigest()
    with api.stream("GET", f"{prefix}/events") as events:
        assert events.readline() == b"data: one\n"
        api.call("GET", f"{prefix}/proceed")
        assert events.read() == b"\ndata: two\n\n"


@pytest.mark.parametrize("port", [8000, 8001], ids=["127.0.0.1", "::1"])
def test_loopback_listeners_and_websockets(api, box, web_server, port):
    route, link = f"{box.route}/preview/{port}/", Link(box, port)
    assert api.call("GET", route)["headers"]["host"] == f"localhost:{port}"
    for url in [f"ws://127.0.0.1:{api.port}{route}", f"ws://{link.url.netloc}/?{link.url.query}"]:
        with connect(
            url, sock=socket.create_connection(("127.0.0.1", api.port)), subprotocols=["hmr"]
        ) as web:
            web.send("hello")
            assert (web.subprotocol, web.recv(PATIENCE)) == ("hmr", f"hello localhost:{port}")


def test_redirects_and_cookies_stay_under_the_prefix(api, box, prefix):
    for given, expected in {
        "/login?a=1#b": f"{prefix}/login?a=1#b",
        "next": f"{prefix}/dir/next",
        "http://localhost:8000/x": f"{prefix}/x",
        "../../../../exec": f"{prefix}/exec",
        f"{api.url}/sandboxes": f"{prefix}/sandboxes",
        "https://example.com/x": "https://example.com/x",
    }.items():
        reply = api.request("GET", f"{prefix}/dir/page" + replying(f"Location: {given}", status=307))
        assert (reply.status, reply.headers["location"]) == (307, expected)

    cookies = ["a=1; Path=/; Domain=localhost; HttpOnly", "b=2", "sandfork_grant=x", "=sandfork_grant=x"]
    query = replying(*(f"Set-Cookie: {cookie}" for cookie in cookies), 'Clear-Site-Data: "*"', "Location: /x")
    headers = api.request("GET", f"{prefix}/dir/page{query}").headers
    assert headers.get_all("set-cookie") == [f"a=1; HttpOnly; Path={prefix}", f"b=2; Path={prefix}/dir"]
    assert "clear-site-data" not in headers
    link = Link(box, 8000)
    headers = link.request(f"/{query}").headers
    assert headers.get_all("set-cookie") == ["a=1; Path=/; HttpOnly", "b=2"]
    assert headers["location"] == f"{link.origin}/x"


def test_failures_say_what_is_wrong(api, box, prefix):
    api.request("GET", f"{box.route}/preview/9").refused(
        502, "not_listening", "nothing is listening on port 9"
    )
    api.request("GET", f"{prefix}/garbage").refused(502, "bad_reply", "8000")
    api.request("GET", "/sandboxes/nobody/preview/80").refused(404, "sandbox_not_found")
    for port in ["0", "65536", "http"]:
        api.request("GET", f"{box.route}/preview/{port}/").refused(400, "invalid_request", "port")
    box.request("preview-url", port=80, ttl_secs=0).refused(400, "invalid_request", "ttl_secs")


def test_an_origin_needs_its_own_grant_and_is_closed_to_others(api, box, prefix):
    link = Link(box, 8000)
    assert link.origin == f"http://8000-{box.id}.localhost:{api.port}"
    arrived = link.request("/sandboxes", "POST", Origin=link.origin, Authorization="Bearer app").json[
        "headers"
    ]
    assert (arrived["origin"], arrived["authorization"]) == ("http://localhost:8000", "Bearer app")
    assert "cookie" not in arrived
    assert link.request(f"/?a&{link.url.query}", Cookie="").json["target"] == "/?a"

    stretched = link.url.query.replace("=", "=1")
    for cookie in ["", stretched, Link(box, 8001).url.query, Link(api.create(), 8000).url.query]:
        link.request(Cookie=cookie).refused(401, "unauthorized")
    link.request(Origin=Link(box, 8001).origin).refused(403, "forbidden")
    link.request(Sec_Fetch_Site="same-site", Sec_Fetch_Dest="script").refused(403, "forbidden")
    brief = Link(box, 8000, ttl_secs=1)
    eventually(lambda: brief.request().status == 401)


def test_the_command_prints_a_link(cli, box):
    assert cli("preview", "shared", "80").startswith(
        f"http://80-{box.id}.localhost:{box.api.port}/?sandfork_grant="
    )


def test_with_a_token_a_domain_a_restart_and_idleness(daemon):
    flags = ["--preview-domain", "https://preview.test"]
    api = daemon.start(*flags, token="s3cret", SANDFORK_LOG="debug")
    box = api.create()
    serve(box, "127.0.0.1:8000")
    prefix, stranger, link = f"{box.route}/preview/8000", Api(api.port), Link(box, 8000)
    assert link.origin == f"https://8000-{box.id}.preview.test"
    stranger.request("GET", prefix).refused(401, "unauthorized")
    stranger.request("GET", f"{prefix}/?{link.url.query}").refused(401, "unauthorized")
    reply = stranger.request(
        "GET", prefix + replying("Location: /x") + "&token=s3cret", headers={"Referer": "s3cret"}
    )
    assert reply.headers["location"] == f"{prefix}/x?token=s3cret"

    moved = stranger.request("GET", f"{prefix}/a?b=1&token=s3cret", headers=NAVIGATION).headers["location"]
    assert moved.startswith(f"{link.origin}/a?b=1&sandfork_grant=")
    reply = link.request(moved.removeprefix(link.origin), Cookie="", **NAVIGATION)
    assert (reply.status, reply.headers["location"]) == (303, f"{link.origin}/a?b=1")
    assert "HttpOnly; SameSite=Lax; Secure" in reply.headers["set-cookie"]
    assert b"s3cret" not in link.request("/seen?token=s3cret", Authorization="Bearer s3cret").body
    assert "s3cret" not in daemon.log()
    assert (daemon.data_dir / "state/preview-key").stat().st_mode & 0o777 == 0o600

    daemon.terminate()
    daemon.start(*flags, token="s3cret")
    assert box.describe()["state"] == "suspended"
    assert link.request().status == 200
    with api.stream("GET", f"{prefix}/events") as events:
        api.call("PATCH", box.route, {"idle_suspend_secs": 1})
        with pytest.raises(AssertionError):
            eventually(lambda: box.describe()["state"] == "suspended", 2)
        api.call("GET", f"{prefix}/proceed")
        assert events.read().endswith(b"two\n\n")
    eventually(lambda: box.describe()["state"] == "suspended")
