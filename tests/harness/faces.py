"""What the tests of the E2B SDKs, the interpreter and MCP share."""

import fcntl
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from harness.api import Api
from harness.cli import Cli
from harness.daemon import PREPARED, Daemon, seed, share
from harness.host import IN_LAB, ROOT, TEST_DIR, environment

# Apart from the other tests' files, some of which copy all that they are given.
WITH_INTERPRETER = TEST_DIR / "interpreter"
JAVASCRIPT = ROOT / "tests/e2b-js"
PNG = b"\x89PNG\r\n\x1a\n"

# The first such test waits for the image.
may_build_the_image = pytest.mark.timeout(1200)


def e2b_variables(api: Api) -> dict[str, str]:
    url = f"{api.url}/e2b"
    return {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": api.token or "e2b_0"}


@contextmanager
def e2b_pointed_at(api: Api) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("E2B_DEBUG", raising=False)
        for name, value in e2b_variables(api).items():
            patch.setenv(name, value)
        yield


def interpreter_daemon() -> Daemon:
    """Its data directory has the interpreter's image and template."""
    if IN_LAB:
        pytest.skip("the lab cannot reach Debian's archive to build the interpreter's image")
    with (TEST_DIR / "interpreter.lock").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        if not WITH_INTERPRETER.exists():
            seed(WITH_INTERPRETER)
        Cli({})("setup", "--interpreter", "--data-dir", WITH_INTERPRETER)
        daemon = Daemon(parts=())
        for part in PREPARED:
            shutil.copytree(
                WITH_INTERPRETER / part, daemon.data_dir / part, symlinks=True, copy_function=share
            )
    return daemon


def run_javascript(script: str, api: Api) -> None:
    if not shutil.which("node") or not (JAVASCRIPT / "node_modules").exists():
        pytest.skip("it needs Node.js, and `npm install` in tests/e2b-js")
    env = environment(**e2b_variables(api))
    result = subprocess.run(["node", JAVASCRIPT / script], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "done\n"), result.stderr
