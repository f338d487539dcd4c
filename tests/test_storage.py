"""Archives, damaged files, a full disk, and giving space back."""

import os
import random
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from harness.api import BROKEN
from harness.box import SMALL
from harness.daemon import Daemon
from harness.host import MIB, needs_root


def test_an_archive_moves_a_snapshot_to_a_daemon_that_shares_nothing(api, new_daemon):
    box = api.create(tags={"k": "v"}, env={"KEPT": "yes"}, **SMALL)
    box.start_counter(1).sh("echo first >/root/file; sync")
    box.checkpoint()
    box.sh("echo second >>/root/file")
    archive = memoryview(api.export(box.snapshot()))

    other = new_daemon()
    there = other.start()
    flipped = [archive[:MIB], bytes([archive[MIB] ^ 1]), archive[MIB + 1 :]]
    for damaged in (b"", b"not an archive" * 99, archive[:MIB], archive[:-1], flipped):
        there.request("POST", "/snapshots/import", data=damaged).refused(400, "invalid_request", "archive")
    other.assert_nothing_leaks()

    imported = there.resume(there.call("POST", "/snapshots/import", data=archive)["snapshot_id"])
    assert imported.count() == 1
    assert imported.sh("echo 3 >/proc/sys/vm/drop_caches; cat /root/file; echo $KEPT") == "first\nsecond\nyes"
    assert imported.describe()["tags"] == {"k": "v"}
    assert imported.fork()[0].count() == 1
    other.assert_nothing_leaks()


def flip_bits(path):
    """One in every page that holds anything, since a file may have holes that nothing reads."""
    # Seeking for data past the last of it fails.
    with path.open("r+b") as file, suppress(OSError):
        offset = 0
        while True:
            offset = os.lseek(file.fileno(), offset, os.SEEK_DATA)
            page = os.pread(file.fileno(), 4096, offset)
            if page.strip(b"\0"):
                os.pwrite(file.fileno(), bytes([page[-1] ^ 1]), offset + len(page) - 1)
            offset += 4096


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("damage", [flip_bits, truncate, Path.unlink])
def test_a_damaged_layer_is_named_and_never_run(daemon, damage):
    api = daemon.start()
    box = api.create().start_counter(4)
    box.sh("head -c 1M /dev/urandom >/root/file; sync")
    snapshot = box.snapshot()
    layers = [path for path in daemon.state_files("layers") if path.is_file()]
    assert layers

    for layer in layers:
        daemon.terminate()
        intact = daemon.data_dir / "intact"
        subprocess.run(["cp", "--sparse=always", "--preserve", layer, intact], check=True)
        layer.chmod(0o644)
        damage(layer)
        daemon.start()
        api.request("POST", f"/snapshots/{snapshot}/resume").refused(500, "snapshot_damaged", layer.name)
        with pytest.raises((AssertionError, *BROKEN)):
            api.export(snapshot)
        assert (api.sandboxes(), api.snapshots().keys()) == ({}, {snapshot})
        intact.replace(layer)

    daemon.terminate()
    assert daemon.start().resume(snapshot).count() == 4
    daemon.assert_nothing_leaks()


def test_deleting_in_any_order_harms_nothing_and_frees_everything(daemon):
    api = daemon.start()
    box, counts = api.create().start_counter(), {}
    for generation in range(1, 21):
        box.sh(f"echo {generation} >/root/{generation}; sync")
        box.count(1)
        counts[box.checkpoint()] = generation
    box.destroy()

    order = list(counts)
    random.Random(1).shuffle(order)
    while order:
        if len(order) % 4 == 1:
            fork = api.fork(order[0])
            assert fork.count() == counts[order[0]]
            files = fork.sh("echo 3 >/proc/sys/vm/drop_caches; cat /root/[0-9]*").split()
            assert sorted(map(int, files)) == list(range(1, counts[order[0]] + 1))
            fork.destroy()
        api.call("DELETE", f"/snapshots/{order.pop()}")
    daemon.assert_nothing_leaks()


@pytest.fixture
def cramped_daemon(tmp_path):
    """On a small file system that exists only in a mount namespace of its own."""
    mount = 'mount -t tmpfs -o size=2g small "$0" && echo && read _'
    with ExitStack() as stack:
        holder = stack.enter_context(
            subprocess.Popen(
                ["unshare", "--mount", "sh", "-c", mount, tmp_path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        )
        assert holder.stdout.readline() == b"\n"
        daemon = stack.enter_context(Daemon(Path(f"/proc/{holder.pid}/root{tmp_path}")))
        daemon.host_cli.env["SANDFORK_DATA_DIR"] = str(tmp_path / daemon.data_dir.name)
        daemon.host_cli.command = ["nsenter", "--mount", f"--target={holder.pid}", *daemon.host_cli.command]
        yield daemon


@needs_root
def test_a_full_disk_fails_the_snapshot_and_leaves_the_sandbox_running(cramped_daemon):
    daemon = cramped_daemon
    api = daemon.start()
    box = api.create().start_counter(4)
    earlier = box.checkpoint()
    digest = box.sh("head -c 32M /dev/urandom | tee /dev/shm/noise | md5sum; sync")

    ballast, space = daemon.data_dir / "ballast", os.statvfs(daemon.data_dir)
    with ballast.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, space.f_bavail * space.f_frsize - 8 * MIB)
    for op in ("snapshot", "snapshot?stop=false", "fork", "suspend"):
        box.request(op).refused(507, "out_of_disk")
        assert box.count() == 4
    assert (api.sandboxes().keys(), api.snapshots().keys()) == ({box.id}, {earlier})

    ballast.unlink()
    resumed = api.resume(box.snapshot())
    assert (resumed.count(), resumed.sh("md5sum </dev/shm/noise")) == (4, digest)
    daemon.assert_nothing_leaks()
