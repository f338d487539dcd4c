"""The programs in examples/, run as they stand."""

import subprocess
import sys

from harness.faces import PNG, e2b_variables, interpreter_daemon, may_build_the_image
from harness.host import ROOT, environment


def run_example(name, api, cwd):
    before = api.sandboxes().keys()
    env = environment(SANDFORK_URL=api.url, **e2b_variables(api))
    command = [sys.executable, ROOT / "examples" / name]
    result = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (api.sandboxes().keys(), api.snapshots()) == (before, {})
    return result.stdout.splitlines()


def test_the_patch_loop_rolls_failures_back(api, tmp_path):
    deleted, half_right, right = run_example("patch_loop.py", api, tmp_path)
    assert deleted.startswith("rolled back: delete the tests")
    assert half_right == "rolled back: sort first (AssertionError: even length)"
    assert right == "kept: use the standard library"


def test_best_of_n_builds_on_each_winner(api, tmp_path):
    lines = run_example("best_of_n.py", api, tmp_path)
    sizes = [int(line.split()[-2]) for line in lines]
    assert len(sizes) == 3 and sizes[2] < sizes[1] < sizes[0], lines


@may_build_the_image
def test_the_data_analysis_draws_a_chart(tmp_path):
    with interpreter_daemon() as daemon:
        assert run_example("data_analysis.py", daemon.start(), tmp_path) == [
            "best region: south",
            "saved revenue.png",
        ]
    assert (tmp_path / "revenue.png").read_bytes().startswith(PNG)
