"""A sandbox's WebSockets."""

import json
import re
from typing import Any
from urllib.parse import urlencode

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import ClientConnection, connect

from harness.box import Box
from harness.host import SLOW

PATIENCE = 60 * SLOW


def open_socket(box: Box, route: str, *, v1: bool = False, **query: Any) -> ClientConnection:
    return connect(
        f"ws://127.0.0.1:{box.api.port}{box.route}/{route}?{urlencode(query)}",
        subprotocols=["sandfork.v1"] if v1 else None,
        max_size=None,
        open_timeout=PATIENCE,
        close_timeout=1,
        ping_interval=None,
    )


def refusal(box: Box, route: str, **options: Any) -> tuple[int, str]:
    with pytest.raises(InvalidStatus) as caught, open_socket(box, route, **options):
        pass
    return caught.value.response.status_code, json.loads(caught.value.response.body)["code"]


def read_until(socket: ClientConnection, pattern: str) -> re.Match[str]:
    """Reads output of either framing until it matches."""
    output = b""
    while not (found := re.search(pattern, output.decode(errors="replace"))):
        message = socket.recv(PATIENCE)
        assert isinstance(message, bytes), (message, output)
        output += message[1:] if socket.subprotocol else message
    return found


def read_control(socket: ClientConnection) -> Any:
    """The next JSON message, past any output."""
    while isinstance(message := socket.recv(PATIENCE), bytes):
        pass
    return json.loads(message)
