"""Commands, in one request and over the WebSocket."""

import base64
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from harness.box import SMALL
from harness.host import MIB, SLOW, eventually, peak_memory


def test_arguments_pass_untouched_and_the_call_environment_wins(box):
    words = ["a b", "$HOME", "", "*", "é\n"]
    assert box.call("exec", command="printf", args=["[%s]", *words])["stdout"] == "[a b][$HOME][][*][é\n]"
    assert box.sh("echo $FROM_SANDBOX $BOTH $HOME", env={"BOTH": "call"}) == "sandbox call /root"


def test_directory_user_and_input(box):
    assert box.sh("pwd; id -u; id -g", cwd="/etc", user="12:34").split() == ["/etc", "12", "34"]
    assert box.sh("cat", stdin="é") == "é"
    noise = base64.b64encode(os.urandom(3 * MIB)).decode()
    assert box.sh("cat", stdin_base64=noise, encoding="base64") == noise
    assert box.sh("echo unread", stdin="x" * MIB) == "unread"


def test_how_it_ended(box):
    result = box.run("sleep 0.2; exit 42")
    assert result.pop("duration_ms") >= 200
    flags = {"truncated": False, "oom_killed": False, "timed_out": False}
    assert result == {"stdout": "", "stderr": "", "exit_code": 42, "signal": None} | flags
    assert box.run("kill -9 $$").items() >= ({"exit_code": -1, "signal": 9} | flags).items()


@pytest.mark.parametrize(
    ("command", "status", "complaint"),
    [
        ("no-such", 127, "no-such: command not found"),
        ("/no/such", 127, "/no/such: No such file or directory"),
        ("/etc", 126, "/etc: Is a directory"),
        ("/etc/passwd", 126, "Permission denied"),
    ],
)
def test_a_command_that_cannot_start(box, command, status, complaint):
    result = box.call("exec", command=command)
    assert result["exit_code"] == status
    assert complaint in result["stderr"]


@pytest.mark.parametrize(
    ("fields", "status", "mentioning"),
    [
        ({"command": ""}, 400, "command"),
        ({"timeout_secs": 0}, 400, "timeout_secs"),
        ({"timeout_secs": 86401}, 400, "timeout_secs"),
        ({"timeout_secs": -1}, 422, "timeout_secs"),
        ({"encoding": "hex"}, 422, "encoding"),
        ({"stdin_base64": "!"}, 400, "stdin_base64"),
        ({"stdin": "", "stdin_base64": ""}, 400, "stdin"),
        ({"args": ["a\0b"]}, 400, ""),
        ({"user": "no-such-user"}, 400, "no-such-user"),
        ({"cwd": "/no/such"}, 400, "/no/such"),
    ],
)
def test_a_bad_field_is_named(box, fields, status, mentioning):
    reply = box.request("exec", **{"command": "true"} | fields)
    assert reply.status == status, reply.body
    assert mentioning in reply.json["error"]


def test_calls_run_side_by_side(box, folder):
    meet = "touch {}; until [ -e a -a -e b -a -e c ]; do sleep 0.05; done; echo met"
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda name: box.sh(meet.format(name), cwd=folder), "abc")) == ["met"] * 3


def test_a_background_child_neither_delays_the_reply_nor_dies(api):
    box = api.create()
    assert "started" in box.sh("(while :; do echo tick; echo >>/tmp/beat; sleep 0.1; done) & echo started")
    eventually(lambda: box.exists("/tmp/beat") and len(box.read("/tmp/beat")) > 10)


def test_input_is_empty_unless_given(box):
    assert box.sh("cat; read x; echo rc=$?") == "rc=1"


def test_a_timeout_kills_children_that_left_the_session(box):
    script = "echo before; setsid sh -c 'trap \"\" TERM; sleep 7001' & wait"
    reply = box.request("exec", command="sh", args=["-c", script], timeout_secs=2)
    reply.refused(504, "timed_out")
    assert reply.json.items() >= {"timed_out": True, "timeout_secs": 2, "stdout": "before\n"}.items()
    eventually(lambda: not box.is_running("sleep 7001"), 5)


