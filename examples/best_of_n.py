"""A best-of-N search: fork one sandbox for each candidate, run them side by side, and go on from the winner.

Here each step picks the filter that leaves a file smallest when compressed. The candidates overwrite the same
file, each in its own fork.

    sandfork serve &
    export E2B_API_URL=http://127.0.0.1:7777/e2b E2B_SANDBOX_URL=http://127.0.0.1:7777/e2b E2B_API_KEY=e2b_0
    pip install e2b && python examples/best_of_n.py
"""

import asyncio

from e2b import AsyncSandbox

DATA = "".join(f"{number * 7919 % 2003 * 5}\n" for number in range(2003))
# These stand in for a model's samples.
CANDIDATES = {
    "sort": "sort -n",
    "differences": "awk '{ print $1 - last; last = $1 }'",
    "reverse": "tac",
}
STEPS = 2


async def score(sandbox: AsyncSandbox, command: str) -> int:
    result = await sandbox.commands.run(f"{command} <data >next && mv next data && gzip <data | wc -c")
    return int(result.stdout)


async def main() -> None:
    best = await AsyncSandbox.create()
    alive = [best]
    try:
        await best.files.write("data", DATA)
        print(f"start: {await score(best, 'cat')} bytes")
        for step in range(1, STEPS + 1):
            forks = await best.fork(count=len(CANDIDATES))
            children = [fork for fork in forks if isinstance(fork, AsyncSandbox)]
            alive += children
            scores = await asyncio.gather(*map(score, children, CANDIDATES.values()))
            size, name, best = min(zip(scores, CANDIDATES, children, strict=True))
            print(f"step {step}: {name}, {size} bytes")
            await asyncio.gather(*(sandbox.kill() for sandbox in alive if sandbox is not best))
            alive = [best]
    finally:
        await asyncio.gather(*(sandbox.kill() for sandbox in alive))


if __name__ == "__main__":
    asyncio.run(main())
