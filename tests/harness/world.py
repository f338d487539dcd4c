"""A small internet: the daemon's machine and the servers', in namespaces joined only to each other."""

import contextlib
import ctypes
import http.server
import json
import os
import socket
import socketserver
import ssl
import subprocess
import threading
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

from harness.daemon import Daemon
from harness.host import eventually

CLONE_NEWNET = 0x40000000
HOST = "203.0.113.1"
RESOLVER = "203.0.113.53"
PROXY = "203.0.113.8"
# Two sites share one address, as they do behind a CDN.
SHARED, OTHER, LAN, LINK_LOCAL = "203.0.113.10", "203.0.113.20", "10.9.0.2", "169.254.9.2"
NAMES = {
    "good.test": SHARED,
    "evil.test": SHARED,
    "files.cdn.test": SHARED,
    "other.test": OTHER,
    "rebound.test": LAN,
}
ECHO_PORT, BANNER_PORT = 7, 22
SET_UP = f"""
ip link set lo up
ip link add inside type veth peer name outside netns $0
ip address add {HOST}/24 dev inside
ip link set inside up
ip route add default dev inside
"""


def _libc(name: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), name)


@contextlib.contextmanager
def new_namespace() -> Iterator[None]:
    """This thread, and all that it starts, has no other network until the block ends."""
    with Path("/proc/thread-self/ns/net").open() as before:
        _libc("unshare", CLONE_NEWNET)
        try:
            yield
        finally:
            _libc("setns", before.fileno(), CLONE_NEWNET)


class Site(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=server.world.files)

    def log_message(self, *_):
        pass

    def do_GET(self):
        world = self.server.world
        world.requests.append({"path": self.path, "from": self.client_address[0], **self.headers})
        if self.path.startswith("/private/") and "Authorization" not in self.headers:
            self.reply(b"", 401, ("WWW-Authenticate", 'Basic realm="test"'))
        elif self.path.startswith("/echo"):
            self.reply(json.dumps(dict(self.headers)).encode(), 200, ("X-Echo", self.headers["X-Key"] or ""))
        elif self.path == "/events":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n7\r\nfirst..\r\n")
            world.release.wait(600)
            self.wfile.write(b"8\r\nsecond\n\n\r\n0\r\n\r\n")
        else:
            self.path = self.path.removeprefix("/private")
            super().do_GET()

    def reply(self, body, status, header):
        self.send_response(status)
        self.send_header(*header)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 4096
    tls = None

    def finish_request(self, request, address):
        self.world.connections.append(request.getsockname())
        with contextlib.suppress(OSError):
            if self.tls:
                request = self.tls.wrap_socket(request, server_side=True)
            with request:
                self.RequestHandlerClass(request, address, self)


def echo(connection, _address, _server):
    """Says `bye` after the end of its input, which only a half-closed connection delivers."""
    while data := connection.recv(1 << 16):
        connection.sendall(data)
    connection.sendall(b"bye")


def banner(connection, address, server):
    connection.sendall(b"hello\n")
    echo(connection, address, server)


