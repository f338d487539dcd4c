"""The commands that need no daemon: `run`, `setup` and `doctor`."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness.cli import Cli
from harness.host import eventually

HAS_VIRTUALIZATION = re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text()) is not None
TESTS = """
import unittest, lib
class Tests(unittest.TestCase):
    def test_passes(self):
        self.assertEqual(lib.double(2), 4)
    def test_fails(self):
        self.assertEqual(lib.double(2), 5)
"""


def files(directory):
    return sorted(path for path in directory.rglob("*") if not path.is_dir())


@pytest.fixture
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture
def alone(daemon, scratch):
    """Commands on a prepared directory with no daemon. Afterwards nothing of theirs may be left."""
    before = files(daemon.data_dir)
    yield Cli(daemon.host_cli.env | {"TMPDIR": str(scratch)})
    assert daemon.vmms() == []
    assert list(scratch.iterdir()) == []
    assert [path for path in files(daemon.data_dir) if path not in before and path.stat().st_size] == []


def test_run_is_quiet_and_passes_everything_through(alone):
    result = alone.run("run", "-e", "A=b", "--", "sh", "-c", "cat; echo $A >&2; exit 9", stdin=b"in\0\xff")
    assert (result.returncode, result.stdout, result.stderr) == (9, b"in\0\xff", b"b\n")
    assert "timed out" in alone.fails("run", "--timeout", "1", "sleep", "9000", status=124)


def test_a_copied_project_tests_as_it_does_on_the_host(alone, tmp_path):
    (tmp_path / "lib.py").write_text("def double(n):\n    return 2 * n\n")
    (tmp_path / "test_lib.py").write_text(TESTS)
    inside = alone.run("run", "--copy", tmp_path, "--", "python", "-m", "unittest")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["lib.py", "test_lib.py"]
    outside = subprocess.run([sys.executable, "-m", "unittest"], cwd=tmp_path, capture_output=True)
    assert inside.returncode == outside.returncode == 1
    assert inside.stderr.splitlines()[-1] == outside.stderr.splitlines()[-1] == b"FAILED (failures=1)"


def test_the_copy_belongs_to_the_user_who_runs_in_it(alone, tmp_path):
    (tmp_path / "sub").mkdir()
    script = "touch new && echo $PWD $(id -un)"
    assert (
        alone("run", "--copy", tmp_path, "-u", "user", "-w", "sub", "sh", "-c", script)
        == "/workspace/sub user"
    )


def test_its_own_failures_are_125(alone, tmp_path):
    assert "no-such" in alone.fails("run", "--copy", tmp_path / "no-such", "true", status=125)
    assert "vcpu_count" in alone.fails("run", "--vcpus", "0", "true", status=125)
    assert "no-such" in alone.fails("run", "--user", "no-such", "true", status=125)
    alone.fails("run", status=125)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_nothing_running(alone, daemon, how):
    def hear_hangups():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    with alone.start("run", "sh", "-c", "echo ready; sleep 9000", preexec_fn=hear_hangups) as run:
        run.stdout.readline()
        assert len(daemon.vmms()) == 1
        run.send_signal(how)
        assert run.wait() == 128 + how


def test_a_closed_pipe_leaves_nothing_running(alone):
    with alone.start("run", "yes") as run:
        run.stdout.readline()
        run.stdout.close()
        assert (run.wait(), run.stderr.read()) == (128 + signal.SIGPIPE, b"")


def test_kill_9_leaves_nothing_running_and_the_next_run_tidies_up(alone, daemon, tmp_path):
    # Only its socket stays behind, in the temporary directory.
    doomed = Cli(alone.env | {"TMPDIR": str(tmp_path)})
    with doomed.start("run", "sh", "-c", "echo ready; sleep 9000") as run:
        run.stdout.readline()
        run.kill()
    eventually(lambda: not daemon.vmms())
    assert alone("run", "echo", "again") == "again"


def test_runs_work_side_by_side_and_beside_a_daemon(shared_daemon, api):
    before = api.history().keys()
    runs = [shared_daemon.host_cli.start("run", "echo", str(n)) for n in range(4)]
    assert [run.communicate() for run in runs] == [(b"%d\n" % n, b"") for n in range(4)]
    assert api.history().keys() == before


def test_with_a_url_run_borrows_the_daemon(api, cli):
    before = api.sandboxes().keys()
    with cli.start("run", "sh", "-c", "echo ready; sleep 9000") as run:
        run.stdout.readline()
        [borrowed] = api.sandboxes().keys() - before
        run.terminate()
        assert run.wait() == 128 + signal.SIGTERM
    assert api.history()[borrowed]["end_reason"] == "destroyed"


def test_setup_survives_interruption_and_company(new_daemon):
    daemon = new_daemon(parts=["guest"])
    cli = daemon.host_cli
    # Only the parts that need no network are left to do.
    for initrd in (daemon.data_dir / "guest").glob("initrd-*"):
        initrd.unlink()
    for how in (signal.SIGKILL, signal.SIGINT):
        with cli.start("setup") as setup:
            eventually(daemon.vmms)
            setup.send_signal(how)
            assert setup.wait() != 0
        eventually(lambda: not daemon.vmms())

    rivals = [cli.start("setup"), cli.start("setup"), cli.start("run", "echo", "ready")]
    outputs = [rival.communicate() for rival in rivals]
    assert [rival.returncode for rival in rivals] == [0, 0, 0], outputs
    assert all(b"ready" in stdout for stdout, _ in outputs)
    assert any(progress for _, progress in outputs)
    assert len([path for path in (daemon.data_dir / "templates").iterdir() if path.is_dir()]) == 1
    assert cli.run("setup").stderr == b""


def test_doctor_names_the_engine_and_proves_that_a_sandbox_starts(alone, api, shared_daemon):
    engine, report = api.call("GET", "/status")["engine"], alone("doctor")
    assert "started and ran a command" in report
    for text in (report, shared_daemon.log()):
        assert engine["name"] in text.lower()
        assert ("20 times slower" in text) == engine["emulated"]


def test_doctor_prepares_nothing(new_daemon):
    daemon = new_daemon(parts=[])
    report = daemon.host_cli.run("doctor").stdout.decode()
    assert "sandfork setup" in report
    assert list(daemon.data_dir.iterdir()) == []


@pytest.mark.skipif(HAS_VIRTUALIZATION, reason="this CPU has hardware virtualization")
def test_firecracker_is_refused_without_hardware_virtualization(alone):
    # Not a real Firecracker, so that nothing can touch /dev/kvm if the rule is broken.
    engine = ["--engine", "firecracker", "--firecracker", "/bin/false"]
    assert "vmx" in alone.fails("serve", "--listen", "127.0.0.1:0", *engine)
    assert "vmx" in alone.fails("run", *engine, "true", status=125)
    doctor = alone.run("doctor", *engine)
    assert (doctor.returncode, b"vmx" in doctor.stdout) == (1, True)


def test_a_virtual_machine_is_jailed_unless_asked(daemon):
    def namespaces_shared_with_us():
        daemon.api.create()
        [vmm] = daemon.vmms()
        kinds = ("user", "mnt", "net", "pid")
        return [
            Path(f"/proc/{vmm}/ns/{kind}").readlink() == Path(f"/proc/self/ns/{kind}").readlink()
            for kind in kinds
        ]

    daemon.start()
    assert not any(namespaces_shared_with_us())
    status = Path(f"/proc/{daemon.vmms()[0]}/status").read_text()
    assert re.search(r"^Uid:\s+[1-9]", status, re.M)
    assert re.search(r"^CapEff:\s+0+$", status, re.M)
    daemon.assert_nothing_leaks()
    daemon.terminate()

    api = daemon.start("--no-jail")
    assert not api.call("GET", "/status")["jailer_enabled"]
    assert api.create().start_counter(1).fork()[0].count() == 1
