"""A daemon with a cgroup of its own gives each machine one."""

from pathlib import Path

import pytest

from harness.host import BINARY, IN_LAB, MIB, eventually, unique


@pytest.mark.skipif(not IN_LAB, reason="it changes the machine's cgroups, so it runs only in the lab")
def test_each_machine_is_limited_where_a_cgroup_is_delegated(new_daemon):
    service = Path("/sys/fs/cgroup") / unique("service")
    (service / "daemon").mkdir(parents=True)
    daemon = new_daemon()
    daemon.host_cli.command = ["sh", "-c", f'echo $$ >{service}/daemon/cgroup.procs; exec "$0" "$@"', BINARY]
    (service / "cgroup.subtree_control").write_text("+memory +pids")
    box = daemon.start().create()
    [cgroup] = service.glob("vm-*")
    assert [int((cgroup / "cgroup.procs").read_text())] == daemon.vmms()
    assert 512 * MIB < int((cgroup / "memory.max").read_text()) <= 2048 * MIB
    assert (cgroup / "pids.max").read_text() == "256\n"
    box.destroy()
    eventually(lambda: not cgroup.exists())
    daemon.terminate()
    daemon.process = None
    (service / "daemon").rmdir()
    service.rmdir()
