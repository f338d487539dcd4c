"""Plain HTTP, with nothing between a test and the wire."""

import http.client
import json as jsonlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from harness.box import Box

# What a client sees when the daemon breaks a connection.
BROKEN = (http.client.HTTPException, ConnectionError)


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self) -> Any:
        assert self.headers["content-type"] == "application/json", self.body[:500]
        assert int(self.headers["content-length"]) == len(self.body)
        return jsonlib.loads(self.body)

    def refused(self, status: int, code: str, mentioning: str = "") -> None:
        assert self.status == status, self.body[:500]
        assert self.json["code"] == code, self.body[:500]
        assert self.json["error"]
        assert mentioning in self.json["error"]


@dataclass
class Api:
    port: int
    token: str | None = None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @contextmanager
    def stream(
        self,
        method: str,
        route: str,
        json: Any = None,
        *,
        data: Any = None,
        headers: Any = None,
        **query: Any,
    ) -> Iterator[http.client.HTTPResponse]:
        sent = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        if json is not None:
            data = jsonlib.dumps(json).encode()
            sent["Content-Type"] = "application/json"
        words = {
            key: str(value).lower() if isinstance(value, bool) else value for key, value in query.items()
        }
        target = f"{route}?{urlencode(words)}" if words else route
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, target, data, sent | (headers or {}))
            with closing(connection.getresponse()) as response:
                yield response

    def request(self, method: str, route: str, json: Any = None, **options: Any) -> Reply:
        with self.stream(method, route, json, **options) as response:
            return Reply(response.status, response.headers, response.read())

    def call(self, method: str, route: str, json: Any = None, **options: Any) -> Any:
        """A request that must succeed."""
        reply = self.request(method, route, json, **options)
        assert reply.status in (200, 204), f"{method} {route}: {reply.status} {reply.body[:2000]!r}"
        return reply.json if reply.status == 200 else None

    def box(self, key: str) -> Box:
        return Box(self, key)

    def create(self, **settings: Any) -> Box:
        return self.box(self.call("POST", "/sandboxes", settings)["id"])

    def resume(self, snapshot: str, **query: Any) -> Box:
        return self.box(self.call("POST", f"/snapshots/{snapshot}/resume", **query)["id"])

    def fork(self, snapshot: str, **query: Any) -> Box:
        return self.box(self.call("POST", f"/snapshots/{snapshot}/fork", **query)["id"])

    def restore(self, snapshot: str, **query: Any) -> Box:
        return self.box(self.call("POST", f"/snapshots/history/{snapshot}/restore", **query)["id"])

    def export(self, snapshot: str) -> bytes:
        reply = self.request("GET", f"/snapshots/{snapshot}/export")
        assert reply.status == 200, reply.body[:500]
        return reply.body

    def sandboxes(self, **query: Any) -> dict[str, Any]:
        return by_id(self.call("GET", "/sandboxes", **query)["sandboxes"])

    def history(self, **query: Any) -> dict[str, Any]:
        return by_id(self.call("GET", "/sandboxes/history", **query)["history"])

    def snapshots(self, **query: Any) -> dict[str, Any]:
        return by_id(self.call("GET", "/snapshots", **query)["snapshots"])

    def checkpoints(self, **query: Any) -> dict[str, Any]:
        return by_id(self.call("GET", "/snapshots/history", **query)["checkpoints"])

    def images(self) -> dict[str, Any]:
        return by_id(self.call("GET", "/images")["images"])

    def pools(self) -> dict[str, Any]:
        return by_id(self.call("GET", "/pools")["pools"])

    def delete_everything(self, except_for: frozenset[str] = frozenset()) -> None:
        shelves = [
            (self.sandboxes, "/sandboxes/{}?keep=false"),
            (self.snapshots, "/snapshots/{}"),
            (self.checkpoints, "/snapshots/history/{}"),
        ]
        for listing, route in shelves:
            for key in listing().keys() - except_for:
                reply = self.request("DELETE", route.format(key))
                assert reply.status in (204, 404), reply.body


def by_id(entries: list[Any]) -> dict[str, Any]:
    return {entry["id"]: entry for entry in entries}
