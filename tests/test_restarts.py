"""The daemon stops, is killed, or dies at the worst moment."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from harness.api import BROKEN
from harness.host import IN_LAB, SLOW, eventually, needs_root

PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")


def test_after_kill_9_the_next_daemon_adopts_what_runs(daemon):
    api = daemon.start(warm=1)
    box = api.create(name="pet", tags={"k": "v"}, env={"KEPT": "yes"}).start_counter(1)
    snapshot, asleep = box.checkpoint(), box.fork()[0]
    asleep.call("suspend")
    box.count(1)
    listed, vmms = api.sandboxes(), daemon.vmms()

    daemon.kill()
    daemon.start()
    assert api.sandboxes() == listed
    # The pool's is gone, and the sandbox's is the same process.
    eventually(lambda: len(daemon.vmms()) == 1)
    assert daemon.vmms()[0] in vmms
    assert (box.count(), box.sh("echo $KEPT")) == (2, "yes")
    assert [each.count() for each in (*box.fork(), asleep, api.fork(snapshot))] == [2, 1, 1]
    daemon.assert_nothing_leaks()


def test_a_sandbox_that_died_with_its_daemon_is_recorded(daemon):
    api = daemon.start()
    box = api.create(name="pet").start_counter(1)
    snapshot = box.checkpoint()
    daemon.kill()
    os.kill(*daemon.vmms(), signal.SIGKILL)
    eventually(lambda: not daemon.vmms())

    daemon.start()
    assert api.sandboxes() == {}
    assert api.history()[box.id]["end_reason"] == "orphaned_by_restart"
    assert api.fork(snapshot).count() == 1
    daemon.assert_nothing_leaks()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_after_a_clean_stop_sandboxes_wake_under_their_ids(daemon, how):
    api = daemon.start(warm=1)
    box = api.create(name="pet").start_counter(1)
    box.write("/root/unsynced", b"kept")
    [child] = box.fork()
    child.count(1)
    with (
        api.stream("GET", "/events"),
        daemon.cli.start("exec", "pet", "sh", "-c", "echo; sleep 9000") as client,
    ):
        client.stdout.readline()
        daemon.terminate(how)
        assert client.wait() == 125
    assert daemon.vmms() == []

    daemon.start()
    assert {each["state"] for each in api.sandboxes().values()} == {"suspended"}
    assert (api.box("pet").count(), child.count(), box.read("/root/unsynced")) == (1, 2, b"kept")
    daemon.assert_nothing_leaks()


def test_a_snapshot_keeps_its_engine_and_without_it_still_has_its_disk(daemon, tmp_path):
    api = daemon.start()
    engine = api.call("GET", "/status")["engine"]
    if engine["name"] != "qemu":
        pytest.skip("it fakes an upgrade of QEMU")
    box = api.create().start_counter(1)
    box.sh("echo kept >/root/file; sync")
    snapshot = box.snapshot()
    daemon.terminate()
    pinned = [path for path in (daemon.data_dir / "engines").iterdir() if path.is_dir()]

    # The same program under another patch number.
    installed = Path(shutil.which("qemu-system-x86_64")).resolve()
    newer = engine["version"][:-1] + str((int(engine["version"][-1]) + 1) % 10)
    upgraded = tmp_path / "bin" / installed.name
    upgraded.parent.mkdir()
    upgraded.write_bytes(installed.read_bytes().replace(engine["version"].encode(), newer.encode()))
    upgraded.chmod(0o755)
    for sibling in ("lib", "share"):
        (tmp_path / sibling).symlink_to(installed.parents[1] / sibling)
    daemon.host_cli.env["PATH"] = f"{upgraded.parent}:{os.environ['PATH']}"
    assert daemon.start().call("GET", "/status")["engine"]["version"] == newer
    fork = api.fork(snapshot)
    assert fork.count() == 1
    fork.destroy()

    daemon.terminate()
    for bundle in pinned:
        shutil.rmtree(bundle)
    daemon.start()
    api.request("POST", f"/snapshots/{snapshot}/resume").refused(409, "snapshot_incompatible", "memory=false")
    assert api.resume(snapshot, memory=False).read("/root/file") == b"kept\n"
    daemon.assert_nothing_leaks()


def test_a_second_daemon_on_the_same_directory_is_refused(shared_daemon, box):
    assert str(shared_daemon.data_dir) in shared_daemon.host_cli.fails("serve", "--listen", "127.0.0.1:0")
    assert box.sh("echo alive") == "alive"


CAPTURE = ["capture.frozen", "capture.paused", "capture.copied", "capture.synced", "capture.committed"]
START = ["start.spawned", "start.running", "start.committed"]
CRASHES = [
    *[(step, "checkpoint") for step in CAPTURE],
    *[(step, "stop") for step in CAPTURE[-2:]],
    *[(step, "resume") for step in START],
    *[(step, "rollback") for step in START[-2:]],
    ("capture.committed", "suspend"),
    ("start.running", "fork"),
    ("delete.committed", "delete"),
    ("delete.committed", "destroy"),
]


@pytest.mark.parametrize(("step", "action"), CRASHES)
def test_a_crash_loses_nothing_acknowledged_and_leaks_nothing(daemon, step, action):
    api = daemon.start()
    box = api.create().start_counter(1)
    box.sh("echo 1 >/root/file; sync")
    snapshot = box.checkpoint()
    box.sh("echo 2 >/root/file; sync")
    box.count(1)

    daemon.kill()
    daemon.start(SANDFORK_CRASH_AT=step)
    with pytest.raises(BROKEN):
        {
            "checkpoint": box.checkpoint,
            "stop": box.snapshot,
            "suspend": lambda: box.call("suspend"),
            "resume": lambda: api.resume(snapshot),
            "rollback": lambda: box.call("rollback", snapshot_id=snapshot),
            "fork": lambda: box.fork(2),
            "delete": lambda: api.call("DELETE", f"/snapshots/{snapshot}"),
            "destroy": box.destroy,
        }[action]()
    assert daemon.process.wait(20 * SLOW) == -signal.SIGKILL
    daemon.start()

    def state(each):
        """Memory and disk must be of the same instant."""
        count = each.count()
        assert each.sh("echo 3 >/proc/sys/vm/drop_caches; cat /root/file") == str(count)
        return count

    live = {key: state(api.box(key)) for key in api.sandboxes()}
    eventually(lambda: len(daemon.vmms()) == len(live))
    saved = {key: state(api.fork(key)) for key in api.snapshots()}
    saved |= {key: state(api.restore(key)) for key in api.checkpoints()}

    committed = step.endswith("committed")
    assert saved.get(snapshot) == (None if action == "delete" else 1)
    if action == "destroy":
        assert live == {}
    elif action == "stop" and committed:
        assert live == {}
        assert saved[api.history()[box.id]["final_snapshot_id"]] == 2
    elif action == "resume":
        assert sorted(live.values()) == ([1, 2] if committed else [2])
    else:
        assert live == {box.id: 1 if action == "rollback" and committed else 2}
    if box.id in live:
        assert state(box.fork()[0]) == live[box.id]
    daemon.assert_nothing_leaks()


def adopt_and_fork(daemon, *flags):
    box = daemon.start(*flags).create().start_counter(1)
    daemon.kill()
    daemon.start(*flags)
    box.count(1)
    assert box.fork()[0].count() == 2
    daemon.assert_nothing_leaks()


@needs_root
def test_an_unprivileged_daemon_jails_adopts_and_forks(unprivileged_daemon):
    adopt_and_fork(unprivileged_daemon)
    assert unprivileged_daemon.api.call("GET", "/status")["jailer_enabled"]


@needs_root
@pytest.mark.skipif(
    not IN_LAB, reason="it changes a setting of the whole machine, so it runs only in the lab"
)
@pytest.mark.parametrize("engine", ["qemu", "firecracker"])
def test_yama_lets_an_unprivileged_daemon_capture_what_it_adopted(unprivileged_daemon, engine):
    before = PTRACE_SCOPE.read_text()
    PTRACE_SCOPE.write_text("1")
    try:
        unprivileged_daemon.host_cli.env["SANDFORK_ENGINE"] = engine
        adopt_and_fork(unprivileged_daemon)
    finally:
        PTRACE_SCOPE.write_text(before)


def test_a_signal_to_the_whole_service_loses_no_sandbox(daemon):
    box = daemon.start().create().start_counter(1)
    for vmm in daemon.vmms():
        os.kill(vmm, signal.SIGTERM)
    assert box.count(1) == 2
    daemon.terminate()
    daemon.start()
    assert box.count() == 2
