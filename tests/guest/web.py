"""A web server that runs in a sandbox: `web.py ADDRESS:PORT...`. It does whatever its query says."""

import base64
import hashlib
import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
proceed = threading.Semaphore(0)
seen = []


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        url = urlsplit(self.path)
        query = parse_qsl(url.query)
        options = dict(query)
        seen.append(f"{self.requestline}\n{self.headers}")
        if self.headers["Upgrade"] == "websocket":
            return self.echo_one_message()
        if url.path == "/events":
            return self.send_events()
        if url.path == "/garbage":
            self.close_connection = True
            return self.wfile.write(b"this is not HTTP\r\n\r\n")
        if url.path == "/proceed":
            proceed.release()
        report = {
            "method": self.command,
            "target": self.path,
            "headers": {name.lower(): value for name, value in self.headers.items()},
            "sha256": hashlib.sha256(self.read_body()).hexdigest(),
            "peer_port": self.client_address[1],
            "seen": seen if url.path == "/seen" else None,
        }
        body = options.get("body", json.dumps(report)).encode()
        self.send_response(int(options.get("status", 200)))
        for header in (value for name, value in query if name == "header"):
            self.send_header(*header.split(": ", 1))
        self.send_header("Content-Type", options.get("type", "application/json"))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = do_OPTIONS = do_PROPFIND = answer

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def send_events(self):
        """The second comes only after a request for /proceed."""
        self.close_connection = True
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: one\n\n")
        proceed.acquire()
        self.wfile.write(b"data: two\n\n")

    def echo_one_message(self):
        digest = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode()).digest()
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "websocket")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(digest).decode())
        if protocol := self.headers["Sec-WebSocket-Protocol"]:
            self.send_header("Sec-WebSocket-Protocol", protocol)
        self.end_headers()
        self.close_connection = True
        if head := self.rfile.read(6):
            text = bytes(byte ^ head[2 + i % 4] for i, byte in enumerate(self.rfile.read(head[1] & 127)))
            reply = text + b" " + self.headers["Host"].encode()
            self.wfile.write(bytes([0x81, len(reply)]) + reply + b"\x88\0")

    def log_message(self, *_):
        pass


for address in sys.argv[1:]:
    host, port = address.rsplit(":", 1)
    ThreadingHTTPServer.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
    threading.Thread(target=ThreadingHTTPServer((host, int(port)), Handler).serve_forever).start()
print("ready", flush=True)
threading.Event().wait()
