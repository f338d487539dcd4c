"""E2B's own SDKs, unmodified, against a daemon that has a token."""

import asyncio
import base64
import json
import struct
from contextlib import suppress
from urllib.parse import urlsplit

import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    FileNotFoundException,
    FilesystemEventType,
    FileType,
    InvalidArgumentException,
    NotEnoughSpaceException,
    PtySize,
    Sandbox,
    SandboxException,
    SandboxNotRunningException,
    SandboxQuery,
    SandboxState,
    Template,
    TimeoutException,
)

from harness.api import Api
from harness.daemon import Daemon
from harness.faces import e2b_pointed_at, run_javascript
from harness.host import MIB, SLOW, eventually, unique

LONG = 3600


@pytest.fixture(scope="module")
def e2b_daemon():
    with Daemon() as daemon, e2b_pointed_at(daemon.start(token="e2b_c0ffee")):
        yield daemon


@pytest.fixture(scope="module")
def shared_sandbox(e2b_daemon):
    return Sandbox.create(timeout=LONG, envs={"FROM": "sandbox"})


@pytest.fixture
def e2b_api(e2b_daemon, shared_sandbox):
    yield e2b_daemon.api
    e2b_daemon.api.delete_everything(except_for=frozenset([shared_sandbox.sandbox_id]))


@pytest.fixture
def sandbox(e2b_api, shared_sandbox):
    return shared_sandbox


@pytest.fixture
def stranger(e2b_api):
    return Api(e2b_api.port)


def envd_headers(sandbox, token=None):
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": token or sandbox._envd_access_token}


def test_commands_run_as_the_user_at_home(sandbox):
    result = sandbox.commands.run("echo $FROM $OWN $(id -un) $PWD; echo bad >&2", envs={"OWN": "own"})
    assert (result.stdout, result.stderr) == ("sandbox own user /home/user\n", "bad\n")
    assert sandbox.commands.run("id -u; pwd", user="root", cwd="/etc").stdout == "0\n/etc\n"
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run("exit 7")
    assert failure.value.exit_code == 7
    with pytest.raises(InvalidArgumentException, match="/home/user/nowhere"):
        sandbox.commands.run("true", cwd="nowhere")
    with pytest.raises(InvalidArgumentException, match="nobody-here"):
        sandbox.commands.run("true", user="nobody-here")


def test_a_slow_reader_loses_no_output(sandbox):
    flood = sandbox.commands.run(f"head -c {12 * MIB} /dev/zero", background=True, timeout=0)
    sandbox.commands.run("sleep 1")
    assert len(flood.wait().stdout) == 12 * MIB


def test_a_timeout_ends_the_process(sandbox):
    sleeper = sandbox.commands.run("sleep 1000", background=True, timeout=1)
    with pytest.raises(TimeoutException):
        sleeper.wait()
    eventually(lambda: sleeper.pid not in [process.pid for process in sandbox.commands.list()])


def test_a_process_outlives_its_caller_and_is_found_by_pid(sandbox):
    cat = sandbox.commands.run("cat", background=True, stdin=True, envs={"OWN": "1"}, timeout=0)
    cat.disconnect()
    (listed,) = [process for process in sandbox.commands.list() if process.pid == cat.pid]
    assert (listed.args[-1], listed.envs, listed.cwd) == ("cat", {"OWN": "1"}, "/home/user")
    again = sandbox.commands.connect(cat.pid)
    sandbox.commands.send_stdin(cat.pid, "é")
    again.close_stdin()
    assert again.wait().stdout == "é"
    assert not sandbox.commands.kill(cat.pid)


def test_input_streams_to_a_tagged_process(sandbox, stranger):
    def stream(method, *messages):
        frames = b"".join(
            struct.pack(">BI", 0, len(text)) + text.encode() for text in map(json.dumps, messages)
        )
        headers = envd_headers(sandbox) | {"Content-Type": "application/connect+json"}
        return stranger.stream("POST", f"/e2b/process.Process/{method}", data=frames, headers=headers)

    def read(reply):
        return json.loads(reply.read(struct.unpack(">BI", reply.read(5))[1]))

    with stream("Start", {"process": {"cmd": "head", "args": ["-n1"]}, "tag": "mine"}) as output:
        assert read(output)["event"]["start"]["pid"] > 1
        typed = [{"data": {"input": {"stdin": base64.b64encode(part).decode()}}} for part in (b"a", b"b\n")]
        with stream("StreamInput", {"start": {"process": {"tag": "mine"}}}, {"keepalive": {}}, *typed) as fed:
            assert [read(fed), read(fed)] == [{}, {}]
        assert base64.b64decode(read(output)["event"]["data"]["stdout"]) == b"ab\n"
        assert read(output)["event"]["end"]["exitCode"] == 0
    with stream("Connect", {"process": {"tag": "mine"}}) as gone:
        assert read(gone)["error"]["code"] == "not_found"


