"""Tunnels, from the guest to servers on the host's loopback address."""

import socketserver
import threading
from contextlib import contextmanager, suppress

import pytest
import sandkiln

from harness.host import MIB, eventually
from harness.sockets import PATIENCE, open_socket, refusal

OPEN, DATA, CLOSE = range(3)


class Handler(socketserver.StreamRequestHandler):
    """Answers a number with that many bytes, and `count` with the length of all that follows."""

    def handle(self):
        with suppress(OSError):
            line = self.rfile.readline().strip()
            self.wfile.write(b"%d" % len(self.rfile.read()) if line == b"count" else bytes(int(line or 0)))


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024


@pytest.fixture
def host_port():
    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server.server_address[1]
        server.shutdown()


@contextmanager
def by_sandkiln(box, _cli, guest_port, host_port):
    handle = sandkiln.Sandbox.attach(box.id, base_url=box.api.url).tunnel(guest_port, host_port)
    try:
        yield
    finally:
        handle.close()


@contextmanager
def by_command(box, cli, guest_port, host_port):
    with cli.start("tunnel", box.id, str(guest_port), f"127.0.0.1:{host_port}") as process:
        try:
            assert process.stdout.readline().startswith(b"forwarding")
            yield process
        finally:
            process.kill()


PRELUDE = """
import socket
def ask(line):
    s = socket.create_connection(("127.0.0.1", 5000))
    s.sendall(b"%s\\n" % str(line).encode())
    return s
def drain(s):
    total = 0
    try:
        while data := s.recv(1 << 20):
            total += len(data)
    except ConnectionResetError:
        pass
    return total
"""


def python(box, script):
    result = box.call("exec", command="python3", args=["-c", PRELUDE + script])
    assert result["exit_code"] == 0, result
    return [int(word) for word in result["stdout"].split()]


def listens(box):
    return ":5000" in box.sh("ss -Hltn")


@pytest.mark.parametrize("tunnel", [by_sandkiln, by_command])
def test_hundreds_of_connections_and_a_bulk_one(box, cli, host_port, tunnel):
    with tunnel(box, cli, 5000, host_port):
        script = f"print(drain(ask({24 * MIB})), *[drain(s) for s in [ask(n) for n in range(300)]])"
        assert python(box, script) == [24 * MIB, *range(300)]
    eventually(lambda: not listens(box))


def test_the_command_slows_only_a_slow_connection_and_passes_half_close(box, cli, host_port):
    script = f"""
slow = ask({40 * MIB})
s = ask("count"); s.sendall(bytes({5 * MIB})); s.shutdown(socket.SHUT_WR)
print(int(s.recv(99)), drain(ask({20 * MIB})), drain(slow))
"""
    with by_command(box, cli, 5000, host_port):
        assert python(box, script) == [5 * MIB, 20 * MIB, 40 * MIB]


def frame(op, connection, payload=b""):
    return bytes([op, len(connection)]) + connection + payload


def test_raw_frames_and_an_overflow_that_closes_one_connection(box):
    opened = box.call("tunnel", guest_port=5000)
    assert opened["guest_port"] == 5000
    route = f"tunnel/{opened['tunnel_id']}"
    script = PRELUDE + "slow, quick = ask('slow'), ask('quick'); quick.sendall(quick.recv(9))"
    box.call("exec-stream", command="python3", args=["-c", script])
    eventually(lambda: box.sh("ss -Htn dport = :5000 | wc -l") == "2")
    with open_socket(box, f"{route}/ws") as socket:
        assert refusal(box, f"{route}/ws") == (409, "conflict")
        messages = [socket.recv(PATIENCE) for _ in range(4)]
        ids = {m[2 + m[1] :]: m[2 : 2 + m[1]] for m in messages if m[0] == DATA}
        slow, quick = ids[b"slow\n"], ids[b"quick\n"]
        assert messages.index(frame(OPEN, slow)) < messages.index(frame(DATA, slow, b"slow\n"))
        for junk in [
            "text",
            b"",
            b"\1",
            b"\1\xffshort",
            frame(9, quick),
            frame(DATA, b"x"),
            frame(OPEN, b"y"),
        ]:
            socket.send(junk)
        for _ in range(32):
            socket.send(frame(DATA, slow, bytes(MIB)))
        assert socket.recv(PATIENCE) == frame(CLOSE, slow)
        socket.send(frame(DATA, quick, b"hi"))
        assert [socket.recv(PATIENCE) for _ in range(2)] == [frame(DATA, quick, b"hi"), frame(CLOSE, quick)]
        box.api.call("DELETE", f"{box.route}/{route}")
        assert not listens(box)
        assert list(socket) == []


def test_bad_requests_are_refused(box):
    box.request("tunnel", guest_port=0).refused(400, "invalid_request", "guest_port")
    box.request("tunnel", guest_port=65536).refused(422, "invalid_field", "guest_port")
    tunnel = box.call("tunnel", guest_port=5000)["tunnel_id"]
    box.request("tunnel", guest_port=5000).refused(400, "guest_error", "in use")
    assert refusal(box, "tunnel/nothing/ws") == (409, "conflict")
    for name in [tunnel, tunnel, "nothing"]:
        box.api.call("DELETE", f"{box.route}/tunnel/{name}")
    assert not listens(box)


def test_a_tunnel_outlives_a_fork_in_the_parent_only_and_ends_with_a_suspension(api, cli, host_port):
    box = api.create()
    unattached = box.call("tunnel", guest_port=5001)["tunnel_id"]
    with by_command(box, cli, 5000, host_port) as process:
        (child,) = box.fork()
        assert child.sh("ss -Hltn") == ""
        assert python(box, "print(drain(ask(7)))") == [7]
        box.call("suspend")
        assert process.wait(PATIENCE) == 1
        assert b"suspended" in process.stderr.read()
    assert box.sh("ss -Hltn") == ""
    assert refusal(box, f"tunnel/{unattached}/ws") == (409, "conflict")
