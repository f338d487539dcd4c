"""Most tests share one daemon, and those that can also share one sandbox."""

import os
import shutil
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import xdist

from harness.cli import Cli
from harness.daemon import Daemon
from harness.faces import may_build_the_image
from harness.host import BASE, BINARY, IN_LAB, NOBODY, SLOW

# The sandkiln client and `websockets` would send loopback calls through a configured proxy.
os.environ["no_proxy"] = "127.0.0.1"
# Being told to stop must still end every daemon and guest.
signal.signal(signal.SIGTERM, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    # All go to the first worker, so that no other waits while it builds the interpreter's image.
    slow_files = {item.path for item in items if may_build_the_image.mark in item.own_markers}
    items.sort(key=lambda item: item.path not in slow_files)
    for item in items:
        item.add_marker(pytest.mark.timeout(400 * SLOW))


def pytest_xdist_auto_num_workers():
    """Each worker has a shared daemon of its own. The lab has room for one test at a time."""
    return 0 if IN_LAB else min(len(os.sched_getaffinity(0)), 4)


def pytest_sessionstart(session):
    """Outside any test, so that a first set-up is under no test's time limit."""
    if xdist.is_xdist_worker(session) or session.config.option.collectonly:
        return
    if not BINARY.exists():
        pytest.exit(f"{BINARY} is missing: run `cargo build --release`")
    with Cli({}).start("setup", "--data-dir", BASE, stdout=None, stderr=None) as setup:
        if setup.wait() != 0:
            pytest.exit("`sandfork setup` failed")


@pytest.fixture(scope="session")
def shared_daemon():
    with Daemon() as daemon:
        daemon.start(warm=1)
        yield daemon


def create_shared_box(api):
    return api.create(name="shared", env={"FROM_SANDBOX": "sandbox", "BOTH": "sandbox"})


@pytest.fixture(scope="session")
def shared_box(shared_daemon):
    return create_shared_box(shared_daemon.api)


@pytest.fixture
def api(shared_daemon, shared_box):
    """The shared daemon. What a test makes there is deleted after it."""
    logged = len(shared_daemon.log())
    yield shared_daemon.api
    print(shared_daemon.log()[logged:][-5000:])
    shared_daemon.api.delete_everything(except_for=frozenset([shared_box.id]))
    if shared_box.id not in shared_daemon.api.sandboxes():
        # Only the test that lost it should fail.
        shared_box.id = create_shared_box(shared_daemon.api).id
        pytest.fail("the shared sandbox ended during this test")


@pytest.fixture
def box(api, shared_box):
    """The shared sandbox, which must be left running."""
    return shared_box


@pytest.fixture
def folder(box, request):
    """An empty directory in the shared sandbox."""
    path = f"/srv/{abs(hash(request.node.nodeid))}"
    box.call("mkdir", path=path, parents=True)
    return path


@pytest.fixture
def cli(api, shared_daemon):
    return shared_daemon.cli


@pytest.fixture
def new_daemon():
    """Makes data directories whose daemons the test starts itself."""
    with ExitStack() as daemons:
        yield lambda **options: daemons.enter_context(Daemon(**options))


@pytest.fixture
def daemon(new_daemon):
    return new_daemon()


@pytest.fixture
def public_dir():
    """Holds a copy of the binary where every user can reach it, as they may not reach the checkout."""
    with tempfile.TemporaryDirectory(prefix="sandfork-test-", dir="/var/tmp") as name:
        path = Path(name)
        path.chmod(0o755)
        shutil.copy(BINARY, path / "sandfork")
        yield path


@pytest.fixture
def unprivileged_daemon(public_dir):
    """Its user has nothing prepared but the guest's files."""
    with Daemon(public_dir, parts=["guest"]) as daemon:
        for directory in (daemon.data_dir, daemon.data_dir / "guest"):
            os.chown(directory, NOBODY, NOBODY)
        groups = [Path("/dev/kvm").stat().st_gid] if IN_LAB else []
        daemon.host_cli.command = [public_dir / "sandfork"]
        daemon.host_cli.options = {"user": NOBODY, "group": NOBODY, "extra_groups": groups, "cwd": "/"}
        if firecracker := os.environ.get("SANDFORK_FIRECRACKER"):
            daemon.host_cli.env["SANDFORK_FIRECRACKER"] = shutil.copy(firecracker, public_dir / "firecracker")
        yield daemon
