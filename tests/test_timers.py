"""Suspending, time to live, retention, and the events that report them."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE

from harness.host import MIB, eventually


def is_suspended(box):
    return box.api.sandboxes()[box.id]["state"] == "suspended"


def test_a_suspended_sandbox_has_no_process_and_wakes_on_request(daemon):
    api = daemon.start()
    box = api.create(name="pet").start_counter(4)
    box.call("suspend")
    box.call("suspend")
    assert box.describe().items() >= {"state": "suspended", "usage": None}.items()
    assert api.snapshots() == {}
    eventually(lambda: not daemon.vmms())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(api.box("pet").sh, ["echo awake"] * 4)) == ["awake"] * 4
    assert (box.count(), len(daemon.vmms())) == (4, 1)

    box.call("suspend")
    [child] = box.fork()
    child.call("suspend")
    assert api.resume(child.snapshot()).count() == 4
    box.call("suspend")
    daemon.assert_nothing_leaks()


def test_idleness_suspends_but_work_and_attached_clients_do_not(api, cli):
    idle = api.create(idle_suspend_secs=1).start_counter(4)
    busy, attached = api.create(idle_suspend_secs=1), api.create(idle_suspend_secs=1)
    with cli.start("exec", attached.id, "sh", "-c", "echo ready; cat", stdin=PIPE) as client:
        client.stdout.readline()
        assert busy.sh("sleep 3; echo done") == "done"
        assert not is_suspended(attached)
        assert client.communicate(b"still here")[0] == b"still here"
    eventually(lambda: all(map(is_suspended, (idle, busy, attached))))
    assert idle.count() == 4


def test_the_daemon_can_set_a_default_idle_time(daemon):
    box = daemon.start("--idle-suspend-secs", "1").create()
    eventually(lambda: is_suspended(box))


def test_the_end_of_a_ttl_stops_a_sandbox_and_keeps_it_unless_it_is_ephemeral(api):
    kept, ephemeral = api.create().start_counter(4), api.create(ttl_secs=1, ephemeral=True)
    asleep, reprieved = api.create(), api.create(ttl_secs=9000)
    asleep.call("suspend")
    api.call("PATCH", reprieved.route, {"ttl_secs": 3})
    api.call("PATCH", reprieved.route, {"ttl_secs": None})
    for box in (kept, asleep):
        api.call("PATCH", box.route, {"ttl_secs": 3})
    eventually(lambda: not {kept.id, ephemeral.id, asleep.id} & api.sandboxes().keys())

    history = api.history()
    reasons = [history[box.id]["end_reason"] for box in (kept, asleep, ephemeral, reprieved)]
    assert reasons == ["snapshotted", "snapshotted", "destroyed", None]
    assert api.snapshots(source_sandbox_id=ephemeral.id) == {}
    resumed = api.resume(history[kept.id]["final_snapshot_id"])
    api.call("PATCH", resumed.route, {"ttl_secs": None})
    assert resumed.count() == 4


def test_stopping_an_ephemeral_sandbox_or_its_fork_keeps_nothing(api):
    box = api.create(ephemeral=True)
    for each in (*box.fork(), box):
        assert api.call("DELETE", each.route) == {"kept": False, "snapshot_id": None}
    eventually(lambda: not api.snapshots())


def test_retention_by_age_spares_what_came_from_a_snapshot(daemon):
    api = daemon.start()
    box = api.create().start_counter(4)
    held, retired = box.checkpoint(), box.checkpoint()
    child = api.resume(retired)
    time.sleep(2)
    assert (api.snapshots().keys(), api.checkpoints().keys()) == ({held}, {retired})

    daemon.terminate()
    daemon.start("--retain-secs", "1")
    eventually(lambda: not api.snapshots() and not api.checkpoints())
    assert (box.count(), child.count()) == (4, 4)


def test_retention_by_size_drops_the_oldest_first(daemon):
    api = daemon.start("--retain-bytes", str(60 * MIB))
    snapshots = []
    for _ in range(3):
        box = api.create()
        box.sh("head -c 20M /dev/urandom >/dev/shm/noise")
        snapshots.append(box.snapshot())
    eventually(lambda: snapshots[0] not in api.snapshots())
    assert api.fork(snapshots[2]).exists("/dev/shm/noise")


def test_events_tell_a_sandboxs_life_in_order(api):
    with api.stream("GET", "/events") as stream:
        assert stream.headers["content-type"] == "text/event-stream"
        box = api.create()
        api.call("PATCH", box.route, {"tags": {"k": "v"}})
        snapshot = box.checkpoint()
        box.call("suspend")
        box.sh("true")
        box.call("rollback", snapshot_id=snapshot)
        box.destroy()
        api.resume(snapshot)
        api.call("DELETE", f"/snapshots/history/{snapshot}")

        seen = []
        for event in (json.loads(line[5:]) for line in stream if line.startswith(b"data:")):
            about = event["sandbox_id"] if event["type"].startswith("sandbox") else event["snapshot_id"]
            if about in (box.id, snapshot):
                seen.append(event["type"])
            if seen[-1:] == ["snapshot_deleted"]:
                break
    assert seen == [
        "sandbox_started",
        "sandbox_changed",
        "snapshot_created",
        "sandbox_suspended",
        "sandbox_woke",
        "sandbox_rolled_back",
        "sandbox_ended",
        "snapshot_retired",
        "snapshot_deleted",
    ]
