"""The machine that the suite runs on, and the settings it reads."""

import contextlib
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import pytest

T = TypeVar("T")

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("SANDFORK_BIN", ROOT / "target/release/sandfork")).resolve()
TEST_DIR = Path(os.environ.get("SANDFORK_TEST_DIR", ROOT / "target/test-data")).resolve()
BASE = TEST_DIR / "base"
ENGINE = os.environ.get("SANDFORK_ENGINE", "auto")
IN_LAB = os.environ.get("SANDFORK_LAB") == "1"
# Stretches every deadline, because the lab emulates the host too.
SLOW = 10 if IN_LAB else 1
NOBODY = 65534
MIB = 1 << 20

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can switch users and mount")


def unique(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex[:12]}"


def environment(**extra: str) -> dict[str, str]:
    """Without the caller's own settings, so that no test can reach their daemon or data."""
    kept = {
        key: value
        for key, value in os.environ.items()
        if key == "SANDFORK_FIRECRACKER" or not key.startswith(("SANDFORK_", "SANDKILN_", "SUDO_"))
    }
    return kept | {"SANDFORK_ENGINE": ENGINE} | extra


def eventually(condition: Callable[[], T], seconds: float = 20) -> T:
    deadline = time.monotonic() + seconds * SLOW
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still {result!r} after {seconds * SLOW} s"
        time.sleep(0.05 * SLOW)
    return result


def vmm_pids(data_dir: Path) -> list[int]:
    """Every virtual machine maps files from its data directory, whose name is unique."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "comm").read_text() == f"{BINARY.name}\n":
                continue
            if any(data_dir.name in (process / view).read_text() for view in ("mountinfo", "maps")):
                found.append(int(process.name))
    return found


def peak_memory(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024