class World(contextlib.ExitStack):
    """Inside the `with` block the calling thread is on the daemon's machine."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.directory, self.files, self.ca = directory, directory / "files", directory / "ca.pem"
        self.files.mkdir()
        # What has arrived at the servers.
        self.connections, self.requests, self.greetings, self.datagrams = [], [], [], []
        self.release = threading.Event()

    def __enter__(self):
        with self.undone_on_failure():
            self.enter_context(new_namespace())
            with new_namespace():
                holder = self.spawn("sleep", "infinity")
            subprocess.run(["sh", "-ec", SET_UP, str(holder.pid)], check=True)
            self.outside = Path(f"/proc/{holder.pid}/ns/net")
            with self.on_the_internet():
                self.start_servers()
        return self

    @contextlib.contextmanager
    def undone_on_failure(self):
        try:
            yield
        except BaseException:
            self.close()
            raise

    @contextlib.contextmanager
    def on_the_internet(self) -> Iterator[None]:
        with new_namespace(), self.outside.open() as outside:
            _libc("setns", outside.fileno(), CLONE_NEWNET)
            yield

    def spawn(self, *command, **options):
        process = self.enter_context(subprocess.Popen(command, cwd=self.directory, **options))
        self.callback(process.kill)
        return process

    def serve(self, port, handler, tls=None, address=""):
        server = self.enter_context(Server((address, port), handler))
        server.world, server.tls = self, tls
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        self.callback(server.shutdown)
        return server.server_address[1]

    def certify(self, stem, *options):
        command = [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
            "-nodes",
        ]
        command += ["-subj", f"/CN={stem}", "-keyout", f"{stem}.key", "-out", f"{stem}.pem", *options]
        subprocess.run(command, cwd=self.directory, check=True, capture_output=True)

    def tls(self, stem, *signer):
        names = "subjectAltName=" + ",".join(f"DNS:{name}" for name in [*NAMES, "hidden.test"])
        self.certify(stem, "-addext", names, "-addext", "basicConstraints=CA:FALSE", *signer)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.directory / f"{stem}.pem", self.directory / f"{stem}.key")
        context.sni_callback = lambda _socket, name, _context: self.greetings.append(name)
        return context

    def start_servers(self):
        addresses = [RESOLVER, PROXY, SHARED, OTHER, LAN, LINK_LOCAL]
        script = "".join(f"address add {address}/24 dev outside\n" for address in addresses)
        script += "link set lo up\nlink set outside up\n"
        subprocess.run(["ip", "-batch", "-"], input=script.encode(), check=True)
        self.certify("ca", "-addext", "keyUsage=critical,keyCertSign")
        self.serve(80, Site)
        self.serve(443, Site, self.tls("site", "-CA", "ca.pem", "-CAkey", "ca.key"))
        self.serve(8443, Site, self.tls("impostor"))
        self.serve(ECHO_PORT, echo)
        self.serve(BANNER_PORT, banner)
        for port in (ECHO_PORT, 443):
            listener = self.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            listener.bind((SHARED, port))
            threading.Thread(target=self.echo_datagrams, args=[listener], daemon=True).start()
        records = [f"--host-record={name},{address}" for name, address in NAMES.items()]
        records += ["--cname=alias.test,good.test", "--txt-record=good.test,some text", "--local=/#/"]
        options = ["--no-daemon", "--no-resolv", "--no-hosts", "--conf-file=/dev/null", "--log-queries"]
        with (self.directory / "dns.log").open("w") as log:
            self.spawn("dnsmasq", *options, *records, "--log-facility=/dev/null", stderr=log)
        eventually(lambda: "started" in self.lookups())

    def echo_datagrams(self, listener):
        with contextlib.suppress(OSError):
            while True:
                data, sender = listener.recvfrom(1 << 16)
                self.datagrams.append(data)
                listener.sendto(data, sender)

    def lookups(self) -> str:
        return (self.directory / "dns.log").read_text()

    def start_proxy(self) -> str:
        """It alone can resolve `hidden.test`, and it tunnels only to port 443."""
        (self.directory / "hosts").write_text(f"{SHARED} hidden.test good.test\n")
        (self.directory / "proxy.conf").write_text("Port 3128\nConnectPort 443\nBasicAuth ann p4ss\n")
        script = "mount --bind hosts /etc/hosts; exec tinyproxy -d -c proxy.conf"
        with self.on_the_internet():
            self.spawn("unshare", "--mount", "sh", "-ec", script, stdout=subprocess.DEVNULL)

        def listens():
            with socket.socket() as probe:
                return probe.connect_ex((PROXY, 3128)) == 0

        eventually(listens)
        return f"http://ann:p4ss@{PROXY}:3128"

    def daemon(self) -> Daemon:
        """It uses this world's resolver, and its guests trust this world's authority."""
        settings = self.directory / "resolv.conf"
        settings.write_text(f"nameserver {RESOLVER}\n")
        daemon, script = Daemon(), 'mount --bind "$0" /etc/resolv.conf; exec "$@"'
        daemon.host_cli.command = [
            "unshare",
            "--mount",
            "sh",
            "-ec",
            script,
            settings,
            *daemon.host_cli.command,
        ]
        daemon.host_cli.env["SANDFORK_CA_CERT"] = str(self.ca)
        return daemon

    def forget(self) -> None:
        # What the test before sent last may still be on its way to a thread.
        time.sleep(0.05)
        for arrivals in (self.connections, self.requests, self.greetings, self.datagrams):
            arrivals.clear()
        self.release.clear()


def publish(world: World) -> None:
    """A Python package in a simple index, and a git repository."""
    index = world.files / "simple/tiny"
    index.mkdir(parents=True)
    with zipfile.ZipFile(index / "tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "answer = 42\n")
        wheel.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        wheel.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")
    script = """git init -q source; cd source; echo cloned >README; git add README
        git -c user.name=test -c user.email=test@example.com commit -qm first
        git clone -q --bare . ../files/repo.git; git -C ../files/repo.git update-server-info"""
    subprocess.run(["sh", "-ec", script], cwd=world.directory, check=True)
    (world.files / "ok").write_text("ok")
    (world.files / "noise").write_bytes(os.urandom(24 << 20))
