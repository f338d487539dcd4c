"""SeaweedFS, an S3 server, on loopback."""

import json
import os
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.host import ROOT, eventually
from harness.images import tool

WEED = shutil.which("weed") or str(ROOT / "target/seaweedfs/bin/weed")
ACCESS_KEY, SECRET_KEY = "an-access-key", "a-secret-key"


@dataclass
class S3:
    port: int

    def rclone(self, *arguments: str, **options: bytes) -> bytes:
        """The host's own view. `:s3:BUCKET/KEY` names an object."""
        settings = {
            "ENDPOINT": f"http://127.0.0.1:{self.port}",
            "PROVIDER": "Other",
            "ACCESS_KEY_ID": ACCESS_KEY,
            "SECRET_ACCESS_KEY": SECRET_KEY,
        }
        env = {"PATH": os.environ["PATH"]} | {f"RCLONE_S3_{name}": value for name, value in settings.items()}
        return tool("rclone", "--config=/dev/null", *arguments, env=env, **options)


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [
            held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def s3_server(home: Path) -> Iterator[S3]:
    keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    users = [{"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}]
    (home / "users.json").write_text(json.dumps({"identities": users}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    settings = ports | {
        "ip": "127.0.0.1",
        "dir": home,
        "master.peers": "none",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 16,
        "volume.minFreeSpace": 0,
        "filer.localSocket": "filer.sock",
        "s3.localSocket": "s3.sock",
        "s3.config": "users.json",
        "s3.port.iceberg": 0,
    }
    command = [WEED, "server", "-s3", *(f"-{name}={value}" for name, value in settings.items())]
    with (
        (home / "log").open("wb") as log,
        subprocess.Popen(command, cwd=home, stdout=log, stderr=log) as server,
    ):
        try:
            eventually(lambda: server.poll() is not None or is_listening(ports["s3.port"]), 60)
            assert server.poll() is None, (home / "log").read_text()[-2000:]
            yield S3(ports["s3.port"])
        finally:
            server.kill()
