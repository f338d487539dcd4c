"""The README's examples, run as they stand."""

import os
import re
import subprocess
import sys

from harness.host import BINARY, ROOT, environment


def example(language, holding):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    [block] = [block for block in blocks if holding in block]
    return block


def test_the_command_line_example(api):
    env = environment(SANDFORK_URL=api.url, PATH=f"{BINARY.parent}{os.pathsep}{os.environ['PATH']}")
    script = example("sh", "sandfork fork") + "sandfork exec base -- cat /tmp/note"
    output = subprocess.check_output(["sh", "-ec", script], env=env, stdin=subprocess.DEVNULL, text=True)
    assert output.split()[1:] == ["hello"] * 4


def test_the_python_example(api):
    env = environment(SANDKILN_DAEMON_URL=api.url)
    output = subprocess.check_output(
        [sys.executable, "-c", example("python", "sandkiln")], env=env, text=True
    )
    assert output.split() == ["42"] * 3