def test_a_terminal_is_resized_and_reattached(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80))
    terminal.disconnect()
    again, screen = sandbox.pty.connect(terminal.pid), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=33, cols=101))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    again.wait(on_pty=screen.append)
    assert b"33 101" in b"".join(screen)


def test_files_belong_to_the_user_and_keep_their_metadata(sandbox):
    files, top = sandbox.files, unique("files")
    written = files.write(f"{top}/a/one", "1", metadata={"by": "me"})
    assert written.path == f"/home/user/{top}/a/one"
    files.write_files([{"path": f"~/{top}/{name}", "data": name} for name in ("c", "b é")], user="root")
    sandbox.commands.run(f"ln -s a {top}/link")
    moved = files.rename(written.path, f"{top}/a/new/two")
    assert (moved.size, moved.permissions, moved.metadata) == (1, "-rw-r--r--", {"by": "me"})
    assert [(entry.name, entry.owner) for entry in files.list(top, depth=3)] == [
        ("a", "user"),
        ("new", "user"),
        ("two", "user"),
        ("link", "user"),
    ]
    assert files.read(f"/root/{top}/b é") == "b é"
    link = files.get_info(f"{top}/link")
    assert (link.type, link.symlink_target) == (FileType.SYMLINK, f"/home/user/{top}/a")
    assert not files.make_dir(top)
    files.remove(top)
    with pytest.raises(FileNotFoundException):
        files.read(moved.path)


