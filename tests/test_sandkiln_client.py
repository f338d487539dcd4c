"""The unmodified sandkiln client. Each test runs with its sync class and its async one."""

import asyncio
import inspect

import pytest
import sandkiln
from sandkiln import SandkilnApiError

from harness.images import tool


class Blocking:
    """Runs each coroutine of the async client to its end."""

    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        member = getattr(self.target, name)
        if not callable(member):
            return member
        return lambda *args, **options: self.wrap(member(*args, **options))

    def wrap(self, result):
        if inspect.iscoroutine(result):
            result = asyncio.run(result)
        if isinstance(result, tuple):
            return tuple(map(self.wrap, result))
        return Blocking(result) if isinstance(result, sandkiln.AsyncSandbox) else result


@pytest.fixture(params=[sandkiln.Sandbox, Blocking(sandkiln.AsyncSandbox)], ids=["sync", "async"])
def client(request, api, monkeypatch):
    monkeypatch.setenv("SANDKILN_DAEMON_URL", api.url)
    monkeypatch.delenv("SANDKILN_AUTH_TOKEN", raising=False)
    return request.param


def refusal(call, *args, **options):
    with pytest.raises(SandkilnApiError) as caught:
        call(*args, **options)
    return caught.value


def test_create_run_list_and_destroy(client):
    sandbox = client.create(name="first", tags={"team": "a b&c"}, env={"A": "1", "B": "1"})
    result = sandbox.run_command("sh", ["-c", "echo $A$B; echo oops >&2; exit 3"], env={"B": "2"})
    assert result == sandkiln.ExecResult("12\n", "oops\n", 3)
    [listed] = client.list(tags={"team": "a b&c"})
    assert (listed.id, listed.name, listed.tags) == (sandbox.id, "first", {"team": "a b&c"})
    assert client.by_name("first").id == sandbox.id
    assert refusal(client.create, name="first").status == 409

    assert sandbox.stop(keep=False) == sandkiln.StopResult(kept=False)
    error = refusal(sandbox.run_command, "true")
    assert (error.status, error.message) == (404, f"sandbox not found: {sandbox.id}")
    assert refusal(client.by_name, "first").status == 404


def test_every_file_call(client, box, folder):
    sandbox = client.attach(box.id)
    sandbox.mkdir(f"{folder}/a/b", parents=True)
    sandbox.write_file(f"{folder}/one", bytes(range(256)))
    sandbox.chmod(f"{folder}/one", 0o750)
    sandbox.copy(f"{folder}/one", f"{folder}/two")
    sandbox.rename(f"{folder}/two", f"{folder}/three")
    sandbox.truncate(f"{folder}/three", 3)
    sandbox.symlink("three", f"{folder}/link")
    sandbox.chown(f"{folder}/link", 12, 34)

    assert sandbox.read_file(f"{folder}/one") == bytes(range(256))
    assert sandbox.read_file(f"{folder}/link") == b"\0\1\2"
    assert sandbox.readlink(f"{folder}/link") == "three"
    assert box.sh(f"stat -c %u:%g {folder}/three") == "12:34"
    entries = {entry.name: entry for entry in sandbox.list_dir(folder)}
    assert entries.keys() == {"a", "one", "three", "link"}
    assert (entries["three"].size, entries["three"].mode) == (3, 0o750)
    assert entries["a"].is_dir
    assert entries["link"].is_symlink
    assert refusal(sandbox.read_file, f"{folder}/two").status == 400


def test_snapshot_fork_and_resume(client):
    sandbox = client.create()
    sandbox.write_file("/root/note", "kept")
    snapshot = sandbox.snapshot()
    assert refusal(sandbox.run_command, "true").status == 404

    forks = [client.fork(snapshot), client.fork(snapshot)]
    [listed] = client.list_snapshots(source_sandbox_id=sandbox.id)
    assert (listed.id, listed.forked_into) == (snapshot, forks[1].id)
    resumed = client.resume(snapshot)
    assert [each.read_file("/root/note") for each in (*forks, resumed)] == [b"kept"] * 3
    assert refusal(client.resume, snapshot).status == 404


def test_a_name_outlives_a_stop(client):
    sandbox, created = client.get_or_create("pet", tags={"kind": "cat"})
    assert created
    again, created = client.get_or_create("pet")
    assert (again.id, created) == (sandbox.id, False)
    sandbox.write_file("/root/note", "kept")

    stopped = sandbox.stop()
    assert stopped.kept
    assert [(each.id, each.name) for each in client.list_snapshots()] == [(stopped.snapshot_id, "pet")]
    assert refusal(client.by_name, "pet").status == 409
    assert refusal(client.create, name="pet").status == 409

    back, created = client.get_or_create("pet")
    assert not created
    assert back.id != sandbox.id
    assert back.read_file("/root/note") == b"kept"
    assert [each.id for each in client.list(tags={"kind": "cat"})] == [back.id]


@pytest.mark.parametrize(
    ("images", "pools"),
    [(sandkiln.Image, sandkiln.Pool), (Blocking(sandkiln.AsyncImage), Blocking(sandkiln.AsyncPool))],
    ids=["sync", "async"],
)
def test_images_and_pools(api, images, pools, monkeypatch, tmp_path):
    monkeypatch.setenv("SANDKILN_DAEMON_URL", api.url)
    tool("/sbin/mke2fs", "-q", "-t", "ext4", tmp_path / "root.ext4", "16M")
    image = images.register("empty", str(tmp_path / "root.ext4"))
    assert (image.size_mib, image.in_use_by) == (16, None)
    assert image in images.list()
    pool = pools.create("a pool", image_id="empty", vcpu_count=1, max_count=2)
    assert pool == sandkiln.PoolInfo("a pool", "empty", 1, 512, 0, 2, 0, 0)
    assert pool in pools.list()
    assert refusal(images.delete, "empty").status == 409

    pools.delete("a%20pool")
    images.delete("empty")
    assert refusal(sandkiln.Sandbox.create, image_id="empty").message == "image not found: empty"
