"""Times E2B's and MCP's Python clients beside plain HTTP. Prints a title and both series for each pair."""

import asyncio
import inspect
import json
import sys
import time
from collections.abc import Callable

import httpx
from e2b import Sandbox
from mcp import Client

URL, ROUNDS = sys.argv[1], int(sys.argv[2])
WARM_UP = 5
FILE = "/etc/hostname"


async def milliseconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    if inspect.isawaitable(outcome := work()):
        await outcome
    return (time.perf_counter() - began) * 1000


async def compare(title: str, ours: Callable[[], object], plain: Callable[[], object]) -> list[object]:
    rounds = [(await milliseconds(ours), await milliseconds(plain)) for _ in range(WARM_UP + ROUNDS)]
    return [title, *zip(*rounds[WARM_UP:], strict=True)]


async def main() -> None:
    sandbox = Sandbox.create(api_url=f"{URL}/e2b", sandbox_url=f"{URL}/e2b", api_key="e2b_0", timeout=3600)
    route = f"{URL}/sandboxes/{sandbox.sandbox_id}"
    login_shell = {"command": "/bin/bash", "args": ["-l", "-c", "true"], "user": "user"}
    http = httpx.Client()
    async with Client(f"{URL}/mcp") as mcp, httpx.AsyncClient() as async_http:

        async def tool(name: str, **arguments: str) -> None:
            result = await mcp.call_tool(name, {"sandbox_id": sandbox.sandbox_id} | arguments)
            assert not result.is_error, result

        async def plain_exec() -> None:
            reply = await async_http.post(f"{route}/exec", json={"command": "bash", "args": ["-c", "true"]})
            reply.raise_for_status()

        async def plain_read() -> None:
            (await async_http.get(f"{route}/files", params={"path": FILE})).raise_for_status()

        rows = [
            await compare(
                "E2B command, Python SDK",
                lambda: sandbox.commands.run("true"),
                lambda: http.post(f"{route}/exec", json=login_shell).raise_for_status(),
            ),
            await compare(
                "E2B file read, Python SDK",
                lambda: sandbox.files.read(FILE),
                lambda: http.get(f"{route}/files", params={"path": FILE}).raise_for_status(),
            ),
            await compare("MCP exec, Python SDK", lambda: tool("exec", command="true"), plain_exec),
            await compare("MCP file read, Python SDK", lambda: tool("read_file", path=FILE), plain_read),
        ]
    print(json.dumps(rows))


asyncio.run(main())
