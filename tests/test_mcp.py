"""The official MCP client, over HTTP and over standard input and output."""

import asyncio
import base64
from urllib.parse import urlsplit

import pytest
from mcp import Client, MCPError, StdioServerParameters

from harness.api import Api
from harness.faces import PNG, interpreter_daemon, may_build_the_image
from harness.host import BINARY, environment, eventually


def converse(server, conversation, **options):
    async def connected():
        async with Client(server, **options) as client:
            await conversation(client)

    asyncio.run(connected())


def tools_of(client, **fixed):
    async def call(name, /, fails=False, **arguments):
        result = await client.call_tool(name, fixed | arguments)
        assert result.is_error == fails, result
        return result.content[0].text

    return call


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_the_tools_are_described(api, mode):
    async def conversation(client):
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert len(tools) == 11 and all(tool.description for tool in tools.values())
        assert tools["exec"].input_schema["required"] == ["sandbox_id", "command"]
        assert tools["read_file"].annotations.read_only_hint
        with pytest.raises(MCPError, match="no such tool"):
            await client.call_tool("nonsense", {})

    converse(f"{api.url}/mcp", conversation, mode=mode)


def test_commands_and_files(api, box, folder):
    async def conversation(client):
        call = tools_of(client, sandbox_id=box.id)
        await call("write_file", path=f"{folder}/new/é.txt", content="€" * 10_000)
        assert await call("list_files", path=folder) == "new/\n"
        first = await call("read_file", path=f"{folder}/new/é.txt")
        offset = int(first.split("offset ")[1].split()[0])
        rest = await call("read_file", path=f"{folder}/new/é.txt", offset=offset)
        assert first.split("\n")[0] + rest == "€" * 10_000

        said = await call(
            "exec", command="echo ${BASH:+bash} $PWD; echo no >&2; exit 3", cwd=folder, fails=True
        )
        assert said == f"bash {folder}\n[stderr]\nno\n[exit code 3]"
        long = await call("exec", command="seq 50000")
        assert long.startswith("1\n2\n") and long.endswith("50000\n[exit code 0]")
        assert "bytes are left out" in long and len(long) < 20_000

        box.write(f"{folder}/chart.png", PNG)
        (image,) = (
            await client.call_tool("read_file", {"sandbox_id": box.id, "path": f"{folder}/chart.png"})
        ).content
        assert (image.mime_type, base64.b64decode(image.data)) == ("image/png", PNG)
        assert "no text file" in await call("read_file", path="/bin/true", fails=True)
        assert "/missing" in await call("read_file", path="/missing", fails=True)
        assert "command" in await call("exec", fails=True)

    converse(f"{api.url}/mcp", conversation)


def test_a_long_call_reports_progress_and_times_out(api, box):
    async def conversation(client):
        reports = []

        async def note(progress, _total, _message):
            reports.append(progress)

        arguments = {"sandbox_id": box.id, "command": "sleep 100", "timeout_secs": 3}
        result = await client.call_tool("exec", arguments, progress_callback=note)
        assert result.is_error and "timed out" in result.content[0].text and reports

    converse(f"{api.url}/mcp", conversation)


def test_checkpoint_roll_back_fork_and_destroy(api, box):
    async def conversation(client):
        call = tools_of(client, sandbox_id=(parent := await tools_of(client)("create_sandbox")))
        await call("write_file", path="/state", content="saved")
        checkpoint = await call("checkpoint")
        await call("write_file", path="/state", content="spoilt")
        await call("rollback", checkpoint_id=checkpoint)
        forks = (await call("fork", count=2)).split()
        await call("destroy_sandbox")
        assert [await call("read_file", sandbox_id=fork, path="/state") for fork in forks] == ["saved"] * 2
        assert parent in await call("exec", command="true", fails=True)
        assert (api.sandboxes().keys(), api.snapshots()) == ({box.id, *forks}, {})

    converse(f"{api.url}/mcp", conversation)


def test_the_route_follows_the_access_rules(api, daemon):
    listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    accept = {"Accept": "application/json, text/event-stream"}
    api.request("POST", "/mcp", listing, headers=accept | {"Origin": "http://page.localhost"}).refused(
        403, "forbidden"
    )
    guarded = daemon.start(token="secret")
    Api(guarded.port).request("POST", "/mcp", listing, headers=accept).refused(401, "unauthorized")
    assert guarded.call("POST", "/mcp", listing, headers=accept | {"Host": "box.test"})["result"]["tools"]


@may_build_the_image
def test_stdio_needs_no_daemon_and_leaves_nothing():
    async def conversation(client):
        sandbox = await tools_of(client)("create_sandbox", image="code-interpreter")
        call = tools_of(client, sandbox_id=sandbox)
        await call("run_code", code="import matplotlib.pyplot as plt; x = 21")
        code = "plt.plot([1, x]); x * 2"
        text, figure = (await client.call_tool("run_code", {"sandbox_id": sandbox, "code": code})).content
        assert text.text == "42\n" and base64.b64decode(figure.data).startswith(PNG)
        assert "ZeroDivisionError" in await call("run_code", code="1 / 0", fails=True)

        url = urlsplit(await call("preview_url", port=8000))
        listener = Api(url.port)
        reply = listener.request("GET", f"/?{url.query}", headers={"Host": url.netloc})
        reply.refused(502, "not_listening", "8000")
        listener.request("GET", "/sandboxes").refused(401, "unauthorized")
        assert unstarted.vmms()

    with interpreter_daemon() as unstarted:
        env = environment(**unstarted.host_cli.env)
        converse(StdioServerParameters(command=str(BINARY), args=["mcp"], env=env), conversation)
        eventually(lambda: not unstarted.vmms())
        assert not list(unstarted.data_dir.glob("runs/*/"))
