"""Makes images from what the host has installed."""

import io
import re
import shutil
import subprocess
import tarfile
from pathlib import Path
from typing import Any

import pytest

from harness.host import ROOT

MUSL = Path("/lib/ld-musl-x86_64.so.1")
# Each image and shape costs a cold boot, and this shape boots quickest.
TINY = {"vcpu_count": 1, "mem_size_mib": 256}


def needs(*programs: str) -> pytest.MarkDecorator:
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


def tool(*command: str | Path, **options: Any) -> bytes:
    result = subprocess.run(command, capture_output=True, check=False, **options)
    assert result.returncode == 0, result
    return result.stdout


class Layer:
    """A tar archive, entry by entry. Names are bytes where they are not UTF-8."""

    def __init__(self) -> None:
        self.entries: list[tuple[tarfile.TarInfo, bytes]] = []

    def add(self, name: str | bytes, content: bytes = b"", **fields: Any) -> "Layer":
        entry = tarfile.TarInfo(name if isinstance(name, str) else name.decode(errors="surrogateescape"))
        for field, value in ({"size": len(content), "mtime": 1_700_000_000} | fields).items():
            setattr(entry, field, value)
        self.entries.append((entry, content))
        return self

    def folder(self, name: str, **fields: Any) -> "Layer":
        return self.add(name, type=tarfile.DIRTYPE, **{"mode": 0o755} | fields)

    def symlink(self, name: str, target: str) -> "Layer":
        return self.add(name, type=tarfile.SYMTYPE, linkname=target, mode=0o777)

    def hard_link(self, name: str, target: str) -> "Layer":
        return self.add(name, type=tarfile.LNKTYPE, linkname=target)

    def program(self, name: str) -> "Layer":
        """One of the host's, with its libraries."""
        path = Path(shutil.which(name) or name)
        self.add(f"bin/{path.name}", path.read_bytes(), mode=0o755)
        listing = subprocess.run(["ldd", path], capture_output=True, text=True, check=False).stdout
        for library in re.findall(r"(/\S+) \(0x", listing):
            self.add(library.lstrip("/"), Path(library).read_bytes(), mode=0o755)
        return self

    def busybox(self) -> "Layer":
        self.folder("bin").program("busybox")
        for applet in set(tool("busybox", "--list").decode().split()) - {"busybox"}:
            self.symlink(f"bin/{applet}", "busybox")
        return self

    def musl_probe(self, scratch: Path) -> "Layer":
        """guest/probe.c, as /bin/probe."""
        flags = ["-nostdlib", "-fno-builtin", "-fno-stack-protector", f"-Wl,--dynamic-linker={MUSL}"]
        libc = MUSL.resolve()
        tool(
            "gcc",
            *flags,
            "-o",
            scratch / "probe",
            ROOT / "tests/guest/probe.c",
            f"-L{libc.parent}",
            "-l:libc.so",
        )
        self.add(str(MUSL).lstrip("/"), libc.read_bytes(), mode=0o755)
        return self.add("bin/probe", (scratch / "probe").read_bytes(), mode=0o755)

    def save(self, path: Path, mode: str = "w") -> Path:
        with tarfile.open(path, mode, format=tarfile.PAX_FORMAT) as archive:
            for entry, content in self.entries:
                archive.addfile(entry, io.BytesIO(content))
        return path
