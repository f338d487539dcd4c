"""A data directory of a test's own, and the daemons that run on it."""

import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from harness.api import Api
from harness.cli import Cli
from harness.host import BASE, SLOW, TEST_DIR, eventually, unique, vmm_pids

PREPARED = ("guest", "engines", "templates")


def seed(data_dir: Path, parts: Iterable[str] = PREPARED) -> None:
    """Shares the files that set-up made, which never change."""
    data_dir.mkdir(parents=True, exist_ok=True)
    for part in parts:
        ignore = shutil.ignore_patterns("*.lock", "lock", ".*")
        shutil.copytree(BASE / part, data_dir / part, symlinks=True, ignore=ignore, copy_function=share)


def share(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        subprocess.run(["cp", "--sparse=always", "--preserve=mode,timestamps", source, target], check=True)


class Daemon:
    """Leaving the `with` block deletes everything, and fails if a virtual machine is left over."""

    def __init__(self, parent: Path = TEST_DIR, parts: Iterable[str] = PREPARED) -> None:
        self.data_dir = parent / unique("data")
        self.log_file = TEST_DIR / f"{self.data_dir.name}.log"
        # Commands that work on the data directory itself.
        self.host_cli = Cli({"SANDFORK_DATA_DIR": str(self.data_dir)})
        # One object across restarts, so that a test's sandboxes follow the port.
        self.api = Api(0)
        self.process: subprocess.Popen[bytes] | None = None
        seed(self.data_dir, parts)

    def start(self, *flags: str, warm: int = 0, token: str | None = None, **env: str) -> Api:
        if token:
            env["SANDFORK_TOKEN"] = token
        cli = Cli(self.host_cli.env | env, self.host_cli.command, self.host_cli.options)
        with self.log_file.open("ab") as log:
            self.process = cli.start(
                "serve", "--listen", "127.0.0.1:0", "--warm-count", str(warm), *flags, stderr=log
            )
        with self.process.stdout as stdout:
            announcement = stdout.readline().decode()
        assert announcement.startswith("listening on http://127.0.0.1:"), self.log()
        self.api.port, self.api.token = int(announcement.rsplit(":", 1)[1]), token
        return self.api

    @property
    def cli(self) -> Cli:
        """Commands that talk to the daemon."""
        return Cli(self.host_cli.env | {"SANDFORK_URL": self.api.url})

    def terminate(self, how: signal.Signals = signal.SIGTERM) -> None:
        self.process.send_signal(how)
        assert self.process.wait(60 * SLOW) == 0, self.log()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def log(self) -> str:
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""

    def vmms(self) -> list[int]:
        return vmm_pids(self.data_dir)

    def state_files(self, *folders: str) -> list[Path]:
        folders = folders or ("layers", "views", "vms")
        return sorted(path for folder in folders for path in (self.data_dir / "state" / folder).rglob("*"))

    def assert_nothing_leaks(self) -> None:
        """For a daemon without a pool."""
        self.api.delete_everything()
        with contextlib.suppress(AssertionError):
            eventually(lambda: not self.state_files() and not self.vmms())
        assert self.state_files() == []
        assert self.vmms() == []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self.process:
                if self.process.poll() is not None:
                    self.start()
                self.api.delete_everything()
                self.terminate()
            eventually(lambda: not self.vmms(), 5)
            assert " panicked at " not in self.log()
        finally:
            if self.process:
                self.kill()
            for pid in self.vmms():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            # pytest shows this when the test has failed.
            print(self.log()[-5000:])
            self.log_file.unlink(missing_ok=True)
            shutil.rmtree(self.data_dir, ignore_errors=True)
