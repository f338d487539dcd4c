"""An image with something of everything that layers can do."""

import hashlib
import json
import tarfile
from pathlib import Path

from harness.host import MIB
from harness.images import Layer, tool


def lower_layer(scratch: Path) -> Layer:
    layer = Layer().busybox().musl_probe(scratch).program("crun")
    layer.add("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1234:1235::/home/app:/bin/sh\n")
    layer.folder("home").folder("home/app", uid=1234, gid=1235, mode=0o750).folder("srv")
    layer.folder("run/app", uid=1234, gid=1235, mode=0o2775).add("run/app/note", b"from the image")
    for name in ["data", "data/opaque", "data/opaque/kept", "data/gone", "data/to-file", "data/real"]:
        layer.folder(name)
    for name in ["opaque/old", "opaque/kept/old", "gone/old", "to-file/old", "to-folder", "hidden", "later"]:
        layer.add(f"data/{name}", name.encode())
    layer.add("data/first", b"linked").hard_link("data/second", "data/first").hard_link(
        "data/third", "data/first"
    )
    layer.add("data/setuid", b"x", mode=0o6755, uid=70000, gid=3).folder("data/sticky", mode=0o1777)
    layer.add("data/marked", b"x", pax_headers={"SCHILY.xattr.user.note": "an xattr"})
    layer.add("data/fifo", type=tarfile.FIFOTYPE).add(
        "data/null", type=tarfile.CHRTYPE, devmajor=1, devminor=3
    )
    layer.add(b"data/not-utf8-\xff\xfe", b"x").add(f"data/{'n' * 255}", b"x").add(
        "data/zeros", bytes(MIB) + b"x"
    )
    return layer.symlink("data/by-root", "/data/real").symlink("data/by-dots", "../../../data/real")


def upper_layer() -> Layer:
    layer = (
        Layer().folder("data/opaque", mode=0o711).folder("data/opaque/kept").add("data/opaque/kept/new", b"1")
    )
    layer.add("data/opaque/.wh..wh..opq").add("data/opaque/new", b"2")
    layer.add("data/.wh.hidden").add("data/.wh.gone").add("data/.wh.never-there")
    layer.add("data/own", b"a whiteout spares its own layer").add("data/.wh.own")
    layer.add("data/to-file", b"3").folder("data/to-folder").add("data/to-folder/new", b"4")
    layer.add("data/third", b"no longer linked").hard_link("data/fourth", "data/first")
    return layer.add("data/by-root/one", b"5").add("data/by-dots/two", b"6")


def skopeo(*arguments: str) -> None:
    tool("skopeo", "--insecure-policy", "copy", "--quiet", "--dest-tls-verify=false", *arguments)


def make_layout(home: Path) -> Path:
    """Makes `layout`, tagged `app`, `arm`, `both` and `only-arm`, and `unpacked`, umoci's view of `app`."""
    app = ["--image", f"{home}/layout:app"]
    tool("umoci", "init", "--layout", home / "layout")
    tool("umoci", "new", *app)
    for layer in (lower_layer(home), upper_layer()):
        tool("umoci", "raw", "add-layer", *app, layer.save(home / "layer.tar"))
    tool("umoci", "unpack", *app, home / "work")
    (home / "work/rootfs/data/later").unlink()
    (home / "work/rootfs/data/first").chmod(0o600)
    tool("umoci", "repack", *app, home / "work")
    settings = ["--config.env=KIND=image", "--config.env=BOTH=image", "--config.env=PATH=/bin"]
    tool("umoci", "config", *app, *settings, "--config.user=app", "--config.workingdir=/made/for/it")
    tool("umoci", "unpack", *app, home / "unpacked")
    tool("umoci", "config", *app, "--tag=arm", "--architecture=arm64")

    index = json.loads((home / "layout/index.json").read_text())
    named = {entry["annotations"]["org.opencontainers.image.ref.name"]: entry for entry in index["manifests"]}
    kind = "application/vnd.oci.image.index.v1+json"
    for tag, members in {"both": {"arm": "arm64", "app": "amd64"}, "only-arm": {"arm": "arm64"}}.items():
        entries = [
            named[name] | {"platform": {"os": "linux", "architecture": cpu}} for name, cpu in members.items()
        ]
        content = json.dumps({"schemaVersion": 2, "mediaType": kind, "manifests": entries}).encode()
        digest = hashlib.sha256(content).hexdigest()
        (home / "layout/blobs/sha256" / digest).write_bytes(content)
        entry = {"mediaType": kind, "digest": f"sha256:{digest}", "size": len(content)}
        index["manifests"].append(entry | {"annotations": {"org.opencontainers.image.ref.name": tag}})
    (home / "layout/index.json").write_text(json.dumps(index))
    return home