@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=str)
def test_large_files_arrive_whole(sandbox, options):
    content = bytes(range(251)) * (18 * MIB // 251)
    sandbox.files.write("/tmp/large", content, **options)
    assert sandbox.files.read("/tmp/large", format="bytes") == content
    sandbox.files.remove("/tmp/large")


def test_a_full_disk_is_named(sandbox):
    sandbox.commands.run("mkdir -p /mnt/tiny && mount -t tmpfs -o size=4k tiny /mnt/tiny", user="root")
    with pytest.raises(NotEnoughSpaceException):
        sandbox.files.write("/mnt/tiny/file", bytes(MIB))


def test_a_polled_watch_follows_new_and_moved_directories(sandbox):
    top = unique("watched")
    sandbox.files.make_dir(top)
    watch = sandbox.files.watch_dir(top, recursive=True)
    sandbox.commands.run("mkdir -p a/b && : >a/b/early", cwd=top)
    created = {event.name for event in watch.get_new_events() if event.type == FilesystemEventType.CREATE}
    assert created == {"a", "a/b", "a/b/early"}
    sandbox.files.rename(f"{top}/a", f"{top}/z")
    assert [(event.type.value, event.name) for event in watch.get_new_events()] == [
        ("rename", "a"),
        ("create", "z"),
    ]
    sandbox.files.remove(f"{top}/z/b/early")
    assert [(event.type.value, event.name) for event in watch.get_new_events()] == [("remove", "z/b/early")]
    watch.stop()


def test_the_async_client_streams_output_and_events(sandbox):
    async def use():
        same, events, printed = (
            await AsyncSandbox.connect(sandbox.sandbox_id),
            asyncio.Queue(),
            asyncio.Queue(),
        )
        top = unique("async")
        await same.files.make_dir(top)
        watch = await same.files.watch_dir(top, events.put_nowait, include_entry=True)
        command = await same.commands.run(
            f": >{top}/made; echo ready; sleep 1000", background=True, on_stdout=printed.put_nowait
        )
        event = await events.get()
        assert (event.name, event.entry.path) == ("made", f"/home/user/{top}/made")
        assert await printed.get() == "ready\n"
        assert await command.kill()
        with pytest.raises(CommandExitException):
            await command.wait()
        await watch.stop()

    asyncio.run(use())


def test_signed_urls_need_nothing_else_and_allow_one_thing(sandbox, stranger):
    def target(url):
        return "{0.path}?{0.query}".format(urlsplit(url))

    upload, download = target(sandbox.upload_url("signed")), target(sandbox.download_url("signed"))
    assert stranger.request("POST", upload, data=b"content").status == 200
    assert stranger.request("GET", download).body == b"content"
    expired = target(sandbox.download_url("signed", use_signature_expiration=-5))
    for method, refused in [
        ("POST", download),
        ("GET", download.replace("path=signed", "path=.bashrc")),
        ("GET", download + "&username=root"),
        ("GET", expired),
        ("GET", "/files?path=signed"),
    ]:
        assert stranger.request(method, refused).status == 401, refused


def test_each_token_opens_only_what_it_is_for(sandbox, stranger):
    def status(headers):
        return stranger.request("GET", "/e2b/files?path=/etc/hostname", headers=headers).status

    (fork,) = sandbox.fork()
    own = sandbox._envd_access_token
    assert status(envd_headers(sandbox)) == status(envd_headers(fork)) == 200
    assert status(envd_headers(fork, own)) == 401
    assert status(envd_headers(sandbox, sandbox.traffic_access_token)) == 401
    assert status({"E2b-Sandbox-Id": sandbox.sandbox_id}) == 401
    assert stranger.request("GET", "/sandboxes", headers={"Authorization": f"Bearer {own}"}).status == 401
    for key in ("e2b_bad", own):
        with pytest.raises(AuthenticationException, match="E2B_API_KEY"):
            Sandbox.create(api_key=key)


def visit(api, sandbox, **headers):
    """502 means that it was let through to a port on which nothing listens."""
    return api.request("GET", "/", headers={"Host": sandbox.get_host(8000)} | headers)


def test_ports_need_a_token_unless_they_are_made_public(sandbox, e2b_api, stranger):
    server = sandbox.commands.run("python3 -m http.server 8000 -d /etc", background=True, timeout=0)
    token = {"e2b-traffic-access-token": sandbox.traffic_access_token}
    eventually(lambda: visit(stranger, sandbox, **token).status == 200, 60)
    assert b"hostname" in visit(e2b_api, sandbox).body
    assert visit(stranger, sandbox).status == 401
    server.kill()
    public = Sandbox.create(network={"allow_public_traffic": True})
    visit(stranger, public).refused(502, "not_listening")
    private = Sandbox.create(network={"allow_public_traffic": False})
    assert visit(stranger, private, **token).status == visit(e2b_api, private).status == 401


def test_without_a_token_the_local_user_is_let_in_and_web_pages_are_not(api):
    with e2b_pointed_at(api):
        sandbox = Sandbox.create()
    visit(api, sandbox).refused(502, "not_listening")
    page = {"Origin": "http://page.localhost"}
    assert visit(api, sandbox, **page).status == 403
    assert api.request("GET", "/e2b/v2/sandboxes", headers=page).status == 403
    assert (
        api.request("GET", "/e2b/health", headers=page | {"E2b-Sandbox-Id": sandbox.sandbox_id}).status == 403
    )


def test_a_pause_keeps_processes_and_stops_the_clock(e2b_api):
    sandbox = Sandbox.create(timeout=LONG, metadata={"a&b": "c d+%"})
    cat = sandbox.commands.run("cat", background=True, stdin=True, timeout=0)
    assert sandbox.pause()
    assert not sandbox.pause()
    assert e2b_api.box(sandbox.sandbox_id).describe()["expires_at_unix"] is None
    with pytest.raises(SandboxNotRunningException):
        sandbox.files.exists("x")
    (paused,) = Sandbox.list(
        SandboxQuery(metadata={"a&b": "c d+%"}, state=[SandboxState.PAUSED])
    ).next_items()
    assert (paused.sandbox_id, paused.metadata) == (sandbox.sandbox_id, {"a&b": "c d+%"})
    sandbox.connect(timeout=LONG)
    assert cat.pid in [process.pid for process in sandbox.commands.list()]
    assert sandbox.get_metrics()[0].mem_total > 400 * MIB

    sleeper = sandbox.commands.run("sleep 1000", background=True)
    sandbox.set_timeout(1)
    with pytest.raises(SandboxNotRunningException):
        sleeper.wait()
    assert not sandbox.kill()
    assert not e2b_api.snapshots()


def test_a_pause_without_memory_boots_afresh(e2b_api):
    sandbox = Sandbox.create(timeout=LONG)
    sandbox.files.write_files([{"path": path, "data": "x"} for path in ("on-disk", "/run/in-memory")])
    sandbox.pause(keep_memory=False)
    sandbox.connect(request_timeout=60 * SLOW)
    assert (sandbox.files.read("on-disk"), sandbox.files.exists("/run/in-memory")) == ("x", False)
    assert (len(e2b_api.sandboxes()), e2b_api.snapshots()) == (2, {})


def test_a_sandbox_can_pause_and_resume_itself(e2b_api):
    sandbox = Sandbox.create(timeout=1, lifecycle={"on_timeout": "pause", "auto_resume": True})
    sandbox.files.write("kept", "yes")
    eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED)
    assert sandbox.files.read("kept") == "yes"


