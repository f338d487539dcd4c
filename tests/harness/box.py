"""One sandbox."""

from __future__ import annotations

import base64
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.host import SLOW

if TYPE_CHECKING:
    from harness.api import Api, Reply

# Each shape costs a cold boot, so tests that need another one share this.
SMALL = {"vcpu_count": 1, "mem_size_mib": 256, "disk_size_mib": 64}
# A process whose count exists nowhere but in its memory.
COUNTER = """
mkfifo /run/ask /run/answer
(exec 3<>/run/ask 4<>/run/answer; n=0; while read step <&3; do n=$((n + step)); echo $n >&4; done) \
    >/dev/null 2>&1 &
"""


@dataclass
class Box:
    api: Api
    id: str

    @property
    def route(self) -> str:
        return f"/sandboxes/{self.id}"

    def request(self, op: str, /, **body: Any) -> Reply:
        return self.api.request("POST", f"{self.route}/{op}", body)

    def call(self, op: str, /, **body: Any) -> Any:
        return self.api.call("POST", f"{self.route}/{op}", body)

    def describe(self) -> Any:
        return self.api.call("GET", self.route)

    def run(self, script: str, **fields: Any) -> Any:
        return self.call("exec", command="sh", args=["-c", script], **{"timeout_secs": 90 * SLOW} | fields)

    def sh(self, script: str, **fields: Any) -> str:
        """The output of a script that must succeed."""
        result = self.run(script, **fields)
        assert result["exit_code"] == 0, result
        return result["stdout"].strip()

    def read(self, path: str) -> bytes:
        return base64.b64decode(self.call("read-file", path=path)["content_base64"])

    def write(self, path: str, content: bytes) -> None:
        self.call("write-file", path=path, content_base64=base64.b64encode(content).decode())

    def exists(self, path: str) -> bool:
        reply = self.request("stat", path=path)
        if reply.status != 200:
            reply.refused(400, "file_not_found")
        return reply.status == 200

    def is_running(self, pattern: str) -> bool:
        return self.call("exec", command="pgrep", args=["-f", pattern])["exit_code"] == 0

    def install_node(self) -> None:
        """Copies the host's."""
        node = Path(shutil.which("node")).resolve()
        self.api.call("PUT", f"{self.route}/files", data=node.read_bytes(), path="/usr/local/bin/node")
        for line in subprocess.check_output(["ldd", node], text=True).splitlines():
            if "libatomic" in line:
                self.write("/usr/lib/x86_64-linux-gnu/libatomic.so.1", Path(line.split()[2]).read_bytes())
        version = self.sh("chmod +x /usr/local/bin/node; node --version")
        assert int(version.removeprefix("v").split(".")[0]) >= 26

    def start_counter(self, at: int = 0) -> Box:
        self.sh(COUNTER)
        assert self.count(at) == at
        return self

    def count(self, add: int = 0) -> int:
        return int(self.sh(f"echo {add} >/run/ask; read n </run/answer; echo $n"))

    def checkpoint(self) -> str:
        return self.api.call("POST", f"{self.route}/snapshot", stop=False)["snapshot_id"]

    def snapshot(self) -> str:
        """Ends the sandbox."""
        return self.api.call("POST", f"{self.route}/snapshot")["snapshot_id"]

    def fork(self, count: int = 1) -> list[Box]:
        return [self.api.box(child) for child in self.call("fork", count=count)["ids"]]

    def destroy(self) -> None:
        self.api.call("DELETE", self.route, keep=False)
