"""Snapshot, resume, fork, restore and roll back."""

import time
from concurrent.futures import ThreadPoolExecutor

from harness.box import SMALL
from harness.host import MIB, eventually

WORKER = """
import os, zlib
state = bytearray(os.urandom(1 << 20)) * 200
for page in range(0, len(state), 4096):
    state[page:page + 4] = page.to_bytes(4)
ask, answer = open("/run/ask", "r+b", 0), open("/run/answer", "r+b", 0)
total = 0
while line := ask.readline():
    step = int(line)
    total += step
    state[step * 65536] ^= min(step, 1)
    answer.write(b"%d %d\\n" % (total, zlib.crc32(state[::65536])))
"""


def test_five_generations_keep_every_unsynced_write(api):
    box = api.create().start_counter()
    box.sh(
        "(exec 5>/root/open; rm /root/open; echo held >&5; exec sleep 9000) >/dev/null & echo $! >/run/holder"
    )
    for round in range(5):
        box.sh(f"echo {round} | tee -a /root/disk >>/dev/shm/memory")
        box.count(1)
        box = api.resume(box.snapshot())
    box.sh("sync; echo 3 >/proc/sys/vm/drop_caches")
    assert box.read("/root/disk") == box.read("/dev/shm/memory") == b"0\n1\n2\n3\n4\n"
    assert box.sh("cat /proc/$(cat /run/holder)/fd/5") == "held"
    assert box.count() == 5


def test_a_snapshot_ends_the_sandbox_and_a_resume_retires_the_snapshot(api):
    box = api.create(name="pet", tags={"k": "v"})
    snapshot = box.snapshot()
    assert box.id not in api.sandboxes()
    expected = {"name": "pet", "tags": {"k": "v"}, "source_sandbox_id": box.id, "parent_snapshot_id": None}
    assert api.snapshots()[snapshot].items() >= (expected | {"forked_into": None}).items()
    api.request("GET", "/sandboxes/by-name/pet").refused(409, "conflict", snapshot)
    api.request("POST", f"/snapshots/history/{snapshot}/restore").refused(404, "snapshot_not_found")

    resumed = api.resume(snapshot)
    assert resumed.describe().items() >= {"name": "pet", "origin": "resume"}.items()
    assert snapshot not in api.snapshots()
    assert api.checkpoints()[snapshot]["retired_at_unix"]
    assert resumed.id in api.history(live_only=True)

    second = resumed.snapshot()
    api.resume(second, retain_history=False)
    assert (api.snapshots(), api.checkpoints().keys()) == ({}, {snapshot})


def test_racing_resumes_have_one_winner(api):
    route = f"/snapshots/{api.create().snapshot()}/resume"
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: api.request("POST", route).status, range(4))) == [200, 404, 404, 404]


def test_history_restores_any_number_of_times(api):
    snapshot = api.create(name="pet").start_counter(7).snapshot()
    holder = api.resume(snapshot)
    assert holder.count(1) == 8
    unnamed = api.restore(snapshot)
    holder.destroy()
    named = api.restore(snapshot)
    assert [(box.describe()["name"], box.count()) for box in (unnamed, named)] == [(None, 7), ("pet", 7)]

    api.call("DELETE", f"/snapshots/history/{snapshot}")
    assert api.checkpoints() == {}
    assert named.fork()[0].count() == 7


def test_a_checkpoint_leaves_the_sandbox_its_name_and_records_lineage(api):
    box = api.create(name="pet")
    first, second = box.checkpoint(), box.checkpoint()
    child = api.fork(first)
    third = child.checkpoint()
    assert api.call("GET", "/sandboxes/by-name/pet") == {"id": box.id}
    assert api.snapshots(source_sandbox_id=box.id).keys() == {first, second}
    assert api.snapshots(parent_snapshot_id=first).keys() == {second, third}
    assert api.snapshots(parent_snapshot_id=first, source_sandbox_id=child.id).keys() == {third}
    assert api.resume(second).describe()["name"] is None
    assert api.checkpoints(source_sandbox_id=box.id).keys() == {second}
    assert api.checkpoints(source_sandbox_id=child.id) == {}


def test_a_snapshot_stores_what_changed(api):
    box = api.create()
    box.sh("head -c 32M /dev/urandom >/dev/shm/noise")
    large, small = box.checkpoint(), box.checkpoint()
    snapshots = api.snapshots()
    assert 32 * MIB < snapshots[large]["size_bytes"] < 64 * MIB
    assert snapshots[small]["size_bytes"] < 8 * MIB


def test_forks_of_a_snapshot_are_independent_of_it_and_of_each_other(api):
    snapshot = api.create(name="pet").start_counter(10).snapshot()
    reply = api.call("POST", f"/snapshots/{snapshot}/fork", {"count": 3})
    assert reply["id"] == reply["ids"][0]
    forks = [api.box(fork) for fork in reply["ids"]]
    named = api.call("POST", f"/snapshots/{snapshot}/fork", {"name": "twin"})["id"]
    assert [fork.describe()["name"] for fork in (*forks, api.box(named))] == [None, None, None, "twin"]
    assert api.snapshots()[snapshot]["forked_into"] == named

    api.call("DELETE", f"/snapshots/{snapshot}")
    for step, fork in enumerate(forks):
        fork.sh(f"echo {step} >>/root/mine; sync; echo 3 >/proc/sys/vm/drop_caches")
        assert fork.count(step) == 10 + step
    assert [fork.read("/root/mine") for fork in forks] == [b"0\n", b"1\n", b"2\n"]
    stopped = api.call("DELETE", forks[2].route)
    assert api.resume(stopped["snapshot_id"]).count() == 12