def test_tokens_and_time_outlive_the_daemon(daemon):
    with e2b_pointed_at(daemon.start(token="e2b_01")):
        sandbox = Sandbox.create(timeout=LONG)
        end = sandbox.get_info().end_at
    daemon.terminate()
    with e2b_pointed_at(daemon.start(token="e2b_01")):
        info = Sandbox.get_info(sandbox.sandbox_id)
    assert (info.state, info.end_at) == (SandboxState.RUNNING, end)
    reply = Api(daemon.api.port).request(
        "GET", "/e2b/files?path=/etc/hostname", headers=envd_headers(sandbox)
    )
    assert reply.body == b"sandbox\n"


def test_snapshots_are_templates_and_lists_come_in_pages(sandbox):
    name = unique("snapshot")
    for content in ("old", "new"):
        sandbox.files.write("saved", content)
        assert sandbox.create_snapshot(name=name).names == [name]
    try:
        assert [found.snapshot_id for found in sandbox.list_snapshots().next_items()] == [name]
        assert Template.exists(name) and not Template.exists("missing")
        children = [Sandbox.create(name, envs={"N": str(number)}) for number in range(2)]
        assert children[1].commands.run("cat saved; echo $FROM $N").stdout == "newsandbox 1\n"
        pages = Sandbox.list(SandboxQuery(template=name), limit=1)
        for child in reversed(children):
            assert [found.sandbox_id for found in pages.next_items()] == [child.sandbox_id]
            child.kill()
        assert not pages.has_next
        assert Sandbox.delete_snapshot(name)
        assert not Sandbox.delete_snapshot(name)
    finally:
        with suppress(SandboxException):
            Sandbox.delete_snapshot(name)


def test_network_rules_become_the_egress_policy(e2b_api):
    def policy():
        egress = e2b_api.call("GET", f"/sandboxes/{sandbox.sandbox_id}/egress")
        return [egress[key] for key in ("mode", "allow_cidrs", "deny_cidrs", "allow_domains")]

    sandbox = Sandbox.create(network={"deny_out": ["0.0.0.0/0"], "allow_out": ["192.0.2.1", "*.site.test"]})
    assert policy() == ["deny_all", ["192.0.2.1/32"], [], ["*.site.test"]]
    sandbox.update_network({"deny_out": ["192.0.2.0/30"], "allow_out": ["192.0.2.1"]})
    assert policy() == ["allow_all", ["192.0.2.1/32"], ["192.0.2.0/32", "192.0.2.2/31"], []]
    with pytest.raises(SandboxException, match="nonsense"):
        sandbox.update_network({"deny_out": ["nonsense"]})
    sandbox = Sandbox.create(allow_internet_access=False)
    assert policy() == ["deny_all", [], [], []]


def test_what_is_missing_names_an_alternative(sandbox):
    with pytest.raises(Exception, match="sandfork image"):
        Template.build(Template().from_base_image(), "mine")
    with pytest.raises(SandboxException, match="sandfork image"):
        Sandbox.create("no-such-template")
    with pytest.raises(SandboxException, match="drive"):
        Sandbox.create(volume_mounts={"/mnt": "data"})
    with pytest.raises(SandboxException, match="maskRequestHost"):
        Sandbox.create(network={"mask_request_host": "site.test"})


def test_the_javascript_sdk(e2b_api):
    run_javascript("sandbox.js", e2b_api)


def test_a_large_batch_of_small_files_is_written_whole(sandbox):
    sandbox.files.write_files([{"path": f"batch/{n}", "data": "x" * 100_000} for n in range(200)])
    assert sandbox.commands.run("cat batch/* | wc -c; rm -r batch").stdout == "20000000\n"
