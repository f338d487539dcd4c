"""Web servers in sandboxes."""

from typing import Any
from urllib.parse import urlencode

from harness.box import Box
from harness.host import ROOT
from harness.sockets import open_socket, read_until


def serve(box: Box, *addresses: str) -> str:
    """Starts guest/web.py, and returns its process."""
    source = (ROOT / "tests/guest/web.py").read_text()
    process = box.call("exec-stream", command="python3", args=["-c", source, *addresses])["id"]
    with open_socket(box, f"exec-stream/{process}/logs", token=box.api.token) as log:
        read_until(log, "ready")
    return process


def replying(*headers: str, **options: Any) -> str:
    """The query that makes that server add `headers`, or use this `status`, `type` or `body`."""
    return "?" + urlencode([*(("header", header) for header in headers), *options.items()])