def test_large_output_is_whole_or_marked_and_takes_bounded_memory(daemon):
    box = daemon.start().create()
    result = box.run("seq 1 200000")
    assert (len(result["stdout"]), result["truncated"]) == (1_288_895, False)
    result = box.run("yes | head -c 500000000")
    assert (result["exit_code"], result["truncated"]) == (0, True)
    assert result["stdout"].startswith("y\ny\n")
    assert peak_memory(daemon.process.pid) < 400 * MIB
    assert box.sh("echo alive") == "alive"


def test_split_and_invalid_utf_8(box):
    assert box.sh(r"printf 'caf\303'; sleep 0.3; printf '\251'") == "café"
    assert box.sh(r"printf 'a\377\000b'") == "a\ufffd\0b"
    assert base64.b64decode(box.sh(r"printf 'a\377\000b'", encoding="base64")) == b"a\xff\0b"


def test_running_out_of_memory_kills_only_the_command(api):
    box = api.create(**SMALL)
    result = box.call("exec", command="tail", args=["/dev/zero"])
    assert (result["signal"], result["oom_killed"]) == (9, True)
    assert box.sh("echo alive") == "alive"


def attach(box, protocols=("sandfork.v1",)):
    return connect(f"ws://127.0.0.1:{box.api.port}{box.route}/exec", subprotocols=protocols, max_size=None)


def shell(script):
    return json.dumps({"command": "sh", "args": ["-c", script]})


def test_the_socket_carries_input_both_outputs_and_the_exit(box):
    with attach(box) as socket:
        socket.send(shell("read line; echo $line; cat >&2; exit 5"))
        socket.send(b"\0one\n")
        assert socket.recv() == b"\1one\n"
        socket.send(b"\0two")
        assert socket.recv() == b"\2two"
        socket.send('{"type": "eof"}')
        [last] = socket
    assert json.loads(last).items() >= {"type": "exit", "exit_code": 5, "signal": None}.items()


def test_the_socket_carries_signals(box):
    with attach(box) as socket:
        socket.send(shell("echo ready; exec sleep 7002"))
        socket.recv()
        socket.send('{"type": "signal", "signal": 10}')
        assert json.loads(socket.recv())["signal"] == 10


@pytest.mark.parametrize(
    "messages",
    [
        [b"\0"],
        ['{"command": "true", "surprise": 1}'],
        *[[shell("sleep 7003"), bad] for bad in (b"", b"\1x", "{", '{"type": "dance"}')],
        [shell("sleep 7003"), '{"type": "signal", "signal": 999}'],
    ],
)
def test_a_bad_message_ends_the_socket_and_its_command(box, messages):
    with attach(box) as socket:
        for message in messages:
            socket.send(message)
        [last] = map(json.loads, socket)
    assert last["type"] == "error"
    assert last["code"] in ("invalid_request", "invalid_field")
    eventually(lambda: not box.is_running("sleep 7003"))


def test_a_bad_handshake_is_an_ordinary_error(api, box):
    api.request("GET", f"{box.route}/exec").refused(400, "invalid_request", "WebSocket")
    with pytest.raises(InvalidStatus, match="400"), attach(box, protocols=None):
        pass
    with pytest.raises(InvalidStatus, match="404"), attach(api.box("nothing")):
        pass


def test_a_stalled_reader_holds_up_only_its_own_command(box):
    with attach(box) as socket:
        socket.send(shell("dd if=/dev/zero bs=1M count=50 status=none"))
        received = len(socket.recv()) - 1
        time.sleep(1)
        assert box.sh("echo free", timeout_secs=20 * SLOW) == "free"
        received += sum(len(message) - 1 for message in socket if isinstance(message, bytes))
    assert received == 50 * MIB


@pytest.mark.parametrize(
    "change",
    [
        "echo 20M >$g/memory.max",
        "mkdir $g/init; echo $$ >$g/init/cgroup.procs; echo +memory >$g/cgroup.subtree_control",
        "echo 1 >$g/cgroup.kill",
    ],
)
def test_what_a_command_does_to_its_cgroup_spares_the_next(box, change):
    box.run(f"g=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); {change}")
    assert box.sh("cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/memory.max") == "max"
