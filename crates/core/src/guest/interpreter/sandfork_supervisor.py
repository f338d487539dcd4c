"""Serves the code interpreter's contexts on a socket that only root can open. It runs inside the guest.

It loads IPython once, and forks a kernel for each context. A connection carries one order, as a line of JSON
with an `op`. The first line back is {"ok": ...}, {"missing": NAME} or {"refused": WHY}. After the "ok" to a
`run` come the cell's events, and closing the connection interrupts the cell.

The command returns once the socket is served. With --preload the data libraries are loaded and used first.
"""

import contextlib
import fcntl
import json
import os
import socket
import sys
import threading
from pathlib import Path
from typing import Any

import sandfork_kernel
from sandfork_context import Context, line

HERE = Path(__file__).parent
SOCKET = HERE / "socket"
HOME = "/home/user"
MAX_CONTEXTS = 64


class Supervisor:
    def __init__(self, shell: sandfork_kernel.Shell) -> None:
        self.shell = shell
        self.default_cwd = HOME if Path.cwd() == Path("/") and Path(HOME).is_dir() else str(Path.cwd())
        self.contexts: dict[str, Context] = {}
        self.lock = threading.Lock()
        self.add("default", None)

    def add(self, name: str, cwd: str | None) -> Context:
        if len(self.contexts) >= MAX_CONTEXTS:
            raise OSError(f"{MAX_CONTEXTS} contexts exist already; remove one")
        directory = Path(self.default_cwd, cwd or "")
        if not directory.is_dir():
            raise OSError(f"cwd {directory} is no directory")
        self.contexts[name] = Context(self.shell, name, str(directory))
        return self.contexts[name]

    def obey(self, order: dict[str, Any]) -> Any:
        name = order.get("name", "")
        match order["op"]:
            case "run" if order["create"] and name not in self.contexts:
                return self.add(name, None)
            case "run":
                return self.contexts[name]
            case "add":
                return self.add(name, order["cwd"]).describe()
            case "list":
                return [context.describe() for context in self.contexts.values()]
            case "restart":
                self.contexts[name].close()
                self.add(name, self.contexts.pop(name).cwd)
            case "remove":
                self.contexts.pop(name).close()
        return None

    def answer(self, connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as lines, contextlib.suppress(OSError, ValueError):
            order = json.loads(lines.readline())
            try:
                with self.lock:
                    outcome = self.obey(order)
            except KeyError:
                connection.sendall(line({"missing": order["name"]}))
            except OSError as error:
                connection.sendall(line({"refused": str(error)}))
            else:
                runs = order["op"] == "run"
                connection.sendall(line({"ok": None if runs else outcome}))
                if runs:
                    outcome.run(order, connection)


def is_served() -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(SOCKET)) == 0


def main() -> None:
    HERE.chmod(0o700)
    with (HERE / "lock").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        if is_served():
            return
        shell = sandfork_kernel.prepare(preload="--preload" in sys.argv)
        SOCKET.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(SOCKET))
        listener.listen(1024)
    if os.fork():
        os._exit(0)
    supervisor = Supervisor(shell)
    while True:
        threading.Thread(target=supervisor.answer, args=(listener.accept()[0],), daemon=True).start()


if __name__ == "__main__":
    main()
