"""Images that umoci makes, skopeo moves and docker-registry serves."""

import base64
import gzip
import hashlib
import json
import os
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.daemon import Daemon
from harness.host import MIB, eventually, needs_root
from harness.images import MUSL, TINY, Layer, needs, tool
from harness.registry import (
    HTPASSWD,
    LOGIN,
    PASSWORD,
    REFRESH_TOKEN,
    USER,
    Meddler,
    certify,
    registry,
    serving,
    token_server,
)
from harness.sample_image import make_layout, skopeo
from harness.sockets import open_socket, read_until

pytestmark = [
    needs_root,
    needs("umoci", "skopeo", "docker-registry", "busybox", "crun", "openssl", str(MUSL)),
]

# Runs in a guest and on the host alike. The agent adds to the directories that it leaves out.
DESCRIBE = """
find bin data home srv etc/passwd ! -type d -exec stat -c '%N %f %u:%g %s %h %t:%T %Y' {} +
find bin data home srv -type d -exec stat -c '%n %f %u:%g' {} +
find data home -type f -exec sha256sum {} +
"""


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    return make_layout(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def hub(home):
    with registry(home) as address:
        skopeo(f"oci:{home}/layout:app", f"docker://{address}/team/app:1")
        yield address


@pytest.fixture(scope="session")
def app(shared_daemon, hub):
    return shared_daemon.api.call("POST", "/images", {"id": "app", "ref": f"{hub}/team/app:1"})


@pytest.fixture
def guest(api, app):
    return api.create(image_id="app", env={"BOTH": "sandbox"}, **TINY)


@pytest.fixture
def importer(daemon, tmp_path):
    """A daemon without images, whose Docker config is the test's to write."""
    daemon.start(DOCKER_CONFIG=str(tmp_path))
    return daemon


@pytest.fixture
def meddler(hub):
    with Meddler(hub).running() as meddler:
        yield meddler


def add(daemon: Daemon, **source):
    return daemon.api.request(
        "POST", "/images", {"id": "new"} | {key: str(text) for key, text in source.items()}
    )


def files(daemon: Daemon, shelf="images"):
    return list((daemon.data_dir / shelf).glob("*"))


def fingerprint(daemon: Daemon, **source):
    """Of the file that the source gives, and of its settings. Then the image is deleted."""
    reply = add(daemon, **source)
    assert reply.status == 200, reply.body
    [root] = files(daemon)
    found = hashlib.sha256(root.read_bytes()).hexdigest(), reply.json["user"], reply.json["workdir"]
    daemon.api.call("DELETE", "/images/new")
    assert files(daemon) == []
    return found


def test_a_guest_sees_the_tree_that_umoci_unpacks(guest, home):
    seen = base64.b64decode(guest.sh(DESCRIBE, user="root", cwd="/", encoding="base64")).splitlines()
    rootfs = home / "unpacked/rootfs"
    expected = tool(
        rootfs / "bin/sh", "-c", DESCRIBE, cwd=rootfs, env={"PATH": str(rootfs / "bin")}
    ).splitlines()
    assert sorted(seen) == sorted(expected)
    merged = guest.sh("find opaque real own ! -type d | sort", user="root", cwd="/data").split()
    assert merged == ["opaque/kept/new", "opaque/new", "own", "real/one", "real/two"]
    assert guest.sh("probe /data/marked user.note") == "an xattr"
    assert guest.sh("stat -c '%u:%g %a' /run/app; cat /run/app/note") == "1234:1235 2775\nfrom the image"


def test_env_workdir_and_user_apply_everywhere_and_after_a_resume(api, guest):
    script = 'echo "<$KIND $BOTH $HOME $(pwd) $(id -u):$(id -g)>"'
    expected = "<image sandbox /home/app /made/for/it 1234:1235>"
    box = api.resume(guest.snapshot())
    assert box.describe()["image_id"] == api.history()[guest.id]["image_id"] == "app"
    assert box.sh(script) == expected
    process = box.call("exec-stream", command="sh", args=["-c", script])["id"]
    with open_socket(box, f"exec-stream/{process}/logs") as log:
        read_until(log, expected)
    with open_socket(box, "pty") as terminal:
        terminal.send(script + "\n")
        read_until(terminal, expected)
    assert box.sh("echo $(pwd) $(id -u) $KIND", user="root", cwd="/", env={"KIND": "call"}) == "/ 0 call"


def test_a_container_runs_inside_a_sandbox(guest):
    guest.sh("mkdir -p /srv/rootfs && cp -a /bin /srv/rootfs && crun spec", user="root", cwd="/srv")
    spec = json.loads(guest.read("/srv/config.json"))
    script = "echo $$ $(hostname) $(cat /sys/fs/cgroup/memory.max); test ! -e /data"
    spec["process"] |= {"terminal": False, "args": ["sh", "-c", script]}
    spec["linux"]["resources"]["memory"] = {"limit": 32 * MIB}
    guest.write("/srv/config.json", json.dumps(spec | {"hostname": "inner"}).encode())
    assert guest.sh("crun run inner", user="root", cwd="/srv") == f"1 inner {32 * MIB}"


def test_an_image_in_use_stays_and_history_outlives_it(api, shared_daemon, hub):
    def holder():
        in_use_by = api.images()["twin"]["in_use_by"]
        api.request("DELETE", "/images/twin").refused(409, "conflict", in_use_by)
        return in_use_by

    api.call("POST", "/images", {"id": "twin", "ref": f"{hub}/team/app:1"})
    add(shared_daemon, id="twin", ref=f"{hub}/team/app:1").refused(409, "name_taken", "twin")
    box = api.create(image_id="twin", **TINY)
    assert holder() == f"sandbox {box.id}"
    snapshot = box.snapshot()
    assert holder() == f"snapshot {snapshot}"
    api.box("shared").request("rollback", snapshot_id=snapshot).refused(409, "conflict", "another image")
    api.resume(snapshot).destroy()
    api.call("POST", "/pools", {"id": "twins", "warm_count": 0, "image_id": "twin"})
    assert holder() == "pool twins"
    api.call("DELETE", "/pools/twins")

    api.call("DELETE", "/images/twin")
    api.request("DELETE", "/images/twin").refused(404, "image_not_found", "image not found: twin")
    api.request("POST", "/sandboxes", {"image_id": "twin"}).refused(404, "image_not_found")
    assert api.restore(snapshot).sh("cat /data/opaque/new") == "2"


def test_a_warm_image_starts_with_its_processes_and_outlives_its_snapshot(daemon):
    api = daemon.start()
    secrets = [{"env": "TOKEN", "value": "not inherited", "domains": ["example.invalid"]}]
    base = api.create(env={"A": "1", "B": "1"}, tags={"a": "b"}, egress={"mode": "deny_all"}, secrets=secrets)
    snapshot = base.start_counter(at=41).snapshot()
    assert daemon.cli("image", "warm", snapshot, "--id", "ready") == "ready"
    api.call("DELETE", f"/snapshots/{snapshot}")
    daemon.terminate()
    daemon.start()

    first, second = (api.create(image_id="ready", env={"B": "2"}) for _ in range(2))
    assert (first.count(1), second.count(2), first.sh("echo $A$B$TOKEN")) == (42, 43, "12")
    assert first.describe()["tags"] == {}
    assert api.call("GET", f"{first.route}/egress")["mode"] == "deny_all"
    assert first.sh("head -c16 /dev/urandom | od") != second.sh("head -c16 /dev/urandom | od")
    reply = api.request("POST", "/sandboxes", {"image_id": "ready", "mem_size_mib": 256})
    reply.refused(400, "invalid_request", "mem_size_mib 512")
    api.delete_everything()
    daemon.cli("image", "rm", "ready")
    daemon.assert_nothing_leaks()


def test_an_ext4_file_with_only_musl_and_no_shell_runs_and_leaves_nothing(importer, tmp_path):
    with tarfile.open(Layer().musl_probe(tmp_path).save(tmp_path / "root.tar")) as archive:
        archive.extractall(tmp_path / "root", filter=lambda entry, _: entry)
    disk, templates = tmp_path / "root.ext4", files(importer, "templates")
    tool("mke2fs", "-q", "-t", "ext4", "-d", tmp_path / "root", disk, "64M")
    box = importer.api.box(importer.cli("create", "--image", disk, "--vcpus", "1", "--memory", "256"))
    disk.unlink()
    box.write("/written", b"above the image")
    assert box.call("exec", command="probe", user="7")["stdout"] == "musl runs as 7\n"
    assert box.call("exec", command="sh")["exit_code"] == 127

    [image] = json.loads(importer.cli("image", "ls", "--json"))
    assert (image["size_mib"], image["path"]) == (64, str(disk))
    assert image["id"] in importer.cli("ls")
    assert files(importer)[0].stat().st_blocks * 512 < 16 * MIB
    box.destroy()
    importer.cli("image", "rm", image["id"])
    assert (files(importer), files(importer, "templates")) == ([], templates)


def test_every_source_gives_the_same_file(importer, home, hub, tmp_path):
    layout, app = home / "layout", f"oci:{home}/layout:app"
    skopeo("--format=v2s2", app, f"docker://{hub}/team/app:docker")
    skopeo("--all", f"oci:{layout}:both", f"docker://{hub}/team/app:both")
    skopeo(app, f"oci-archive:{tmp_path}/oci.tar")
    skopeo(app, f"docker-archive:{tmp_path}/saved.tar:app:1")
    skopeo("--dest-compress-format=zstd", f"docker-archive:{tmp_path}/saved.tar", f"oci:{tmp_path}/zstd:app")
    assert any(blob.read_bytes()[:4] == b"\x28\xb5\x2f\xfd" for blob in tmp_path.glob("zstd/blobs/*/*"))
    (tmp_path / "saved.tar.gz").write_bytes(gzip.compress((tmp_path / "saved.tar").read_bytes(), 1))
    digest = add(importer, ref=f"{hub}/team/app:both").json["digest"]
    importer.api.call("DELETE", "/images/new")

    expected = fingerprint(importer, ref=f"{hub}/team/app:1")
    for source in [
        {"ref": f"{hub}/team/app:docker"},
        {"ref": f"{hub}/team/app:both"},
        {"ref": f"{hub}/team/app:ignored@{digest}"},
        {"path": layout, "ref": "app"},
        {"path": layout, "ref": "both"},
        {"path": tmp_path / "zstd"},
        {"path": tmp_path / "oci.tar"},
        {"path": tmp_path / "saved.tar", "ref": "docker.io/library/app:1"},
        {"path": tmp_path / "saved.tar.gz"},
    ]:
        assert fingerprint(importer, **source) == expected, source


def test_bad_sources_are_refused_with_their_cause(daemon, home, hub, tmp_path):
    daemon.start("--max-image-mib", "16")
    outside, text = tmp_path / "outside", tmp_path / "text"
    text.write_text("not an image\n" * 1000)
    tool("mke2fs", "-q", "-t", "ext4", tmp_path / "cut.ext4", "8M")
    tool("truncate", "--size=4M", tmp_path / "cut.ext4")
    tool("mkfifo", tmp_path / "fifo")
    huge = tarfile.TarInfo("huge")
    huge.size = 1 << 40
    (tmp_path / "huge.tar").write_bytes(huge.tobuf())
    padded = Layer().add("a").save(tmp_path / "a.tar").read_bytes() + bytes(17 * MIB)
    (tmp_path / "padded.tgz").write_bytes(gzip.compress(padded, 1))
    shutil.copytree(
        home / "layout", tmp_path / "linked", copy_function=lambda old, new: Path(new).symlink_to(old)
    )

    for source, cause in [
        ({}, "one of ref, path and snapshot_id"),
        ({"id": "a/b", "path": text}, "id must be"),
        ({"ref": "Upper/Case"}, "lower-case"),
        ({"path": "relative.tar"}, "absolute"),
        ({"path": outside}, "No such file"),
        ({"path": text}, "not an ext4 file system or a tar"),
        ({"path": tmp_path}, "not an OCI layout"),
        ({"path": tmp_path / "fifo"}, "not a file"),
        ({"path": tmp_path / "cut.ext4"}, "truncated"),
        ({"path": tmp_path / "huge.tar"}, "limit of 16 MiB"),
        ({"path": tmp_path / "padded.tgz"}, "limit of 16 MiB"),
        ({"path": Layer().add(f"../../../..{outside}").save(tmp_path / "dots.tar")}, 'contains ".."'),
        ({"path": Layer().hard_link("copy", str(text)).save(tmp_path / "link.tar")}, "not in the image"),
        ({"path": tmp_path / "linked", "ref": "app"}, "not an OCI layout"),
        ({"path": home / "layout"}, "several images"),
        ({"path": home / "layout", "ref": "other"}, "no image named"),
        ({"path": home / "layout", "ref": "arm"}, "another architecture or system (linux/arm64)"),
        ({"path": home / "layout", "ref": "only-arm"}, "another architecture or system (linux/arm64)"),
    ]:
        add(daemon, **source).refused(400, "invalid_request", cause)
    add(daemon, ref=f"{hub}/team/app:2").refused(404, "image_not_found", "manifest unknown")
    add(daemon, snapshot_id="none").refused(404, "snapshot_not_found")
    assert daemon.api.call("GET", "/images") == {"images": []}
    assert files(daemon) == []

    through_link = Layer().symlink("door", str(tmp_path)).add("door/outside", b"stays inside")
    assert add(daemon, path=through_link.save(tmp_path / "door.tar")).status == 200
    assert not outside.exists()


def test_passwords_tokens_and_tls(daemon, home, hub, tmp_path):
    def pulls(reference, **config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        reply = add(daemon, ref=reference)
        if reply.status != 200:
            reply.refused(502, "registry_failed", "lacks credentials")
        return daemon.api.request("DELETE", "/images/new").status == 204

    certificate, key = certify(tmp_path)
    (tmp_path / "users").write_text(HTPASSWD)
    helper = tmp_path / "docker-credential-test"
    helper.write_text(f"#!/bin/sh\necho '{json.dumps({'Username': USER, 'Secret': PASSWORD})}'\n")
    helper.chmod(0o755)
    skopeo(f"oci:{home}/layout:app", f"docker://{hub}/public:1")
    path = f"{tmp_path}:/usr/sbin:/usr/bin:/sbin:/bin"
    daemon.start(DOCKER_CONFIG=str(tmp_path), SSL_CERT_FILE=str(certificate), PATH=path, SANDFORK_LOG="debug")

    tls = {"certificate": str(certificate), "key": str(key)}
    with registry(home, {"htpasswd": {"realm": "tests", "path": str(tmp_path / "users")}}, tls) as host:
        private = f"{host}/team/app:1"
        assert not pulls(private, auths={"elsewhere.example": {"auth": LOGIN}})
        assert not pulls(private, auths={host: {"username": USER, "password": "wrong"}})
        assert pulls(private, auths={f"https://{host}/v1/": {"auth": LOGIN}})
        assert pulls(private, credHelpers={host: "test"})
    with serving(token_server(certificate, key)) as realm:
        auth = {"realm": f"http://{realm}/token", "service": "a service", "issuer": "tests"}
        with registry(home, {"token": auth | {"rootcertbundle": str(certificate)}}) as host:
            private = f"{host}/team/app:1"
            assert pulls(f"{host}/public:1")
            assert not pulls(private)
            assert pulls(private, auths={host: {"auth": LOGIN}})
            assert pulls(private, auths={host: {"identitytoken": REFRESH_TOKEN}})
    add(daemon, ref=private).refused(502, "registry_failed", "cannot reach")
    assert not any(secret in daemon.log() for secret in (PASSWORD, LOGIN, REFRESH_TOKEN))


def test_plain_http_needs_permission_and_a_proxy_is_used(daemon, meddler):
    proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://{meddler.address}")
    proxies |= {name.lower(): value for name, value in proxies.items()} | {"NO_PROXY": "", "no_proxy": ""}
    daemon.start("--insecure-registry", "allowed.invalid", **proxies)
    add(daemon, ref="other.invalid/team/app:1").refused(502, "registry_failed", "cannot reach other.invalid")
    assert meddler.requests == []
    assert add(daemon, ref="allowed.invalid/team/app:1").status == 200


def test_digests_are_verified_and_a_broken_download_goes_on(importer, hub, meddler):
    digest = add(importer, ref=f"{hub}/team/app:1").json["digest"]
    importer.api.call("DELETE", "/images/new")
    for meddler.fault in ("corrupt", "other manifest"):
        add(importer, ref=f"{meddler.address}/team/app@{digest}").refused(
            400, "invalid_request", "digest should be"
        )
    assert files(importer) == []
    meddler.fault = "cut"
    assert fingerprint(importer, ref=f"{meddler.address}/team/app:1") == fingerprint(
        importer, ref=f"{hub}/team/app:1"
    )
    assert any(resumed for _, resumed in meddler.requests)


def test_an_interrupted_pull_leaves_nothing_and_two_callers_share_one(importer, meddler):
    api, reference, meddler.fault = importer.api, f"{meddler.address}/team/app:1", "stall"

    def progress():
        return [each for each in api.call("GET", "/images").get("imports", []) if each["done_bytes"]]

    with importer.cli.start("image", "pull", reference) as pull:
        [halfway] = eventually(progress)
        assert halfway["done_bytes"] < halfway["total_bytes"]
        assert pull.stderr.readline().decode() == f"sandfork: pulling {reference}\n"
        pull.terminate()
    eventually(lambda: api.call("GET", "/images") == {"images": []} and not files(importer))
    with importer.cli.start("image", "pull", reference):
        eventually(progress)
        importer.kill()
    importer.start(SANDFORK_CRASH_AT="image.written")
    assert files(importer) == []
    importer.cli.fails("image", "pull", f"{meddler.upstream}/team/app:1")
    importer.process.wait()
    assert len(files(importer)) == 1
    importer.start()
    assert (api.images(), files(importer)) == ({}, [])

    meddler.requests.clear()
    with ThreadPoolExecutor(3) as callers:
        pools = [
            callers.submit(importer.cli, "pool", "create", name, "--warm=0", "--image", reference)
            for name in "ab"
        ]
        named = callers.submit(add, importer, ref=reference)
        eventually(lambda: len(api.call("GET", "/images").get("imports", [])) == 2 and progress())
        meddler.go_on.set()
        assert ([pool.result() for pool in pools], named.result().status) == (["a", "b"], 200)
    paths = [path for path, _ in meddler.requests if "/blobs/" in path]
    # Each id reads the config, and one of them the three layers.
    assert sorted(map(paths.count, set(paths))) == [1, 1, 1, 2]
    assert (len(api.images()), len(files(importer))) == (2, 1)


def test_run_without_a_daemon_pulls_once(daemon, meddler, tmp_path):
    (tmp_path / "note").write_text("copied")
    run = ["run", "--image", f"{meddler.address}/team/app:1", "--vcpus", "1", "--memory", "256"]
    assert daemon.host_cli(*run, "--", "probe") == "musl runs as 1234"
    meddler.requests.clear()
    again = daemon.host_cli.run(*run, "--copy", tmp_path, "--", "sh", "-c", "echo ' $KIND' >>note; cat note")
    assert (again.stdout, again.stderr, meddler.requests) == (b"copied $KIND\n", b"", [])
    assert daemon.host_cli(*run, "--pull", "--", "pwd") == "/made/for/it"
    assert len(meddler.requests) == 2
    assert "404" in daemon.host_cli.fails(
        "run", "--image", f"{meddler.address}/none", "--", "true", status=125
    )
    # That run also looked for what has gone unused.
    assert len(files(daemon, "cache")) == 2
    for path in files(daemon, "cache"):
        os.utime(path, (0, 0))
    daemon.host_cli.fails("run", "--image", tmp_path / "note", "--", "true", status=125)
    assert (files(daemon, "cache"), list(daemon.data_dir.glob("templates/*@*"))) == ([], [])
