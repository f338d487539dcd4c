"""Sandboxes that are started ahead of need."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

from harness.host import SLOW, eventually
from harness.images import TINY, Layer


def counts(api, pool):
    listed = api.pools()[pool]
    return listed["warm_ready"], listed["claimed"]


def test_a_pool_hands_each_guest_out_once_and_survives_restarts(daemon):
    api = daemon.start()
    snapshot = api.create().start_counter(at=7).snapshot()
    api.call("POST", "/images", {"id": "ready", "snapshot_id": snapshot})
    assert (
        daemon.cli("pool", "create", "workers", "--image", "ready", "--warm", "2", "--max", "3") == "workers"
    )
    eventually(lambda: counts(api, "workers") == (2, 0))
    assert (api.sandboxes(), api.snapshots().keys(), len(api.history())) == ({}, {snapshot}, 1)

    ready = set(daemon.vmms())
    first = api.create(image_id="ready", name="first", tags={"a": "b"}, env={"A": "1"})
    assert 'pool_claims_total{result="warm"} 1' in api.request("GET", "/metrics").body.decode()
    assert (first.count(1), first.sh("echo $A")) == (8, "1")
    assert json.loads(first.read("/run/sandfork/metadata.json")) == {
        "id": first.id,
        "name": "first",
        "tags": {"a": "b"},
    }
    first.destroy()
    assert len(ready - set(daemon.vmms())) == 1
    second, third = api.create(image_id="ready"), api.create(image_id="ready")
    assert (second.count(), third.count()) == (7, 7)
    # Neither a fork nor another image's sandbox takes a place.
    second.fork()[0].destroy()
    api.create()
    eventually(lambda: counts(api, "workers") == (1, 2))

    for end in (daemon.kill, daemon.terminate):
        end()
        daemon.start()
        eventually(lambda: counts(api, "workers") == (1, 2))
    second.snapshot()
    eventually(lambda: counts(api, "workers") == (2, 1))
    assert daemon.cli("pool", "ls").splitlines()[1].split() == [
        "workers",
        "ready",
        "2",
        "512",
        "MiB",
        "2/2",
        "1",
        "3",
    ]
    assert api.call("GET", "/status")["counts"]["pool_warm_ready"] == 2

    daemon.cli("pool", "rm", "workers")
    assert (api.pools(), third.count()) == ({}, 7)
    api.delete_everything()
    api.call("DELETE", "/images/ready")
    daemon.assert_nothing_leaks()


def test_creates_queue_at_max_count_and_give_up_after_wait_secs(daemon):
    api = daemon.start(warm=1)
    api.call("POST", "/pools", {"id": "one", "warm_count": 0, "max_count": 1, "wait_secs": 4 * SLOW})
    holder = api.create()
    with ThreadPoolExecutor(2) as callers:
        began = time.monotonic()
        waiting = [callers.submit(api.request, "POST", "/sandboxes") for _ in range(2)]
        time.sleep(0.5)
        assert not any(reply.done() for reply in waiting)
        holder.destroy()
        served, refused = sorted((reply.result() for reply in waiting), key=lambda reply: reply.status)
        assert list(api.sandboxes()) == [served.json["id"]]
        refused.refused(503, "out_of_capacity", "pool one")
        assert refused.headers["retry-after"] and time.monotonic() - began >= 4 * SLOW
        eventually(lambda: (counts(api, "one"), counts(api, "default")) == ((0, 1), (1, 0)))

        freed = callers.submit(api.create)
        time.sleep(0.2)
        api.call("DELETE", "/pools/one")
        assert freed.result().sh("echo served") == "served"
    anew = api.call("POST", "/pools", {"id": "one", "warm_count": 0})
    assert (anew["claimed"], anew["wait_secs"]) == (0, 30)


def test_a_pool_whose_image_cannot_boot_says_so_and_backs_off(daemon, tmp_path):
    api = daemon.start()
    broken = Layer().add("proc", b"a file, where the agent needs a directory").save(tmp_path / "broken.tar")
    api.call("POST", "/images", {"id": "broken", "path": str(broken)})
    api.call("POST", "/pools", {"id": "hopeless", "warm_count": 2, "image_id": "broken", **TINY})
    error = eventually(lambda: api.pools()["hopeless"]["last_error"], 90)
    assert "/proc" in error
    assert api.call("GET", "/status")["warnings"] == [f"pool hopeless cannot be filled: {error}"]
    assert "trying again in 2s" in daemon.log()
    api.call("DELETE", "/pools/hopeless")
    assert api.call("GET", "/status")["warnings"] == []
    assert daemon.vmms() == []


def test_bad_pools_are_refused(api):
    def add(**fields):
        return api.request("POST", "/pools", {"id": "new", "warm_count": 0} | fields)

    for field, value in [("id", ""), ("max_count", 0), ("vcpu_count", 0), ("warm_count", 1 << 20)]:
        add(**{field: value}).refused(400, "invalid_request", field)
    add(image_id="none").refused(404, "image_not_found")
    add(id="default").refused(409, "name_taken")
    api.request("DELETE", "/pools/new").refused(404, "pool_not_found")
    assert list(api.pools()) == ["default"]
