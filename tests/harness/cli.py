"""The `sandfork` command."""

import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

from harness.host import BINARY, environment

Word = str | Path


@dataclass
class Cli:
    env: dict[str, str]
    command: list[Word] = field(default_factory=lambda: [BINARY])
    # For `subprocess`, such as the user to run as.
    options: dict[str, Any] = field(default_factory=dict)

    def start(self, *args: Word, **options: Any) -> subprocess.Popen[bytes]:
        defaults = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE, "env": environment(**self.env)}
        return subprocess.Popen([*self.command, *args], **defaults | self.options | options)

    def run(self, *args: Word, stdin: bytes = b"", **options: Any) -> subprocess.CompletedProcess[bytes]:
        with self.start(*args, stdin=PIPE, **options) as process:
            try:
                stdout, stderr = process.communicate(stdin)
            finally:
                process.kill()
        return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)

    def __call__(self, *args: Word, **options: Any) -> str:
        """The output of a command that must succeed."""
        result = self.run(*args, **options)
        assert result.returncode == 0, result.stderr.decode()
        return result.stdout.decode().strip()

    def fails(self, *args: Word, status: int = 1, **options: Any) -> str:
        """The complaint of a command that must fail."""
        result = self.run(*args, **options)
        assert result.returncode == status, result
        return result.stderr.decode()
