"""Drives, and that no way back in time can corrupt one."""

import json
import subprocess

import pytest
from sandkiln import Drive, DriveAttachment, Sandbox

from harness.box import SMALL


@pytest.fixture
def drive(api):
    made = api.call("POST", "/drives", {"size_mib": 48})["id"]
    yield made
    for box in api.sandboxes().values():
        if box["drives"]:
            api.box(box["id"]).destroy()
    for snapshot in api.snapshots():
        api.call("DELETE", f"/snapshots/{snapshot}")
    api.request("DELETE", f"/drives/{made}")


def attach(api, drive, **options):
    return api.create(drives=[{"id": drive, "mount_path": "/data"} | options], **SMALL)


def holders(api, drive):
    [found] = [entry for entry in api.call("GET", "/drives")["drives"] if entry["id"] == drive]
    return {(held["holder"], held["read_only"]) for held in found["attached_to"]}


def assert_sound(daemon, drive):
    checked = subprocess.run(["/sbin/e2fsck", "-fn", daemon.data_dir / "state/drives" / drive], check=False)
    assert checked.returncode == 0


def test_one_writer_or_many_readers(api, drive, shared_daemon):
    writer = attach(api, drive)
    assert writer.sh("echo unsynced >/data/file; blockdev --getsize64 /dev/vdb") == str(48 << 20)
    assert holders(api, drive) == {(f"sandbox {writer.id}", False)}
    for read_only in (False, True):
        wanted = {"drives": [{"id": drive, "read_only": read_only}]}
        api.request("POST", "/sandboxes", wanted | SMALL).refused(409, "conflict", writer.id)
    api.request("DELETE", f"/drives/{drive}").refused(409, "conflict", writer.id)
    writer.request("fork").refused(409, "conflict", "writable drive")
    writer.destroy()
    sleeper = attach(api, drive)
    sleeper.sh("echo asleep >/data/other")
    sleeper.call("suspend")
    sleeper.destroy()
    assert_sound(shared_daemon, drive)

    readers = [attach(api, drive, read_only=True) for _ in range(2)]
    assert holders(api, drive) == {(f"sandbox {reader.id}", True) for reader in readers}
    readers += readers[0].fork()
    for reader in readers:
        assert reader.sh("cat /data/file /data/other") == "unsynced\nasleep"
    write = "umount /data; blockdev --setrw /dev/vdb; dd if=/dev/zero of=/dev/vdb bs=4k count=9 oflag=direct"
    assert readers[0].run(write)["exit_code"] != 0
    api.request("POST", "/sandboxes", {"drives": [{"id": drive}]} | SMALL).refused(409, "conflict")
    for reader in readers:
        reader.destroy()
    assert_sound(shared_daemon, drive)
    api.call("DELETE", f"/drives/{drive}")
    assert not (shared_daemon.data_dir / "state/drives" / drive).exists()


def test_a_snapshot_holds_its_drive_and_never_runs_on_a_changed_one(api, drive, shared_daemon):
    box = attach(api, drive).start_counter(3)
    box.sh("echo one >/data/file")
    stopped = box.snapshot()
    assert holders(api, drive) == {(f"snapshot {stopped}", False)}
    api.request("POST", "/sandboxes", {"drives": [{"id": drive}]}).refused(409, "conflict", stopped)
    api.request("POST", f"/snapshots/{stopped}/fork").refused(409, "conflict", "writable drive")

    box = api.resume(stopped)
    assert (box.count(), box.sh("echo two >>/data/file; cat /data/file")) == (3, "one\ntwo")
    box.call("suspend")
    # With nothing left to write, the drive stays as this checkpoint saw it.
    box.sh("mount -o remount,ro /data")
    checkpoint = box.checkpoint()
    box.count(1)
    box.call("rollback", snapshot_id=checkpoint)
    assert box.count() == 3
    box.sh("mount -o remount,rw /data; echo three >>/data/file; sync")
    box.request("rollback", snapshot_id=checkpoint).refused(409, "conflict", "has changed")
    assert box.count() == 3
    box.destroy()

    api.request("POST", f"/snapshots/{checkpoint}/resume").refused(409, "conflict", "memory=false")
    api.call("DELETE", f"/snapshots/{checkpoint}")
    api.request("POST", f"/snapshots/history/{stopped}/restore").refused(409, "conflict", "has changed")
    afresh = api.restore(stopped, memory=False)
    assert afresh.sh("cat /data/file") == "one\ntwo\nthree"
    afresh.destroy()
    assert_sound(shared_daemon, drive)


def test_synced_data_outlives_a_crash_of_daemon_and_machine(daemon):
    api = daemon.start()
    drive = daemon.cli("drive", "create", "32")
    size = ["--vcpus", "1", "--memory", "256", "--disk", "64"]
    box = api.box(daemon.cli("create", "--drive", f"{drive}:/data", *size))
    box.sh("echo kept >/data/file; sync")
    daemon.kill()
    daemon.start()
    [listed] = json.loads(daemon.cli("drive", "ls", "--json"))
    assert listed["attached_to"] == [{"holder": f"sandbox {box.id}", "read_only": False}]
    box.sh("echo also >>/data/file; sync")
    daemon.kill()
    subprocess.run(["kill", "-9", *map(str, daemon.vmms())], check=True)
    daemon.start()
    assert attach(api, drive).sh("cat /data/file") == "kept\nalso"
    api.delete_everything()
    daemon.cli("drive", "rm", drive)
    assert daemon.state_files("drives") == []


def test_the_sandkiln_client_attaches_without_mounting(api):
    drive = Drive.create(16, base_url=api.url)
    sandbox = Sandbox.create(base_url=api.url, drives=[DriveAttachment(drive.id)])
    assert sandbox.run_command("mount", ["/dev/vdb", "/mnt"]).exit_code == 0
    assert [len(listed.attached_to) for listed in Drive.list(base_url=api.url)] == [1]
    sandbox.stop(keep=False)
    Drive.delete(drive.id, base_url=api.url)


def test_bad_requests_hold_nothing(api, drive):
    api.request("POST", "/drives", {"size_mib": 15}).refused(400, "invalid_request", "size_mib")
    api.request("DELETE", "/drives/absent").refused(404, "drive_not_found", "drive not found: absent")
    for drives, status, code, mention in [
        ([{"id": "../absent"}], 404, "drive_not_found", "absent"),
        ([{"id": drive}] * 2, 400, "invalid_request", "twice"),
        ([{"id": drive, "mount_path": "data"}], 400, "invalid_request", "mount_path"),
        ([{"id": drive, "mount_path": "/etc/passwd/data"}], 400, "guest_error", "/etc/passwd/data"),
    ]:
        api.request("POST", "/sandboxes", {"drives": drives} | SMALL).refused(status, code, mention)
    assert holders(api, drive) == set()
