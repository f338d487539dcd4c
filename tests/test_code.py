"""The code interpreter, through its own route and through E2B's clients."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox

from harness.cli import Cli
from harness.faces import PNG, e2b_pointed_at, interpreter_daemon, may_build_the_image, run_javascript
from harness.host import eventually, unique


@pytest.fixture(scope="module")
def code_api():
    with interpreter_daemon() as daemon, e2b_pointed_at(daemon.start(token="e2b_c0de")):
        yield daemon.api


@pytest.fixture(scope="module")
def notebook(code_api):
    return code_api.create(image_id="code-interpreter", env={"FROM": "sandbox"})


@pytest.fixture
def cell(notebook):
    """Runs code in a context of the test's own."""
    context = unique("context")
    yield lambda code, **fields: notebook.call("code", code=code, context=context, **fields)
    notebook.api.request("DELETE", f"{notebook.route}/code/contexts/{context}")


def value(output):
    assert output["exception"] is None, output
    (last,) = [result for result in output["results"] if result["main"]]
    return last["data"]["text/plain"]


@may_build_the_image
def test_a_new_sandbox_has_the_libraries_loaded_and_random_numbers_of_its_own(code_api):
    code = """
import sys
assert {"numpy", "pandas", "matplotlib.pyplot"} <= sys.modules.keys() and "table" not in dir()
import numpy, random
print(random.random(), numpy.random.rand())
"""
    outputs = [code_api.create(image_id="code-interpreter").call("code", code=code) for _ in range(2)]
    assert [(output["exception"], output["execution_count"]) for output in outputs] == [(None, 1)] * 2
    assert len({number for output in outputs for number in output["stdout"].split()}) == 4


@may_build_the_image
def test_the_command_line_knows_the_image(code_api):
    cli = Cli({"SANDFORK_URL": code_api.url, "SANDFORK_TOKEN": code_api.token})
    assert (
        code_api.box(cli("create", "--image", "code-interpreter")).describe()["image_id"]
        == "code-interpreter"
    )


@may_build_the_image
def test_state_lasts_and_all_output_is_caught(cell, notebook):
    cell("import asyncio, os, sys; x = 6")
    output = cell("print('é', end=''); os.write(2, b'raw')\n!echo $FROM $OWN\nx * 7", env={"OWN": "own"})
    assert (output["stdout"].replace("é", ""), output["stderr"]) == ("sandbox own\n", "raw")
    assert ("é" in output["stdout"], value(output), output["execution_count"]) == (True, "42", 2)
    assert (
        value(cell("await asyncio.sleep(0, (os.getcwd(), 'OWN' in os.environ))")) == "('/home/user', False)"
    )
    assert notebook.call("code", code="x")["exception"]["name"] == "NameError"


@may_build_the_image
def test_errors_have_plain_tracebacks(cell):
    raised = cell("def divide():\n    return 1 / 0\ndivide()")["exception"]
    assert (raised["name"], raised["value"]) == ("ZeroDivisionError", "division by zero")
    assert "return 1 / 0" in raised["traceback"] and "\x1b" not in raised["traceback"]
    for code, name in [("def (", "SyntaxError"), ("%nonsense", "UsageError"), ("input()", "EOFError")]:
        assert cell(code)["exception"]["name"] == name


@may_build_the_image
def test_figures_are_png_and_tables_html(cell):
    output = cell("import pandas as pd\ntable = pd.DataFrame({'a': [1, 2]})\ntable.plot()\ntable")
    table, figure = output["results"]
    assert table["main"] and "<table" in table["data"]["text/html"]
    assert not figure["main"] and base64.b64decode(figure["data"]["image/png"]).startswith(PNG)


@may_build_the_image
def test_a_timeout_interrupts_and_keeps_the_state(notebook):
    reply = notebook.request("code", code="kept = 1; print('before')\nwhile True: pass", timeout_secs=2)
    reply.refused(504, "timed_out")
    assert (reply.json["stdout"], reply.json["exception"]["name"]) == ("before\n", "KeyboardInterrupt")
    assert value(notebook.call("code", code="kept")) == "1"


