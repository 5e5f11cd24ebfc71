"""Simulated pods in a process of their own, for the demo and the benchmarks."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from scorer.errors import UserError

_START_SECONDS = 60


@asynccontextmanager
async def launch_pods(count: int, *options: str) -> AsyncIterator[list[str]]:
    """Run `prefix-router engine` with these options on free loopback ports, and give the pods' URLs."""
    # -P keeps a "router" in the current folder from being imported instead.
    command = [sys.executable, "-P", "-m", "router", "engine", "--port", "0", "--pods", str(count), *options]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    assert process.stdout
    try:
        # The command prints the URLs only when every pod is serving.
        async with asyncio.timeout(_START_SECONDS):
            urls = [(await process.stdout.readline()).decode().strip() for _ in range(count)]
        if not all(urls):
            raise UserError("the simulated pods did not start")
        yield urls
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()
