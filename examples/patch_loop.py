"""A coding agent's loop: checkpoint, try a patch, run the tests, and roll back if they fail.

A rollback undoes everything that the attempt did, and not only its edits to tracked files.

    sandfork serve &
    pip install httpx && python examples/patch_loop.py
"""

import os
from collections.abc import Iterator
from typing import Any

import httpx

PROJECT = {
    "stats.py": "def median(values):\n    return values[len(values) // 2]\n",
    "check.py": "from stats import median\n"
    "assert median([3, 1, 2]) == 2, 'unsorted input'\n"
    "assert median([1, 2, 3, 4]) == 2.5, 'even length'\n",
}


def proposals() -> Iterator[tuple[str, str]]:
    """Shell commands that stand in for a model's. A real agent would be shown each failure."""
    yield "delete the tests", "rm check.py"
    yield "sort first", r"sed -i 's/return values/return sorted(values)/' stats.py"
    yield "use the standard library", "echo 'from statistics import median' >stats.py"


def main() -> None:
    token = os.environ.get("SANDFORK_TOKEN")
    daemon = httpx.Client(
        base_url=os.environ.get("SANDFORK_URL", "http://127.0.0.1:7777"),
        headers={"Authorization": f"Bearer {token}"} if token else {},
        timeout=None,
    )

    def call(method: str, route: str, **options: Any) -> Any:
        reply = daemon.request(method, route, **options)
        if reply.is_error:
            raise SystemExit(reply.json()["error"])
        return reply.json() if reply.content else None

    sandbox = "/sandboxes/" + call("POST", "/sandboxes")["id"]
    checkpoint = None
    try:
        for name, content in PROJECT.items():
            call("PUT", f"{sandbox}/files", params={"path": f"/project/{name}"}, content=content)
        checkpoint = call("POST", f"{sandbox}/snapshot?stop=false")["snapshot_id"]

        for idea, patch in proposals():
            command = {"command": "sh", "args": ["-c", f"{patch} && python3 check.py"], "cwd": "/project"}
            result = call("POST", f"{sandbox}/exec", json=command)
            if result["exit_code"] == 0:
                print(f"kept: {idea}")
                break
            print(f"rolled back: {idea} ({result['stderr'].splitlines()[-1]})")
            call("POST", f"{sandbox}/rollback", json={"snapshot_id": checkpoint})
    finally:
        call("DELETE", f"{sandbox}?keep=false")
        if checkpoint:
            call("DELETE", f"/snapshots/{checkpoint}")


if __name__ == "__main__":
    main()
