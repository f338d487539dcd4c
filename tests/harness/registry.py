"""Debian's docker-registry on loopback, a token server for it, and a proxy that misbehaves."""

import base64
import http.client
import json
import re
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from harness.host import eventually, unique
from harness.images import tool

USER, PASSWORD, REFRESH_TOKEN = "ann", "open-sesame", "refresh-me"
LOGIN = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
# The registry reads only bcrypt.
HTPASSWD = f"{USER}:$2y$04$fKo5cfBxk.1MHmYPL7hzVuHRsgyQc3DuM9thLBxjt6QHR7sw0rVR."


@contextmanager
def registry(home: Path, auth: Any = None, tls: Any = None) -> Iterator[str]:
    """Gives its host and port. All with the same `home` hold the same images."""
    config, log = home / unique("config"), home / unique("log")
    settings = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": str(home / "storage")}},
        "http": {"addr": "127.0.0.1:0", "secret": "any"} | ({"tls": tls} if tls else {}),
    }
    config.write_text(json.dumps(settings | ({"auth": auth} if auth else {})))
    with log.open("wb") as output:
        server = subprocess.Popen(["docker-registry", "serve", config], stdout=output, stderr=output)
    with server:
        try:
            yield eventually(lambda: re.search(r"listening on (127.0.0.1:\d+)", log.read_text()))[1]
        finally:
            server.kill()


class Handler(BaseHTTPRequestHandler):
    def answer(self, status: int, body: bytes, **headers: str) -> None:
        self.send_response(status)
        for name, value in ({"Content-Length": str(len(body))} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


@contextmanager
def serving(handler: type[Handler]) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def certify(home: Path) -> tuple[Path, Path]:
    """A certificate for 127.0.0.1 that signs itself, and its key."""
    certificate, key = home / "certificate.pem", home / "key.pem"
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=critical,CA:FALSE"]
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test", *extensions]
    tool("openssl", *request, "-keyout", key, "-out", certificate)
    return certificate, key


def token_server(certificate: Path, key: Path) -> type[Handler]:
    """Lets anyone pull `public`, and only the user pull the rest."""

    def encode(part: Any) -> bytes:
        raw = part if isinstance(part, bytes) else json.dumps(part).encode()
        return base64.urlsafe_b64encode(raw).rstrip(b"=")

    class Tokens(Handler):
        def grant(self, fields: dict[str, list[str]], known: bool, label: str) -> None:
            _, name, action = fields["scope"][0].split(":")
            access = (
                [{"type": "repository", "name": name, "actions": [action]}]
                if known or name == "public"
                else []
            )
            now = int(time.time())
            claims = {
                "iss": "tests",
                "aud": fields["service"][0],
                "nbf": now - 60,
                "exp": now + 600,
                "access": access,
            }
            header = {
                "typ": "JWT",
                "alg": "RS256",
                "x5c": ["".join(certificate.read_text().splitlines()[1:-1])],
            }
            signed = encode(header) + b"." + encode(claims)
            token = signed + b"." + encode(tool("openssl", "dgst", "-sha256", "-sign", key, input=signed))
            self.answer(200, json.dumps({label: token.decode()}).encode())

        def do_GET(self) -> None:
            self.grant(
                parse_qs(urlsplit(self.path).query),
                self.headers["Authorization"] == f"Basic {LOGIN}",
                "token",
            )

        def do_POST(self) -> None:
            fields = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.grant(fields, fields["refresh_token"] == [REFRESH_TOKEN], "access_token")

    return Tokens


class Meddler:
    """Passes a registry's answers on. `fault` says what happens halfway through a large blob."""

    def __init__(self, upstream: str) -> None:
        self.upstream = upstream
        self.address = ""
        self.fault: str | None = None
        self.stalled, self.go_on = threading.Event(), threading.Event()
        # The path and `Range` of each request.
        self.requests: list[tuple[str, str | None]] = []

    def relay(self, handler: Handler) -> None:
        self.requests.append((handler.path, handler.headers["Range"]))
        with closing(http.client.HTTPConnection(self.upstream)) as connection:
            connection.request("GET", handler.path, headers=dict(handler.headers))
            reply = connection.getresponse()
            body = reply.read()
        half, fault = len(body) // 2, self.fault if len(body) > 100_000 else None
        if self.fault == "other manifest" and "/manifests/" in handler.path:
            body += b" "
        elif fault == "corrupt":
            # The time in gzip's header, which nothing but the digest covers.
            body = body[:4] + b"late" + body[8:]
        handler.answer(reply.status, body[:half], **{"Content-Length": str(len(body))})
        if fault == "stall":
            self.stalled.set()
            self.go_on.wait()
        if fault != "cut" or handler.headers["Range"]:
            handler.wfile.write(body[half:])

    @contextmanager
    def running(self) -> Iterator["Meddler"]:
        relay = self.relay

        class Relay(Handler):
            def do_GET(self) -> None:
                with suppress(ConnectionError):
                    relay(self)

        with serving(Relay) as self.address:
            try:
                yield self
            finally:
                self.go_on.set()
