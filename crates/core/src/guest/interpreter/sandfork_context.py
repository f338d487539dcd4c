"""One context, as the supervisor sees it: a kernel process that is replaced when it dies.

Output is read from the kernel's own descriptors, so that of subprocesses and C libraries is caught too, and a
cell can be interrupted or killed whatever it is doing.
"""

import codecs
import contextlib
import fcntl
import gc
import json
import math
import os
import signal
import socket
import threading
import time
from multiprocessing.connection import wait
from typing import Any

import sandfork_kernel

# A cell that is interrupted this often, this many seconds apart, and still runs, loses its kernel.
INTERRUPTS = 3
GRACE = 4.0
PIPE_BYTES = 1 << 16


def line(message: Any) -> bytes:
    return json.dumps(message).encode() + b"\n"


def exception(name: str, value: str) -> bytes:
    return line({"type": "exception", "name": name, "value": value, "traceback": f"{name}: {value}"})


class Kernel:
    def __init__(self, shell: sandfork_kernel.Shell, cwd: str) -> None:
        self.channel, theirs = socket.socketpair()
        (stdout, their_stdout), (stderr, their_stderr) = os.pipe(), os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.setsid()
                os.dup2(their_stdout, 1)
                os.dup2(their_stderr, 2)
                kept = fcntl.fcntl(theirs, fcntl.F_DUPFD_CLOEXEC, 512)
                # No inherited object may be collected, and close a number that has been used again.
                gc.freeze()
                # Another context's connection must close when the supervisor closes it.
                os.closerange(3, kept)
                os.closerange(kept + 1, 1 << 20)
                sandfork_kernel.serve(shell, socket.socket(fileno=kept), cwd)
            finally:
                os._exit(1)
        theirs.close()
        os.close(their_stdout)
        os.close(their_stderr)
        self.handle = os.pidfd_open(self.pid)
        self.streams = {stdout: "stdout", stderr: "stderr"}
        self.decoders = {end: codecs.getincrementaldecoder("utf-8")("replace") for end in self.streams}
        for end in self.streams:
            os.set_blocking(end, False)
        # Where the running cell's events go. Between cells they are dropped.
        self.client: socket.socket | None = None
        self.sending_since = math.inf
        self.cells = 0
        self.alive = True
        # A byte arrives here at the end of each cell, and it closes at the kernel's death.
        self.endings, self.ender = socket.socketpair()
        threading.Thread(target=self.pump, daemon=True).start()

    def signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self.alive:
                # A kernel that has only just been forked has no group yet.
                (os.killpg if os.getpgid(self.pid) == self.pid else os.kill)(self.pid, number)

    def forward(self, data: bytes | bytearray) -> None:
        with contextlib.suppress(OSError):
            if client := self.client:
                self.sending_since = time.monotonic()
                client.sendall(data)
        self.sending_since = math.inf

    def forward_output(self) -> None:
        for end, stream in list(self.streams.items()):
            with contextlib.suppress(BlockingIOError):
                data = os.read(end, PIPE_BYTES)
                if text := self.decoders[end].decode(data):
                    self.forward(line({"type": stream, "text": text}))
                if not data:
                    del self.streams[end]

    def pump(self) -> None:
        unread = bytearray()
        channel = [self.channel]
        while True:
            ready = wait([self.handle, *channel, *self.streams])
            # What was printed before an event goes before it.
            self.forward_output()
            if self.channel in ready:
                data = b""
                with contextlib.suppress(ConnectionResetError):
                    data = self.channel.recv(1 << 20)
                unread += data
                if not data:
                    channel = []
                elif b"\n" in data:
                    *events, unread = unread.split(b"\n")
                    for event in events:
                        # An empty line ends a cell.
                        self.forward(event + b"\n") if event else self.ender.send(b".")
            elif self.handle in ready:
                break
        self.alive = False
        self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        for end in (self.handle, *self.decoders):
            os.close(end)
        self.channel.close()
        self.ender.close()

    def run(self, order: dict[str, Any], client: socket.socket, deadline: float) -> bool:
        """Returns whether the cell ran out of time."""
        self.cells += 1
        self.client = client
        with contextlib.suppress(OSError):
            self.channel.sendall(line(order))
        ready = wait([self.endings, client], max(deadline - time.monotonic(), 0))
        timed_out = not ready
        for number in [signal.SIGINT] * INTERRUPTS + [signal.SIGKILL]:
            if self.endings in ready:
                break
            self.signal(number)
            # While a slow reader holds up the output, the cell's end cannot be seen.
            while not (ready := wait([self.endings], GRACE)):
                if self.sending_since > time.monotonic() - GRACE / 2:
                    break
        if not self.endings.recv(1):
            cause = f"exited with {self.status}" if self.status >= 0 else f"got signal {-self.status}"
            if self.status == -signal.SIGKILL:
                cause = "ignored the interrupt" if timed_out else "was killed, perhaps for lack of memory"
            self.forward(exception("KernelDied", f"the kernel {cause}, and its variables are lost"))
        self.client = None
        return timed_out


class Context:
    def __init__(self, shell: sandfork_kernel.Shell, name: str, cwd: str) -> None:
        self.shell, self.name, self.cwd = shell, name, cwd
        self.kernel = Kernel(shell, cwd)
        self.turn = threading.Lock()
        self.closed = False

    def describe(self) -> dict[str, str]:
        return {"name": self.name, "cwd": self.cwd}

    def close(self) -> None:
        self.closed = True
        self.kernel.signal(signal.SIGKILL)

    def run(self, order: dict[str, Any], client: socket.socket) -> None:
        deadline = time.monotonic() + order["timeout"]
        timed_out, count = True, 0
        if self.turn.acquire(timeout=order["timeout"]):
            try:
                # A client sends nothing more, so this means that it left while it waited.
                if wait([client], 0):
                    return
                if self.closed:
                    timed_out = False
                    client.sendall(exception("KernelDied", "the context was removed or restarted"))
                else:
                    if not self.kernel.alive:
                        self.kernel = Kernel(self.shell, self.cwd)
                    timed_out, count = self.kernel.run(order, client, deadline), self.kernel.cells
            finally:
                self.turn.release()
        client.sendall(line({"type": "end", "execution_count": count, "timed_out": timed_out}))
