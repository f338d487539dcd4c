"""File calls, and the streamed `files` and `archive` routes."""

import hashlib
import io
import os
import socket
import tarfile
import time

import pytest

from harness.api import BROKEN
from harness.host import MIB, SLOW, eventually, peak_memory


def get(box, path, **headers):
    return box.api.request("GET", f"{box.route}/files", path=path, headers=headers)


def put(box, path, content):
    box.api.call("PUT", f"{box.route}/files", data=content, path=path)


@pytest.mark.parametrize("size", [0, 20_000, 130_000, 3_000_000, 90_000_000])
def test_writes_of_every_size_arrive_whole(box, folder, size):
    content, path = os.urandom(size), f"{folder}/file"
    digest = hashlib.md5(content).hexdigest()
    box.write(path, content)
    assert box.sh(f"md5sum <{path}").split()[0] == digest
    assert hashlib.md5(box.read(path)).hexdigest() == digest
    box.call("remove", path=path)


def test_stat_and_remove(box, folder):
    box.sh(
        "mkdir -p d/e; printf abc >d/f; chown 1:2 d/f; chmod 4640 d/f; touch -d @99 d/f; ln -s d l",
        cwd=folder,
    )
    file = {"name": "f", "is_dir": False, "is_symlink": False, "size": 3, "mode": 0o4640, "mtime_unix": 99}
    assert box.call("stat", path=f"{folder}/d/f") == file | {"uid": 1, "gid": 2}
    assert box.call("stat", path=f"{folder}/l").items() >= {"is_symlink": True, "is_dir": False}.items()

    box.call("remove", path=f"{folder}/l", recursive=True)
    box.request("remove", path=f"{folder}/d").refused(400, "guest_error", "not empty")
    box.call("remove", path=f"{folder}/d/e")
    assert box.exists(f"{folder}/d/f")
    box.call("remove", path=f"{folder}/d", recursive=True)
    assert box.call("list-dir", path=folder) == {"entries": []}


def test_odd_names_and_large_directories(box, folder):
    name = "a b&c=%41#é\n\x1b"
    put(box, f"{folder}/{name}", b"odd")
    assert box.read(f"{folder}/{name}") == b"odd"
    box.sh("seq 3000 | xargs touch", cwd=folder)
    names = [entry["name"] for entry in box.call("list-dir", path=folder)["entries"]]
    assert sorted(names) == sorted([name, *map(str, range(1, 3001))])


def test_a_missing_file_is_named(box):
    missing = "/no/such"
    for op, body in {
        **{op: {"path": missing} for op in ("read-file", "readlink", "list-dir", "stat", "remove", "mkdir")},
        **{op: {"from": missing, "to": "/tmp/x"} for op in ("rename", "copy")},
        "write-file": {"path": missing, "content_base64": ""},
        "chmod": {"path": missing, "mode": 0o644},
        "chown": {"path": missing, "uid": 0, "gid": 0},
        "truncate": {"path": missing, "size": 0},
        "symlink": {"target": "x", "link_path": missing},
    }.items():
        box.request(op, **body).refused(400, "file_not_found", missing)
    for route in ("files", "archive"):
        box.api.request("GET", f"{box.route}/{route}", path=missing).refused(400, "file_not_found", missing)


def test_what_is_not_a_file_is_refused_rather_than_waited_for(box, folder):
    fifo = f"{folder}/fifo"
    box.sh(f"mkfifo {fifo}")
    for path in (folder, fifo, "/dev/zero"):
        box.request("read-file", path=path).refused(400, "guest_error", path)
        get(box, path).refused(400, "guest_error", path)
        box.request("copy", **{"from": path, "to": f"{folder}/copy"}).refused(400, "guest_error", path)
    for path in (folder, fifo):
        box.request("write-file", path=path, content_base64="eA==").refused(400, "guest_error", path)
    box.request("truncate", path=fifo, size=0).refused(400, "guest_error", fifo)
    box.request("list-dir", path=fifo).refused(400, "guest_error", fifo)
    assert box.sh("echo alive") == "alive"


def test_other_bad_file_calls(box, folder):
    box.request("mkdir", path=folder).refused(400, "guest_error", "exists")
    box.request("write-file", path=f"{folder}/f", content_base64="!").refused(
        400, "invalid_request", "base64"
    )
    assert box.request("read-file", path="a\0b").status == 400
    assert box.request("read-file", path="x" * MIB).status == 400
    box.sh("truncate -s 2G huge; echo kept >same", cwd=folder)
    box.request("read-file", path=f"{folder}/huge").refused(413, "too_large", "/files")
    box.request("copy", **{"from": f"{folder}/same", "to": f"{folder}/./same"})
    assert box.read(f"{folder}/same") == b"kept\n"