def test_bad_forks_are_refused(api):
    box = api.create(name="pet")
    route = f"/snapshots/{box.checkpoint()}/fork"
    before = api.sandboxes().keys(), api.snapshots().keys()
    for count in (0, 257):
        box.request("fork", count=count).refused(400, "invalid_request", "count")
        api.request("POST", route, {"count": count}).refused(400, "invalid_request", "count")
    api.request("POST", route, {"count": 2, "name": "x"}).refused(400, "invalid_request", "name")
    api.request("POST", route, {"name": "a b"}).refused(400, "invalid_request", "name")
    api.request("POST", route, {"name": "pet"}).refused(409, "name_taken", "pet")
    assert (api.sandboxes().keys(), api.snapshots().keys()) == before


def test_a_live_forks_snapshot_goes_with_its_last_child_unless_kept(api):
    box = api.create()
    passing, kept = box.call("fork", count=2), box.call("fork", keep_snapshot=True)
    for child in (passing["ids"][0], *kept["ids"]):
        api.box(child).destroy()
    assert api.snapshots().keys() == {passing["snapshot_id"], kept["snapshot_id"]}
    api.box(passing["ids"][1]).destroy()
    eventually(lambda: api.snapshots().keys() == {kept["snapshot_id"]})


def test_every_setting_carries_over(api):
    settings = {"tags": {"k": "v"}, "idle_suspend_secs": 8000, "ttl_secs": 9000, "ephemeral": False}
    box = api.create(env={"KEPT": "yes"}, **settings, **SMALL)
    [child] = box.fork()
    [grandchild] = child.fork()
    snapshot = box.snapshot()
    for each in (grandchild, api.fork(snapshot), api.resume(snapshot), api.restore(snapshot)):
        assert each.describe().items() >= (settings | SMALL).items()
        assert each.sh("echo $KEPT") == "yes"


def test_rollback_goes_back_and_forth_under_the_same_id(api):
    box = api.create(name="pet").start_counter(1)
    early = box.checkpoint()
    box.write("/root/later", b"x")
    box.count(1)
    late = box.checkpoint()
    for snapshot, count in [(early, 1), (late, 2), (early, 1)]:
        box.call("rollback", snapshot_id=snapshot)
        assert (box.count(), box.exists("/root/later")) == (count, count == 2)
        box.count(100)
    assert box.describe().items() >= {"name": "pet", "parent_snapshot_id": early}.items()
    box.request("rollback", snapshot_id="nothing").refused(404, "snapshot_not_found")
    assert box.count() == 101


def test_the_clock_is_right_after_every_kind_of_start(api):
    def assert_on_time(box):
        before = time.time()
        assert before - 1 < float(box.sh("date +%s.%N")) < time.time() + 1

    sleeper = api.create()
    snapshot = sleeper.checkpoint()
    sleeper.call("suspend")
    time.sleep(2.5)
    assert_on_time(sleeper)
    assert_on_time(api.fork(snapshot))
    sleeper.call("rollback", snapshot_id=snapshot)
    assert_on_time(sleeper)
    assert_on_time(api.resume(snapshot))


def test_eight_forks_draw_different_random_numbers(api):
    parent = api.create()
    parent.sh("head -c16 /dev/urandom >/dev/null")
    family = [*parent.fork(8), parent]
    assert len({box.sh("head -c16 /dev/urandom", encoding="base64") for box in family}) == 9


def test_a_python_process_with_200_mib_is_forked_32_ways(api):
    def ask(box, step):
        total, checksum = box.sh(f"echo {step} >/run/ask; read line </run/answer; echo $line").split()
        return int(total), checksum

    parent = api.create()
    parent.write("/root/worker.py", WORKER.encode())
    parent.sh("mkfifo /run/ask /run/answer; python3 /root/worker.py >/root/log 2>&1 &")
    start = ask(parent, 1000)

    children = parent.fork(32)
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(ask, children, [0] * 32)) == {start}
        totals, checksums = zip(*pool.map(ask, children, range(1, 33)), strict=True)
    assert totals == tuple(range(1001, 1033))
    assert len({*checksums, start[1]}) == 33
    assert ask(parent, 0) == start


def test_without_memory_it_boots_afresh_from_the_disk(api):
    box = api.create(env={"KEPT": "yes"}, **SMALL)
    box.sh("echo synced >/root/file; touch /dev/shm/memory; sync")
    snapshot = box.snapshot()
    for start in (api.fork, api.resume, api.restore):
        booted = start(snapshot, memory=False)
        assert booted.sh("cat /root/file; echo $KEPT") == "synced\nyes"
        assert not booted.exists("/dev/shm/memory")
    assert booted.start_counter(3).fork()[0].count() == 3