@may_build_the_image
def test_a_kernel_that_dies_or_will_not_stop_is_replaced(cell, notebook):
    assert "exited with 3" in cell("x = 1; import os; os._exit(3)")["exception"]["value"]
    assert cell("x")["exception"]["name"] == "NameError"
    deaf = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(1000)"
    reply = notebook.request("code", code=deaf, context="deaf", timeout_secs=2)
    assert (reply.status, reply.json["exception"]["name"]) == (504, "KernelDied")
    assert value(notebook.call("code", code="1 + 1", context="deaf")) == "2"


@may_build_the_image
def test_output_streams_while_other_contexts_run(cell, notebook):
    code = "import os, time\nprint('waiting')\nwhile not os.path.exists('/run/go'): time.sleep(0.05)\n'went'"
    with notebook.api.stream("POST", f"{notebook.route}/code", {"code": code, "stream": True}) as reply:
        assert json.loads(reply.readline()) == {"type": "stdout", "text": "waiting\n"}
        cell("open('/run/go', 'w').close()")
        assert [json.loads(line)["type"] for line in reply] == ["result", "end"]


@may_build_the_image
def test_cells_of_one_context_take_turns(cell):
    cell("import time; n = 0")
    with ThreadPoolExecutor() as pool:
        outputs = pool.map(cell, ["seen = n; time.sleep(0.05); n = seen + 1; n"] * 4)
    assert sorted(map(value, outputs)) == ["1", "2", "3", "4"]


@may_build_the_image
def test_a_fork_forks_the_variables(notebook):
    notebook.call("code", code="items = [1]")
    (child,) = notebook.fork()
    assert value(child.call("code", code="items.append(2); items")) == "[1, 2]"
    assert value(notebook.call("code", code="items")) == "[1]"
    # With the interpreter gone, the next call starts one.
    child.run("pkill -9 -f sandfork_supervisor.p[y]")
    eventually(lambda: "interpreter/socket" not in child.sh("cat /proc/net/unix"))
    assert value(child.call("code", code="'items' in dir()")) == "False"
    child.destroy()


@may_build_the_image
def test_only_root_reaches_the_interpreter_and_bad_requests_are_named(notebook):
    assert notebook.run("test -e /run/sandfork/interpreter/socket", user="user")["exit_code"] == 1
    notebook.request("code", code="1", context="a/b").refused(400, "invalid_request", "context")
    notebook.request("code", code="1", timeout_secs=0).refused(400, "invalid_request", "timeout_secs")
    notebook.api.request("DELETE", f"{notebook.route}/code/contexts/none").refused(404, "process_not_found")


def test_an_image_without_ipython_names_the_one_to_use(box):
    box.request("code", code="1").refused(400, "guest_error", "code-interpreter")


@may_build_the_image
def test_e2bs_python_client(code_api):
    with Sandbox.create() as sandbox:
        lines = []
        execution = sandbox.run_code("print('hi'); word = 'text'; word", on_stdout=lines.append)
        assert (execution.text, [line.line for line in lines], execution.execution_count) == (
            "text",
            ["hi\n"],
            1,
        )
        shown = sandbox.run_code("from IPython.display import JSON; JSON({'a': 1})")
        assert shown.results[0].json == {"a": 1}
        with pytest.raises(TimeoutException):
            sandbox.run_code("while True: pass", timeout=1)
        assert sandbox.run_code("word").text == "text"

        context = sandbox.create_code_context(cwd="/tmp")
        assert context.id in [found.id for found in sandbox.list_code_contexts()]
        assert sandbox.run_code("import os; os.getcwd()", context=context).text == "/tmp"
        sandbox.restart_code_context(context)
        assert sandbox.run_code("os", context=context).error.name == "NameError"
        sandbox.remove_code_context(context)
        with pytest.raises(NotFoundException):
            sandbox.run_code("1", context=context)
        with pytest.raises(SandboxException, match=r"commands\.run"):
            sandbox.run_code("1", language="r")


@may_build_the_image
def test_e2bs_javascript_client(code_api):
    run_javascript("interpreter.js", code_api)


@may_build_the_image
def test_an_exception_group_is_an_exception(cell):
    assert (
        cell("raise ExceptionGroup('both', [ValueError(), KeyError()])")["exception"]["name"]
        == "ExceptionGroup"
    )