def test_a_download_is_inert_and_takes_ranges(box, folder):
    path = f"{folder}/new/parents/page.html"
    put(box, path, b"0123456789")
    whole = get(box, path)
    assert (whole.status, whole.body, whole.headers["content-length"]) == (200, b"0123456789", "10")
    assert whole.headers["content-type"] == "application/octet-stream"
    assert whole.headers["x-content-type-options"] == "nosniff"

    for asked, given, body in [
        ("2-4", "2-4", b"234"),
        ("8-", "8-9", b"89"),
        ("-3", "7-9", b"789"),
        ("9-99", "9-9", b"9"),
    ]:
        part = get(box, path, Range=f"bytes={asked}")
        assert (part.status, part.headers["content-range"], part.body) == (206, f"bytes {given}/10", body)
    get(box, path, Range="bytes=10-").refused(416, "range_not_satisfiable")
    get(box, path, Range="bytes=4-2").refused(400, "invalid_request", "Range")


def test_empty_and_generated_files_download(box, folder):
    put(box, f"{folder}/empty", b"")
    assert get(box, f"{folder}/empty").body == b""
    assert get(box, "/proc/version").body.startswith(b"Linux version")
    assert get(box, "/sys/class/net/lo/mtu").body == b"65536\n"


def test_a_large_transfer_takes_little_of_the_daemons_memory(daemon):
    box = daemon.start().create()
    before, chunk = peak_memory(daemon.process.pid), os.urandom(MIB)
    put(box, "/root/large", (chunk for _ in range(100)))
    with box.api.stream("GET", f"{box.route}/files", path="/root/large") as download:
        time.sleep(1)
        assert all(download.read(MIB) == chunk for _ in range(100))
        assert download.read() == b""
    assert peak_memory(daemon.process.pid) - before < 40 * MIB


def test_a_broken_upload_leaves_the_old_file(box, folder):
    put(box, f"{folder}/file", b"old")
    head = (
        f"PUT {box.route}/files?path={folder}/file HTTP/1.1\r\nHost: localhost\r\nContent-Length: {99 * MIB}"
    )
    with socket.create_connection(("127.0.0.1", box.api.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n".encode() + bytes(20 * MIB))
        assert box.read(f"{folder}/file") == b"old"
    time.sleep(0.5 * SLOW)
    eventually(lambda: box.sh(f"ls -A {folder}") == "file")
    assert box.read(f"{folder}/file") == b"old"


@pytest.mark.parametrize("route", ["files", "archive"])
def test_a_download_that_fails_midway_never_looks_complete(api, route):
    box = api.create()
    box.sh("dd if=/dev/zero of=/root/large bs=1M count=50")
    with api.stream("GET", f"{box.route}/{route}", path="/root/large") as download:
        assert len(download.read(1000)) == 1000
        box.destroy()
        with pytest.raises(BROKEN):
            download.read()


def test_a_directory_travels_as_a_tar(box, folder):
    sent = io.BytesIO()
    with tarfile.open(fileobj=sent, mode="w") as tar:
        script, link = tarfile.TarInfo(f"sub/{'long' * 50}"), tarfile.TarInfo("link")
        script.size, script.mode, script.mtime = 4, 0o751, 1_000_000
        link.type, link.linkname = tarfile.SYMTYPE, "/etc"
        tar.addfile(script, io.BytesIO(b"true"))
        tar.addfile(link)
    route, target = f"{box.route}/archive", f"{folder}/made/here"
    box.api.call("PUT", route, data=sent.getvalue(), path=target)

    def members(path):
        with tarfile.open(fileobj=io.BytesIO(box.api.request("GET", route, path=path).body)) as tar:
            return {os.path.normpath(member.name): member for member in tar if member.name != "."}

    back = members(target)
    assert back.keys() == {"sub", script.name, "link"}
    file = back[script.name]
    assert (file.size, file.mode & 0o7777, file.mtime) == (4, 0o751, 1_000_000)
    assert back["link"].linkname == "/etc"
    assert members("/etc/passwd").keys() == {"passwd"}
    box.api.request("PUT", route, data=b"not a tar" * 999, path=target).refused(400, "guest_error")
