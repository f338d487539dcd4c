"""Terminals, in both framings and through `sandfork shell`."""

import json
import os
import pty
import signal
import termios
from contextlib import ExitStack, contextmanager

import pytest

from harness.host import eventually
from harness.sockets import PATIENCE, open_socket, read_control, read_until, refusal


def running(box):
    listed = box.api.call("GET", f"{box.route}/exec-stream", terminals=True)["sessions"]
    return [terminal["id"] for terminal in listed if terminal["exit_code"] is None]


def test_a_login_shell_with_job_control(box):
    with open_socket(box, "pty", cols=101, rows="many") as socket:
        socket.send('echo "<$0 $FROM_SANDBOX $(stty size)>"\n')
        read_until(socket, "<-bash sandbox 24 101>")
        for key, then in [(b"\x1a", "Stopped"), (b"\x03", r"\^C")]:
            socket.send(b"sh -c 'echo go$((1 + 1)); exec sleep 7100'\n")
            read_until(socket, "go2")
            socket.send(key)
            read_until(socket, then)
        socket.send("kill -9 %1; wait; exec true\n")
        assert all(isinstance(message, bytes) for message in socket)


@pytest.mark.parametrize("v1", [False, True])
def test_leaving_hangs_up_the_shell_and_its_jobs_but_no_daemon(box, v1):
    with open_socket(box, "pty", v1=v1) as socket:
        socket.send(b"\0" * v1 + b"setsid -f sleep 7102; sleep 7101\n")
        eventually(lambda: box.is_running("^sleep 7101"))
    eventually(lambda: not running(box) and not box.is_running("^sleep 7101"))
    box.sh("pkill -f '^sleep 7102'")


def test_resize_detach_and_return_in_a_fork(api):
    box = api.create()
    with open_socket(box, "pty", v1=True, user="user") as socket:
        terminal = read_control(socket)["id"]
        socket.send(json.dumps({"type": "resize", "cols": 50, "rows": 10}))
        socket.send(b'\0kept=$USER; echo "<$(stty size)>"\n')
        read_until(socket, "<10 50>")
        socket.send(json.dumps({"type": "detach"}))
        detached = read_control(socket)
    assert detached["type"] == "detached"
    assert box.api.call("GET", f"{box.route}/exec-stream")["sessions"] == []

    (child,) = box.fork()
    with open_socket(child, "pty", v1=True, attach=terminal, offset=detached["offset"]) as first:
        assert read_control(first)["offset"] == detached["offset"]
        with open_socket(child, "pty", v1=True, attach=terminal) as second:
            assert read_control(first)["code"] == "conflict"
            assert read_control(second)["offset"] == 0
            child.call("suspend")
            assert read_control(second)["code"] == "interrupted"
    with open_socket(child, "pty", v1=True, attach=terminal) as socket:
        read_control(socket)
        socket.send(b'\0echo "<$kept>"; exit 9\n')
        read_until(socket, "<user>")
        assert read_control(socket)["exit_code"] == 9


def test_a_sandbox_has_64_terminals(api):
    box = api.create()
    # A shell that starts at once, since there are so many.
    box.sh("usermod --shell /bin/cat root")
    with ExitStack() as sockets:
        for _ in range(64):
            sockets.enter_context(open_socket(box, "pty"))
        assert refusal(box, "pty") == (409, "conflict")
    eventually(lambda: not running(box))


def test_bad_input_is_refused_and_leaves_no_shell(box):
    assert refusal(box, "pty", attach=box.id) == (404, "process_not_found")
    assert refusal(box, "pty", user="nobody-here") == (400, "guest_error")
    for message in [b"", b"\7", "{", json.dumps({"type": "resize", "cols": 1 << 16, "rows": 1})]:
        with open_socket(box, "pty", v1=True) as socket:
            read_control(socket)
            socket.send(message)
            assert read_control(socket)["type"] == "error"
    eventually(lambda: not running(box))


def test_the_token_is_decoded_and_never_logged(daemon):
    token = "s3cret+/&=%"
    box = daemon.start(token=token, SANDFORK_LOG="debug").create()
    assert refusal(box, "pty") == (401, "unauthorized")
    with open_socket(box, "pty", token=token) as socket:
        read_until(socket, "# ")
    assert "/pty" in daemon.log()
    assert "s3cret" not in daemon.log()


@contextmanager
def shell(cli, *args):
    """`sandfork shell` on a terminal, whose modes it must leave as they were."""
    master, slave = pty.openpty()
    termios.tcsetwinsize(slave, (30, 90))
    modes = termios.tcgetattr(slave)
    with (
        os.fdopen(master, "r+b", 0) as screen,
        cli.start("shell", *args, stdin=slave, stdout=slave) as process,
    ):
        try:
            yield process, screen
            assert termios.tcgetattr(slave) == modes
        finally:
            process.kill()
            os.close(slave)


def expect(screen, text):
    seen = b""
    while text not in seen:
        seen += screen.read(1)


def test_the_shell_command_restores_the_terminal_on_every_way_out(cli, api):
    box = api.create()
    with shell(cli, box.id) as (process, screen):
        expect(screen, b"# ")
        screen.write(b"stty size\n")
        expect(screen, b"30 90")
        termios.tcsetwinsize(screen, (31, 91))
        process.send_signal(signal.SIGWINCH)
        screen.write(b'until [ "$(stty size)" = "31 91" ]; do :; done; echo is$((1 + 1))\n')
        expect(screen, b"is2")
        screen.write(b"\x1d")
        assert process.wait(PATIENCE) == 0
    (terminal,) = running(box)
    with shell(cli, box.id, "--attach", terminal) as (process, screen):
        expect(screen, b"is2")
        screen.write(b"exit 6\n")
        assert process.wait(PATIENCE) == 6
    for end, status in [(lambda process: process.terminate(), 143), (lambda _: box.destroy(), 125)]:
        with shell(cli, box.id) as (process, screen):
            expect(screen, b"# ")
            screen.write(b"printf '\\e[?1049h'\n")
            expect(screen, b"\x1b[?1049h")
            end(process)
            assert process.wait(PATIENCE) == status
            expect(screen, b"\x1b[?1049l")


def test_the_shell_command_ends_with_piped_input(cli, box):
    assert "is2" in cli("shell", box.id, stdin=b"echo is$((1 + 1))\n")
