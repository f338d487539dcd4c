"""The process that holds a context's variables: an IPython shell whose displays become lines of JSON."""

import base64
import contextlib
import gc
import io
import json
import os
import random
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Iterator
from traceback import format_exception
from types import FrameType
from typing import Any, cast

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

MAX_EVENT_BYTES = 30 << 20
MAX_TRACEBACK = 1 << 20
# Whatever these load on first use is loaded once, for every sandbox.
REHEARSAL = [
    "1 / 0",
    "%who",
    """
import io, numpy as np, numpy.random, pandas as pd, matplotlib.pyplot as plt
pd.options.display.max_columns = 20
table = pd.read_csv(io.StringIO("kind,day,size\\na,2020-01-01,1.5\\nb,2020-01-02,2"), parse_dates=["day"])
table.to_csv(io.StringIO())
table.groupby("kind")["size"].sum().plot.bar(title="t")
plt.figure(), plt.plot(np.arange(3), label="l"), plt.legend()
table.describe()
""",
]


def as_text(form: Any) -> str:
    if isinstance(form, bytes):
        return base64.b64encode(form).decode()
    return form if isinstance(form, str) else json.dumps(form, default=repr)


class LastValue(DisplayHook):
    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: dict[str, Any], md_dict: Any = None) -> None:
        self.shell.show(format_dict, main=True)


class Displays(DisplayPublisher):
    def publish(self, data: dict[str, Any], *_: Any, **__: Any) -> None:
        self.shell.show(data, main=False)

    def clear_output(self, wait: bool = False) -> None:
        pass


class Shell(InteractiveShell):
    channel: socket.socket | None = None
    exceptions_sent = 0
    interruptible = False
    sending = threading.RLock()
    system = InteractiveShell.system_raw

    @contextlib.contextmanager
    def interrupts(self, allowed: bool) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before, self.interruptible = self.interruptible, allowed
        try:
            yield
        finally:
            self.interruptible = before

    def on_interrupt(self, _number: int, _frame: FrameType | None) -> None:
        if self.interruptible:
            raise KeyboardInterrupt

    def send(self, event: dict[str, Any] | None) -> None:
        """`None` ends the cell."""
        # A lone surrogate is not valid in JSON.
        data = json.dumps(event, ensure_ascii=False).encode(errors="replace") if event else b""
        if len(data) > MAX_EVENT_BYTES:
            print(f"[a result of {len(data)} bytes is too large to show]", file=sys.stderr)
            return
        with self.interrupts(False), self.sending:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            if self.channel:
                self.channel.sendall(data + b"\n")

    def show(self, forms: dict[str, Any], main: bool) -> None:
        self.send({"type": "result", "main": main, "data": {kind: as_text(forms[kind]) for kind in forms}})

    def showtraceback(self, *args: Any, **options: Any) -> None:
        with self.interrupts(False):
            before, error = self.exceptions_sent, sys.exception()
            super().showtraceback(*args, **options)
            # IPython only prints an exception group.
            if error and self.exceptions_sent == before:
                self.raised(type(error).__name__, str(error), "".join(format_exception(error)))

    def _showtraceback(self, etype: type, evalue: BaseException, stb: list[str]) -> None:
        self.raised(etype.__name__, str(evalue), "".join(f"{part.rstrip()}\n" for part in stb))

    def show_usage_error(self, exc: BaseException) -> None:
        self.raised("UsageError", str(exc), f"UsageError: {exc}\n")

    def raised(self, name: str, value: str, traceback: str) -> None:
        self.exceptions_sent += 1
        value, traceback = value[:MAX_TRACEBACK], traceback[-MAX_TRACEBACK:]
        self.send({"type": "exception", "name": name, "value": value, "traceback": traceback})

    def enable_gui(self, gui: str | None = None) -> None:
        pass

    def ask_exit(self) -> None:
        os._exit(0)


def prepare(preload: bool) -> Shell:
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    # The supervisor's other threads hold nothing that a kernel uses.
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    config = Config({"HistoryManager": {"enabled": False}, "InteractiveShell": {"xmode": "Plain"}})
    shell: Shell = Shell.instance(
        config=config, colors="nocolor", displayhook_class=LastValue, display_pub_class=Displays
    )
    if preload:
        for cell in REHEARSAL:
            outcome = shell.run_cell(cell, store_history=True)
        outcome.raise_error()
        shell.reset()
    # A collection would touch, and so copy, every page that the kernels share.
    gc.collect()
    gc.freeze()
    sys.stdout.flush()
    return shell


@contextlib.contextmanager
def variables(env: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in env if name in os.environ}
    os.environ.update(env)
    try:
        yield
    finally:
        for name in env:
            os.environ.pop(name, None)
        os.environ.update(before)


def reseed() -> None:
    """Every sandbox of an image starts with the same memory."""
    random.seed()
    if generator := sys.modules.get("numpy.random"):
        generator.seed()


def serve(shell: Shell, channel: socket.socket, cwd: str) -> None:
    signal.signal(signal.SIGINT, shell.on_interrupt)
    with contextlib.suppress(OSError):
        os.chdir(cwd)
    sys.path[0], sys.argv = "", [""]
    cast(io.TextIOWrapper, sys.stdout).reconfigure(line_buffering=True)
    shell.channel, pid, inherited = channel, os.getpid(), None
    for text in channel.makefile("rb"):
        order = json.loads(text)
        if inherited is None:
            reseed()
        if inherited != order["sandbox_env"]:
            os.environ.update(inherited := order["sandbox_env"])
        with variables(order["env"]):
            try:
                with shell.interrupts(True):
                    shell.run_cell(order["code"], store_history=True)
            except KeyboardInterrupt:
                shell.interruptible = False
                shell.raised("KeyboardInterrupt", "", "KeyboardInterrupt\n")
        # A cell that calls os.fork() ends twice.
        if os.getpid() != pid:
            os._exit(0)
        shell.send(None)
