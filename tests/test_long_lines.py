"""Many generations of one sandbox, which make layers merge and QEMU's process be replaced."""

from concurrent.futures import ThreadPoolExecutor

from harness.host import IN_LAB, eventually

# More than a snapshot keeps of disk layers (8) and memory layers (16), and than QEMU keeps open (48).
GENERATIONS = 20 if IN_LAB else 52


def test_every_generation_of_a_long_line_is_whole(daemon):
    api = daemon.start()
    box = api.create().start_counter()
    first_process = daemon.vmms()
    snapshots = {}
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(box.sh, "mkfifo /run/gate; echo ran >>/root/runs; cat /run/gate")
        eventually(lambda: box.exists("/root/runs"))
        for generation in range(1, GENERATIONS + 1):
            box.sh(f"echo {generation} >>/root/line; sync /root/line; echo 1 >/run/ask; read n </run/answer")
            snapshots[generation] = box.checkpoint()
        box.sh("echo through >/run/gate")
        assert waiting.result() == "through"
    if api.call("GET", "/status")["engine"]["name"] == "qemu" and not IN_LAB:
        assert daemon.vmms() != first_process

    kept = {generation: snapshots.pop(generation) for generation in (3, GENERATIONS // 2, GENERATIONS)}
    for snapshot in snapshots.values():
        api.call("DELETE", f"/snapshots/{snapshot}")
    for generation, snapshot in kept.items():
        child = api.fork(snapshot)
        on_disk = child.sh("echo 3 >/proc/sys/vm/drop_caches; cat /root/runs /root/line").split()
        assert (child.count(), on_disk) == (generation, ["ran", *map(str, range(1, generation + 1))])

    daemon.kill()
    daemon.start()
    assert box.count() == GENERATIONS
    daemon.assert_nothing_leaks()
