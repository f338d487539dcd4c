"""The commands that talk to a daemon."""

import json
import os
import select
import signal
import socket
import stat
from subprocess import PIPE

import pytest

from harness.cli import Cli
from harness.host import MIB, SLOW, eventually


def test_create_ls_and_rm(api, cli):
    flags = [
        "--name",
        "pet",
        "--tag",
        "job=a\x1b[2J",
        "-e",
        "A=b=c",
        "--ttl",
        "9000",
        "--idle-suspend",
        "8000",
    ]
    pet = cli("create", *flags)
    other = cli("create", "--vcpus", "1", "--memory", "256", "--disk", "64", "--ephemeral")
    assert cli("exec", "pet", "printenv", "A") == "b=c"
    assert {entry["id"]: entry for entry in json.loads(cli("ls", "--json"))} == api.sandboxes()
    assert api.sandboxes()[pet].items() >= {"ttl_secs": 9000, "idle_suspend_secs": 8000}.items()
    assert api.sandboxes()[other].items() >= {"vcpu_count": 1, "mem_size_mib": 256, "ephemeral": True}.items()
    assert cli("ls", "-q", "--tag", "job=a\x1b[2J") == pet
    [row] = [line for line in cli("ls").splitlines() if pet in line]
    assert row.split()[1:3] == ["pet", "running"]
    assert "\x1b" not in row

    assert "sandbox not found: nothing" in cli.fails("rm", "pet", "nothing", other)
    assert not {pet, other} & api.sandboxes().keys()
    assert api.snapshots() == {}


def test_failures_are_explained(cli):
    assert "vcpu_count" in cli.fails("create", "--vcpus", "0")
    assert "KEY=VALUE" in cli.fails("create", "--tag", "x", status=2)
    assert "http://" in cli.fails("ls", "--url", "localhost")
    assert "sandbox not found" in cli.fails("exec", "nothing", "true", status=125)
    assert "--surprise" in cli.fails("exec", "--surprise", "shared", "true", status=125)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        assert "sandfork serve" in cli.fails("ls", "--url", f"http://127.0.0.1:{unheard.getsockname()[1]}")


def test_a_local_daemon_is_never_reached_through_a_proxy(cli):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        proxy = {"http_proxy": f"http://127.0.0.1:{unheard.getsockname()[1]}", "no_proxy": "", "NO_PROXY": ""}
        assert "shared" in Cli(cli.env | proxy)("ls")


def test_every_command_has_help_with_examples(cli):
    listed = cli("--help").split("Commands:\n")[1].split("\n\n")[0]
    names = {line.split()[0] for line in listed.splitlines()} - {"help"}
    assert {"run", "snapshot"} < names
    for name in names:
        assert f"sandfork {name}" in cli(name, "--help").split("Examples:")[1]


def test_exec_passes_streams_and_status_through(cli):
    noise = os.urandom(8 * MIB)
    result = cli.run("exec", "shared", "sh", "-c", "cat; echo oops >&2; exit 7", stdin=noise)
    assert (result.returncode, result.stdout == noise, result.stderr) == (7, True, b"oops\n")
    flags = ["-u", "user", "-w", "/etc", "-e", "A=1"]
    assert cli("exec", "shared", *flags, "--", "sh", "-c", "echo $A $(id -un) $PWD") == "1 user /etc"
    assert cli("exec", "shared", "echo", "--user", "-e") == "--user -e"
    assert cli("exec", "shared", "head", "-c1", stdin=b"x" * 32 * MIB) == "x"
    cli.fails("exec", "shared", "sh", "-c", "kill -USR1 $$", status=128 + signal.SIGUSR1)
    assert "timed out" in cli.fails("exec", "--timeout", "1", "shared", "sleep", "9000", status=124)
    assert "command not found" in cli.fails("exec", "shared", "no-such", status=127)


def test_exec_streams_as_it_happens_and_ends_with_its_command(cli):
    with cli.start(
        "exec", "shared", "sh", "-c", "printf 'name? '; read name; echo $name", stdin=PIPE
    ) as client:
        assert client.stdout.read(6) == b"name? "
        client.stdin.write(b"me\n")
        client.stdin.flush()
        assert client.wait() == 0
        assert client.stdout.read() == b"me\n"


def test_exec_passes_an_interrupt_on(cli):
    script = "trap 'echo caught; exit 3' INT; echo ready; while :; do sleep 0.1; done"
    with cli.start("exec", "shared", "sh", "-c", script) as client:
        client.stdout.readline()
        client.send_signal(signal.SIGINT)
        assert (client.wait(), client.stdout.read()) == (3, b"caught\n")


def test_a_second_interrupt_kills_a_command_that_ignores_the_first(cli, box):
    script = "trap 'echo ignored' TERM; echo ready; while :; do sleep 0.7004; done"
    with cli.start("exec", "shared", "sh", "-c", script) as client:
        for _ in range(2):
            client.stdout.readline()
            client.terminate()
        assert client.wait() == 128 + signal.SIGTERM
    eventually(lambda: not box.is_running("0.7004"))


def test_blocked_input_hides_neither_output_nor_a_vanished_client(cli, box, folder):
    script = f"until [ -e {folder}/gate ]; do sleep 0.1; done; echo heard; setsid sleep 7005 & wait"
    with cli.start("exec", "shared", "sh", "-c", script, stdin=PIPE, bufsize=0) as client:
        os.set_blocking(client.stdin.fileno(), False)

        def stays_full():
            for _ in range(2000):
                if client.stdin.write(bytes(65536)) is None:
                    return not select.select([], [client.stdin], [], 0.5 * SLOW)[1]
            return False

        for _ in range(2000):
            if stays_full():
                break
        else:
            pytest.fail("input was never held back")
        box.write(f"{folder}/gate", b"")
        assert client.stdout.readline() == b"heard\n"
        client.kill()
    eventually(lambda: not box.is_running("sleep 7005"))


