"""Buckets of a real S3 server, mounted by Debian's rclone."""

import json

import pytest
import sandkiln

from harness.host import eventually
from harness.images import TINY, Layer, needs
from harness.s3 import ACCESS_KEY, SECRET_KEY, WEED, s3_server

BUCKET = {
    "bucket": "shared",
    "endpoint": "http://127.0.0.1:9000",
    "access_key": ACCESS_KEY,
    "secret_key": SECRET_KEY,
    "mount_path": "/mnt/a bucket",
}


@pytest.fixture
def s3(tmp_path):
    with s3_server(tmp_path) as s3:
        s3.rclone("mkdir", ":s3:shared")
        s3.rclone("rcat", ":s3:shared/folder/given", input=b"from the bucket")
        yield s3


@needs("busybox", "rclone", "fusermount3", WEED)
def test_a_bucket_is_read_written_forked_and_unmounted(daemon, s3, tmp_path):
    api = daemon.start(SANDFORK_LOG="debug")
    layer = (
        Layer().busybox().program("rclone").program("fusermount3").symlink("bin/fusermount", "fusermount3")
    )
    api.call("POST", "/images", {"id": "rclone", "path": str(layer.save(tmp_path / "root.tar"))})
    box = api.create(image_id="rclone", egress={"mode": "deny_all", "allow_cidrs": ["127.0.0.1/32"]}, **TINY)
    bucket = BUCKET | {"endpoint": f"http://host.sandfork.internal:{s3.port}"}
    client = sandkiln.Sandbox.attach(box.id, base_url=api.url)
    wrong = box.request("mounts", **bucket | {"secret_key": "a-wrong-key"})
    wrong.refused(400, "guest_error", "SignatureDoesNotMatch")
    box.request("mounts", **bucket | {"bucket": "missing"}).refused(400, "guest_error", "not found")
    mount = client.mount(**bucket)
    box.request("mounts", **bucket | {"mount_path": "/mnt//a bucket/"}).refused(409, "conflict")
    assert box.read("/mnt/a bucket/folder/given") == b"from the bucket"
    box.write("/mnt/a bucket/folder/given", b"replaced")
    eventually(lambda: s3.rclone("cat", ":s3:shared/folder/given") == b"replaced")

    view = client.mount(**bucket | {"bucket": "shared/folder", "mount_path": "/view", "read_only": True})
    assert box.sh("cat /view/given", user="1000") == "replaced"
    assert "Read-only" in box.run("echo no >/view/new")["stderr"]
    assert client.list_mounts() == [mount, view]
    assert (view.bucket, view.endpoint, view.read_only) == ("shared/folder", bucket["endpoint"], True)
    shown = [
        wrong.json,
        api.call("GET", f"{box.route}/exec-stream"),
        box.sh("cat /proc/*/cmdline; mount"),
    ]
    assert not any(key in json.dumps(shown) + daemon.log() for key in (ACCESS_KEY, SECRET_KEY, "a-wrong-key"))

    [child] = box.fork()
    box.sh("head -c 1000000 /dev/urandom >/last; cp /last '/mnt/a bucket'")
    client.unmount(mount.id)
    assert s3.rclone("cat", ":s3:shared/last") == box.read("/last")
    box.call("exec-stream", command="sleep", args=["600"], cwd="/view")
    client.unmount(view.id)
    assert (client.list_mounts(), box.sh("find /mnt /view -type f")) == ([], "")
    api.request("DELETE", f"{box.route}/mounts/{view.id}").refused(404, "mount_not_found")

    forked = sandkiln.Sandbox.attach(child.id, base_url=api.url)
    assert forked.list_mounts() == [mount, view]
    child.sh("echo forked >'/mnt/a bucket/child'; rm /bin/fusermount*")
    eventually(lambda: b"child" in s3.rclone("lsf", ":s3:shared"))
    child.request("mounts", **bucket | {"mount_path": "/other"}).refused(400, "guest_error", "fusermount")


def test_a_mount_that_cannot_work_names_what_is_missing(api, box):
    box.request("mounts", **BUCKET).refused(400, "guest_error", "has no rclone")
    for field, value in [
        *((field, "") for field in BUCKET),
        ("mount_path", "relative"),
        ("endpoint", "127.0.0.1:9000"),
        ("endpoint", "http://user:password@127.0.0.1:9000"),
    ]:
        box.request("mounts", **BUCKET | {field: value}).refused(400, "invalid_request", field)
    assert api.call("GET", f"{box.route}/mounts") == {"mounts": []}
    api.box("nobody").request("mounts", **BUCKET).refused(404, "sandbox_not_found")
