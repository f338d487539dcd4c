"""Create, find, change and destroy, and what the daemon says about it."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.box import SMALL
from harness.host import MIB, SLOW, eventually


def test_a_sandbox_is_described_by_id_and_by_name(api):
    box = api.create(name="A_b-9", tags={"k": "v"})
    detail = box.describe()
    assert detail.pop("usage")["private_memory_bytes"] > 0
    assert detail == api.sandboxes()[box.id]
    assert abs(detail["created_at_unix"] - time.time()) < 60 * SLOW
    expected = {"name": "A_b-9", "tags": {"k": "v"}, "state": "running", "origin": "create", "image_id": None}
    sizes = {"vcpu_count": 2, "mem_size_mib": 512, "disk_size_mib": 8192}
    assert detail.items() >= (expected | sizes).items()
    assert api.box("A_b-9").describe()["id"] == box.id
    assert api.call("GET", "/sandboxes/by-name/A_b-9") == {"id": box.id}


def test_tag_filters_must_all_match(api):
    both, one = api.create(tags={"a": "1", "b c": "=&é"}), api.create(tags={"a": "1"})
    assert api.sandboxes(**{"tag.a": "1"}).keys() == {both.id, one.id}
    assert api.sandboxes(**{"tag.a": "1", "tag.b c": "=&é"}).keys() == {both.id}
    assert api.call("GET", "/sandboxes?tag.a=2&tag.a=1") == {"sandboxes": []}


def test_patch_changes_only_what_it_names(api):
    box = api.create(tags={"old": "1"}, ttl_secs=9000, idle_suspend_secs=8000)
    changed = api.call("PATCH", box.route, {"tags": {"new": "2"}, "ttl_secs": None})
    assert (changed["tags"], changed["idle_suspend_secs"]) == ({"new": "2"}, 8000)
    assert (changed["ttl_secs"], changed["expires_at_unix"]) == (None, None)
    assert api.sandboxes(**{"tag.new": "2"}).keys() == {box.id}
    api.request("PATCH", box.route, {"name": "x"}).refused(400, "invalid_request", "name")


def test_history_is_newest_first_and_says_how_each_ended(api):
    destroyed, stopped, live = api.create(tags={"n": "1"}), api.create(), api.create()
    destroyed.destroy()
    snapshot = api.call("DELETE", stopped.route)["snapshot_id"]

    history = api.history(limit=3)
    assert list(history) == [live.id, stopped.id, destroyed.id]
    assert [entry["end_reason"] for entry in history.values()] == [None, "snapshotted", "destroyed"]
    assert [entry["final_snapshot_id"] for entry in history.values()] == [None, snapshot, None]
    assert history[destroyed.id]["tags"] == {"n": "1"}
    assert api.history(live_only=True).keys() == api.sandboxes().keys()
    assert list(api.history(live_only=False, limit=2)) == [stopped.id, destroyed.id]
    assert live.id in api.history(limit="many")


def test_sizes_reach_the_guest_and_a_full_disk_is_survivable(api):
    box = api.create(**SMALL)
    cpus, memory_kib = box.sh("nproc; awk '/MemTotal/ {print $2}' /proc/meminfo").split()
    assert cpus == "1"
    assert 180 * 1024 < int(memory_kib) <= 256 * 1024
    reply = api.request("PUT", f"{box.route}/files", data=bytes(80 * MIB), path="/root/big")
    reply.refused(400, "guest_error", "No space left")
    assert box.sh("echo fits >/root/small; ls /root") == "small"


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("name", name) for name in ("", "a b", "a/b", "é", "x" * 65, 7)],
        *[("vcpu_count", count) for count in (0, 17, -1, 1.5, "2", 2**40)],
        *[("mem_size_mib", size) for size in (0, 1, 16385)],
        *[("disk_size_mib", size) for size in (0, 2**32 - 1)],
        ("ttl_secs", 0),
        ("idle_suspend_secs", 0),
        ("tags", {"a": 1}),
        ("env", ["A=1"]),
        ("egres", {"mode": "deny_all"}),
    ],
)
def test_a_bad_setting_is_named_and_starts_nothing(api, field, value):
    before = api.sandboxes().keys()
    api.request("POST", "/sandboxes", {field: value}).refused(400, "invalid_request", field)
    assert api.sandboxes().keys() == before


def test_racing_for_a_name_has_one_winner(api):
    def get_or_create(_):
        return api.call("POST", "/sandboxes/get-or-create", {"name": "contested"})

    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(get_or_create, range(8)))
        assert len({reply["id"] for reply in replies}) == 1
        assert sum(reply["created"] for reply in replies) == 1

        api.box("contested").snapshot()
        replies = list(pool.map(get_or_create, range(8)))
        assert len({reply["id"] for reply in replies}) == 1
        assert not any(reply["created"] for reply in replies)

        statuses = pool.map(lambda _: api.request("POST", "/sandboxes", {"name": "plain"}).status, range(8))
        assert sorted(statuses) == [200] + [409] * 7
    api.request("POST", "/sandboxes/get-or-create", {}).refused(400, "invalid_request", "name")


def test_a_retry_with_an_idempotency_key_gets_the_first_answer(api):
    def repeatedly(route, body, key):
        def send(_):
            return api.call("POST", route, body, headers={"Idempotency-Key": key})

        before = len(api.sandboxes())
        with ThreadPoolExecutor(3) as pool:
            first, *retries = [*pool.map(send, range(3)), send(None)]
        assert retries == [first] * 3
        assert len(api.sandboxes()) == before + body.get("count", 1)
        return first

    box = api.box(repeatedly("/sandboxes", {"name": "once"}, "create-key")["id"])
    repeatedly(f"{box.route}/fork", {"count": 2}, "fork-key")
    repeatedly(f"/snapshots/{box.checkpoint()}/fork", {"count": 2}, "snapshot-fork-key")


def test_a_guest_from_the_pool_has_the_right_time_and_its_own_entropy(api):
    seen = set()
    for _ in range(2):
        eventually(lambda: api.call("GET", "/status")["counts"]["pool_warm_ready"])
        time.sleep(1.5)
        box = api.create()
        before = time.time()
        now, noise = box.sh("date +%s.%N; head -c16 /dev/urandom | base64").split()
        assert before - 1 < float(now) < time.time() + 1
        seen.add(noise)
    assert len(seen) == 2


REBOOT = "python -c 'import ctypes; ctypes.CDLL(None).reboot({})'"


@pytest.mark.parametrize(
    ("script", "detail"),
    [
        pytest.param("echo c >/proc/sysrq-trigger", "panic", id="panic"),
        pytest.param(REBOOT.format(0x4321FEDC), "power", id="poweroff"),
        pytest.param(REBOOT.format(0xCDEF0123), "halt", id="halt"),
        pytest.param(REBOOT.format(0x01234567), "", id="reboot"),
    ],
)
def test_a_guest_that_ends_itself_leaves_the_list(api, script, detail):
    box = api.create(name="doomed")
    reply = box.request("exec", command="sh", args=["-c", f"{script} && sleep 9000"], timeout_secs=20 * SLOW)
    reply.refused(502, "sandbox_failed")
    eventually(lambda: box.id not in api.sandboxes(), 5)
    entry = api.history()[box.id]
    assert entry["end_reason"] == "vm_exited"
    assert entry["end_detail"]
    assert detail in entry["end_detail"].lower()
    api.request("GET", "/sandboxes/by-name/doomed").refused(404, "sandbox_not_found")


def test_a_killed_virtual_machine_leaves_the_list_and_nothing_else(daemon):
    api = daemon.start()
    box = api.create()
    [vmm] = daemon.vmms()
    os.kill(vmm, signal.SIGKILL)
    eventually(lambda: not api.sandboxes(), 5)
    entry = api.history()[box.id]
    assert entry["end_reason"] == "vm_exited"
    assert entry["end_detail"]
    daemon.assert_nothing_leaks()


def test_the_operators_limits_hold(daemon):
    api = daemon.start("--max-sandboxes", "2", SANDFORK_MAX_VCPU_COUNT="2", SANDFORK_MAX_MEM_SIZE_MIB="512")
    api.request("POST", "/sandboxes", {"vcpu_count": 3}).refused(400, "invalid_request", "vcpu_count")
    api.request("POST", "/sandboxes", {"mem_size_mib": 513}).refused(400, "invalid_request", "mem_size_mib")
    first = api.create()
    first.request("fork", count=2).refused(503, "out_of_capacity")
    assert (api.sandboxes().keys(), api.snapshots()) == ({first.id}, {})

    second = api.create()
    reply = api.request("POST", "/sandboxes")
    reply.refused(503, "out_of_capacity")
    assert int(reply.headers["retry-after"]) > 0
    second.destroy()
    assert api.create().sh("echo room") == "room"
    daemon.assert_nothing_leaks()


def test_status_and_metrics_count_what_happens(api):
    def metrics():
        lines = api.request("GET", "/metrics").body.decode().splitlines()
        return {name: float(value) for name, value in (line.split() for line in lines if line[0] != "#")}

    before = metrics()
    api.create().sh("true")
    status, after = api.call("GET", "/status"), metrics()
    assert after["sandboxes_created_total"] == before["sandboxes_created_total"] + 1
    assert after["exec_latency_ms_count"] == before["exec_latency_ms_count"] + 1
    assert status["sandboxes_created_total"] == after["sandboxes_created_total"]
    assert status["counts"]["sandboxes"] == after["sandboxes_active"] == len(api.sandboxes())
    assert (status["auth_enabled"], status["jailer_enabled"]) == (False, True)
    assert status["engine"]["reason"]
    assert status["disk"][0]["free_bytes"] > 0