def test_a_dropped_stream_is_never_success(api, cli):
    box = api.create()
    with cli.start("exec", box.id, "sh", "-c", "echo ready; sleep 9000") as client:
        client.stdout.readline()
        box.destroy()
        assert client.wait() == 125
        assert client.stderr.read().startswith(b"sandfork: ")


def test_cp_moves_files_both_ways(cli, box, folder, tmp_path):
    content, script = os.urandom(MIB), tmp_path / "run:me"
    script.write_bytes(content)
    script.chmod(0o750)
    cli("cp", script, f"shared:{folder}")
    cli("cp", script, f"shared:{folder}/new/")
    cli("cp", "-", f"shared:{folder}/piped", stdin=b"piped")
    assert box.sh("stat -c %a run:me new/run:me", cwd=folder).split() == ["750", "750"]
    assert cli("cp", f"shared:{folder}/piped", "-") == "piped"

    back = tmp_path / "back"
    back.mkdir()
    cli("cp", f"shared:{folder}/run:me", back)
    cli("cp", f"shared:{folder}/run:me", "renamed", cwd=back)
    assert {path.name: path.read_bytes() == content for path in back.iterdir()} == {
        "run:me": True,
        "renamed": True,
    }
    assert os.access(back / "renamed", os.X_OK)

    assert "/no/such" in cli.fails("cp", "shared:/no/such", back)
    assert "no-such" in cli.fails("cp", tmp_path / "no-such", "shared:/tmp")
    assert "SANDBOX:PATH" in cli.fails("cp", script, back)
    assert "sandbox not found" in cli.fails("cp", back, "nothing:/tmp")


def test_cp_moves_directories_both_ways(cli, box, folder, tmp_path):
    source = tmp_path / "tree"
    (source / "empty").mkdir(parents=True)
    (source / ("long" * 50)).write_text("deep")
    (source / "link").symlink_to("nowhere")
    os.mkfifo(source / "fifo")
    expected = ["empty", "link", "long" * 50]
    cli("cp", source, f"shared:{folder}")
    cli("cp", f"{source}/.", f"shared:{folder}/content")
    assert box.sh("ls tree", cwd=folder).split() == box.sh("ls content", cwd=folder).split() == expected

    box.call("symlink", target="tree", link_path=f"{folder}/alias")
    cli("cp", f"shared:{folder}/alias", tmp_path / "back")
    assert sorted(path.name for path in (tmp_path / "back").iterdir()) == expected
    assert (tmp_path / "back" / ("long" * 50)).read_text() == "deep"
    assert str((tmp_path / "back/link").readlink()) == "nowhere"


def test_cp_takes_nothing_dangerous_from_a_sandbox(cli, box, folder, tmp_path):
    outside, target = tmp_path / "outside", tmp_path / "target"
    outside.mkdir()
    box.sh(f"touch suid; chmod 6777 suid; mknod null c 1 3; mkfifo fifo; ln -s {outside} door", cwd=folder)
    cli("cp", f"shared:{folder}", target)
    cli("cp", f"shared:{folder}/suid", tmp_path)
    assert sorted(path.name for path in target.iterdir()) == ["door", "suid"]
    for copy in (target / "suid", tmp_path / "suid"):
        assert not copy.stat().st_mode & (stat.S_ISUID | stat.S_ISGID | stat.S_IWOTH)

    box.sh("rm door; mkdir door; touch door/escaped", cwd=folder)
    cli.fails("cp", f"shared:{folder}/.", target)
    cli.fails("cp", f"shared:{folder}/door", target)
    assert list(outside.iterdir()) == []


def test_going_back_and_branching(api, cli):
    pet = api.create(name="pet").start_counter(1)
    first = cli("snapshot", "create", "pet")
    pet.count(1)
    children = cli("fork", "pet", "-n", "2").split()
    cli("rollback", "pet", first)
    assert [api.box(key).count() for key in ("pet", *children)] == [1, 2, 2]
    cli("suspend", "pet")
    assert pet.describe()["state"] == "suspended"

    stopped = cli("stop", "pet")
    assert cli("snapshot", "ls", "-q", "--parent", first, "--source", pet.id).split().count(stopped) == 1
    assert {entry["id"] for entry in json.loads(cli("snapshot", "ls", "--json"))} == api.snapshots().keys()
    twin = cli("snapshot", "fork", stopped, "--name", "twin")
    resumed = cli("snapshot", "resume", stopped)
    restored = cli("snapshot", "restore", stopped)
    assert [api.box(key).count() for key in (twin, resumed, restored)] == [1, 1, 1]
    assert stopped in cli("snapshot", "ls", "--history")

    tree = cli("snapshot", "tree")
    assert tree.index(first) < tree.index(stopped) < tree.index(twin)
    assert all(key in tree for key in (*children, resumed, restored))
    cli("snapshot", "rm", first, stopped)
    assert not {first, stopped} & (api.snapshots() | api.checkpoints()).keys()


def test_export_and_import(api, cli, tmp_path):
    archive = tmp_path / "archive"
    snapshot = cli("snapshot", "create", "--stop", api.create().start_counter(6).id)
    cli("snapshot", "export", snapshot, archive)
    cli("snapshot", "rm", snapshot)
    assert stat.S_IMODE(archive.stat().st_mode) == 0o600
    assert "snapshot not found" in cli.fails("snapshot", "export", snapshot, archive)
    imported = cli("snapshot", "import", archive)
    archive.unlink()
    assert api.box(cli("snapshot", "resume", "--discard", imported)).count() == 6
    assert api.checkpoints() == {}
