"""Background processes and their logs."""

import json

from harness.host import MIB, eventually
from harness.sockets import PATIENCE, open_socket, read_control, read_until, refusal

COUNT = "n=0; while :; do n=$((n + 1)); echo $n; read x; done"


def start(box, script, **fields):
    return box.call("exec-stream", command="sh", args=["-c", script], **fields)["id"]


def logs(box, process, **options):
    return open_socket(box, f"exec-stream/{process}/logs", **options)


def whole_log(box, process, **options):
    with logs(box, process, **options) as socket:
        return list(socket)


def entry(box, process):
    return next(e for e in box.api.call("GET", f"{box.route}/exec-stream")["sessions"] if e["id"] == process)


def wait(box, process):
    eventually(lambda: entry(box, process)["exit_code"] is not None)
    return entry(box, process)


def feed(box, process, data, **query):
    return box.api.request("POST", f"{box.route}/exec-stream/{process}/stdin", data=data, **query)


def test_a_log_is_replayed_in_either_framing(box):
    script = "cat; echo $BOTH; sleep 0.2; echo err >&2; exit 3"
    process = start(box, script, env={"BOTH": "out"})
    listed = wait(box, process)
    assert (listed["command"], listed["args"], listed["exit_code"]) == ("sh", ["-c", script], 3)
    assert whole_log(box, process) == [b"out\nerr\n", "[process exited with code 3]\n"]
    first, *output, last = whole_log(box, process, v1=True, offset=1)
    assert json.loads(first) == {"type": "attached", "id": process, "offset": 1, "live_offset": 8}
    assert output == [b"\1ut\n", b"\2err\n"]
    assert json.loads(last)["exit_code"] == 3


def test_a_failed_start_is_output_and_an_exit(box):
    process = box.call("exec-stream", command="no-such-program")["id"]
    assert whole_log(box, process) == [
        b"no-such-program: command not found\n",
        "[process exited with code 127]\n",
    ]


def test_input_follows_what_the_start_gave(box):
    process = start(box, "cat", stdin="one\n", keep_stdin_open=True)
    with logs(box, process) as socket:
        assert feed(box, process, b"two\n").status == 204
        read_until(socket, "^one\ntwo\n$")
        assert feed(box, process, b"", close=True).status == 204
        assert list(socket) == ["[process exited with code 0]\n"]
    feed(box, process, b"late").refused(409, "conflict", "closed")


def test_signals_and_timeouts_reach_the_whole_tree(box):
    process = start(box, "setsid sleep 7001 & wait")
    eventually(lambda: box.is_running("^sleep 7001"))
    box.api.call("DELETE", f"{box.route}/exec-stream/{process}", signal=9)
    assert wait(box, process)["signal"] == 9
    assert whole_log(box, process) == ["[process exited with code -1]\n"]
    assert wait(box, start(box, "sleep 7002", timeout_secs=1))["timed_out"]
    eventually(lambda: not box.is_running("^sleep 700"))


def test_a_stalled_reader_holds_up_nobody_and_only_the_tail_is_kept(box):
    size = 30 * MIB
    process = start(box, f"read x; head -c {size} /dev/zero", keep_stdin_open=True)
    with logs(box, process), logs(box, process, v1=True) as reader:
        assert read_control(reader)["offset"] == 0
        feed(box, process, b"\n")
        *messages, last = reader
    assert json.loads(last)["exit_code"] == 0
    assert sum(len(m) - 1 if isinstance(m, bytes) else json.loads(m)["bytes"] for m in messages) == size
    notice, tail, _ = whole_log(box, process)
    assert (notice, tail) == (f"[... {size - MIB} earlier bytes truncated ...]\n", bytes(MIB))


def test_a_reader_sees_no_gap_across_a_checkpoint(api):
    box = api.create()
    process = start(box, "n=0; until [ -e /stop ]; do n=$((n + 1)); echo $n; sleep 0.01; done")
    with logs(box, process) as socket:
        output = socket.recv(PATIENCE)
        box.checkpoint()
        box.checkpoint()
        box.sh("sleep 0.2; touch /stop")
        *rest, last = socket
    numbers = [int(line) for line in b"".join([output, *rest]).split()]
    assert numbers == list(range(1, len(numbers) + 1))
    assert last == "[process exited with code 0]\n"


def test_a_stream_carries_on_after_fork_resume_suspension_and_restart(daemon):
    api = daemon.start()
    parent = api.create()
    process = start(parent, COUNT, keep_stdin_open=True)

    def step(box, expected):
        assert feed(box, process, b"\n").status == 204
        with logs(box, process) as socket:
            assert read_until(socket, f"(?s).*{expected}\n")[0].split() == [
                str(n + 1) for n in range(expected)
            ]

    step(parent, 2)
    (child,) = parent.fork()
    step(child, 3)
    step(parent, 3)
    parent.destroy()
    box = api.resume(child.snapshot())
    step(box, 4)
    with logs(box, process) as untagged, logs(box, process, v1=True) as tagged:
        assert read_control(tagged)["type"] == "attached"
        box.call("suspend")
        assert read_control(tagged)["code"] == "interrupted"
        assert list(untagged)[-1] == "[process exited with code -1]\n"
    step(box, 5)
    daemon.kill()
    daemon.start()
    step(box, 6)


def test_bad_requests_are_refused(box):
    box.request("exec-stream", command="").refused(400, "invalid_request")
    box.request("exec", command="true", keep_stdin_open=True).refused(
        400, "invalid_request", "keep_stdin_open"
    )
    assert refusal(box, "exec-stream/nothing/logs") == (404, "process_not_found")
    unknown = f"{box.route}/exec-stream/{box.id}"
    box.api.request("DELETE", unknown).refused(404, "process_not_found", box.id)
    box.api.request("DELETE", unknown, signal=99).refused(400, "invalid_request", "signal")


def test_the_command_line_follows_lists_and_kills(cli, api):
    box = api.create()
    process = cli("exec", box.id, "--detach", "--", "sh", "-c", "echo out; echo err >&2; exit 4")
    result = cli.run("logs", box.id, "--follow", process)
    assert (result.returncode, result.stdout, result.stderr) == (4, b"out\n", b"err\n")

    process = cli("exec", box.id, "-d", "--", "sh", "-c", "echo ready; sleep 1000")
    with cli.start("logs", box.id, "-f", process) as follower:
        assert follower.stdout.readline() == b"ready\n"
        assert cli("logs", box.id, process) == "ready"
        box.call("suspend")
        assert follower.wait(PATIENCE) == 125
    assert "running" in cli("ps", box.id)
    cli("kill", box.id, process)
    assert cli.run("logs", box.id, "-f", process).returncode == 143
