"""Work that is under way while a snapshot is taken."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.host import MIB, eventually

GATED = "echo ran >>/root/runs; echo before; until [ -e /root/gate ]; do sleep 0.05; done; echo after"

# Rewrites a ring of blocks for ever, past the page cache, checking each against what it last wrote there.
WRITER = """
import itertools, mmap, os, sys
BLOCKS, SIZE = 64, 65536
file = os.open(f"/root/ring-{sys.argv[1]}", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
buffer = mmap.mmap(-1, SIZE)
for n in itertools.count():
    offset = n % BLOCKS * SIZE
    if n >= BLOCKS:
        os.preadv(file, [buffer], offset)
        assert buffer[:] == (n - BLOCKS).to_bytes(8) * (SIZE // 8), n
    buffer[:] = n.to_bytes(8) * (SIZE // 8)
    os.pwrite(file, buffer, offset)
    if n % BLOCKS == BLOCKS - 1:
        os.fsync(file)
        with open(f"/run/laps-{sys.argv[1]}", "a") as laps:
            laps.write(".")
"""


@pytest.fixture
def background():
    pool = ThreadPoolExecutor(4)
    yield pool.submit
    pool.shutdown(wait=False)


def test_an_exec_completes_once_in_the_parent(api, background):
    box = api.create()
    call = background(box.sh, GATED)
    eventually(lambda: box.exists("/root/runs"))
    box.checkpoint()
    [child] = box.fork()
    for each in (child, box):
        each.write("/root/gate", b"")
    assert call.result() == "before\nafter"
    assert box.read("/root/runs") == child.read("/root/runs") == b"ran\n"
    eventually(lambda: not child.is_running("/root/gate"))


def test_streaming_output_has_no_gap_or_repeat(api, background):
    box = api.create()
    call = background(box.sh, "n=0; until [ -e /root/gate ]; do echo $((n += 1)); : >/root/begun; done")
    eventually(lambda: box.exists("/root/begun"))
    for _ in range(5):
        box.checkpoint()
    box.write("/root/gate", b"")
    numbers = call.result().split()
    assert numbers == [str(n) for n in range(1, len(numbers) + 1)] != []


def test_transfers_complete_in_the_parent_and_an_upload_never_lands_in_a_fork(api, background):
    box, content = api.create(), os.urandom(32 * MIB)
    route = f"{box.route}/files"
    halfway, go_on = threading.Event(), threading.Event()

    def in_two_halves():
        yield content[: 16 * MIB]
        halfway.set()
        go_on.wait()
        yield content[16 * MIB :]

    upload = background(api.call, "PUT", route, data=in_two_halves(), path="/srv/up/file")
    try:
        eventually(halfway.is_set)
        [child] = box.fork()
    finally:
        go_on.set()
    box.checkpoint()
    upload.result()

    with api.stream("GET", route, path="/srv/up/file") as download:
        received = b""
        for _ in range(3):
            received += download.read(4 * MIB)
            box.checkpoint()
        whole = received + download.read() == content
    assert whole
    eventually(lambda: child.sh("find /srv -type f") == "")


def test_small_calls_racing_with_checkpoints_each_happen_once(api, background):
    box, done = api.create(), threading.Event()

    def make_directories():
        made = 0
        while not done.is_set() and made < 100_000:
            # A second attempt would fail, because the directory exists.
            box.call("mkdir", path=f"/srv/{made}")
            made += 1
        return made

    calls = background(make_directories)
    try:
        for _ in range(10):
            box.checkpoint()
    finally:
        done.set()
    assert calls.result() == len(box.call("list-dir", path="/srv")["entries"]) > 0


@pytest.mark.parametrize("ending", ["snapshot", "destroy", "suspend", "rollback"])
def test_a_call_that_cannot_finish_says_so(api, background, ending):
    box = api.create()
    earlier = box.checkpoint()
    call = background(box.request, "exec", command="sh", args=["-c", GATED])
    eventually(lambda: box.exists("/root/runs"))
    match ending:
        case "snapshot":
            assert api.resume(box.snapshot()).read("/root/runs") == b"ran\n"
        case "destroy":
            box.destroy()
        case "suspend":
            box.call("suspend")
        case "rollback":
            box.call("rollback", snapshot_id=earlier)
            assert not box.exists("/root/runs")
    call.result().refused(409, "interrupted")


@pytest.mark.parametrize(("vcpus", "memory", "disk"), [(1, 256, 64), (4, 4096, 8192)])
def test_a_guest_writing_hard_is_captured_consistently(api, vcpus, memory, disk):
    writers = range(min(vcpus, 2))

    def assert_two_more_laps(box):
        def laps():
            assert box.read("/run/errors") == b""
            return [len(box.read(f"/run/laps-{writer}")) for writer in writers]

        before = laps()
        eventually(lambda: all(now >= then + 2 for now, then in zip(laps(), before, strict=True)), 60)

    box = api.create(vcpu_count=vcpus, mem_size_mib=memory, disk_size_mib=disk)
    assert box.sh("nproc") == str(vcpus)
    box.write("/root/writer.py", WRITER.encode())
    for writer in writers:
        box.sh(f"touch /run/laps-{writer} /run/errors; python3 /root/writer.py {writer} 2>>/run/errors &")
    assert_two_more_laps(box)
    for _ in range(2):
        [child] = box.fork()
        assert_two_more_laps(box)
        box.destroy()
        assert_two_more_laps(child)
        box = child
