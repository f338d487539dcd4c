"""Does the step that each line of input names, and answers with the milliseconds it took."""

import asyncio
import itertools
import sys
import time
from pathlib import Path

IMAGE = "bench:latest"


async def main(archive: str, cpus: int, memory_mib: int) -> None:
    if not {"vmx", "svm"} & set(Path("/proc/cpuinfo").read_text().split()):
        sys.exit("this processor has no hardware virtualization, so microsandbox must not open /dev/kvm")
    from microsandbox import Image, PullPolicy, Sandbox

    # Its programs come from the host's share, and a first read is slow enough to trip its own deadlines.
    for program in Path(sys.prefix).glob("lib/*/site-packages/microsandbox/_bundled/*/*"):
        program.read_bytes()

    names = (f"bench-{number}" for number in itertools.count())
    running: list[Sandbox] = []

    async def run(*command: str) -> None:
        output = await running[-1].exec(command[0], list(command[1:]))
        if not output.success:
            raise RuntimeError(f"{command} exited with {output.exit_code}: {output.stderr_text}")

    async def clear() -> None:
        while running:
            await running.pop().destroy(force=True)

    try:
        while line := await asyncio.to_thread(sys.stdin.readline):
            began = time.perf_counter()
            match line.strip().split(" ", 1):
                case ["load"]:
                    await Image.load(archive)
                case ["create"]:
                    # Any `network` setting makes it refuse to fork. The lab has no network to reach.
                    sandbox = await Sandbox.create(
                        next(names),
                        image=IMAGE,
                        cpus=cpus,
                        memory=memory_mib,
                        pull_policy=PullPolicy.NEVER,
                    )
                    running.append(sandbox)
                    await run("true")
                case ["exec"]:
                    await run("true")
                case ["shell", script]:
                    await run("sh", "-ec", script)
                case ["fork"]:
                    running.append(await running[-1].fork(next(names)))
                    await run("true")
                case ["clear"]:
                    await clear()
                case _:
                    raise ValueError(f"unknown step {line!r}")
            print((time.perf_counter() - began) * 1000, flush=True)
    finally:
        await clear()


asyncio.run(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
