"""This router and its Rust peers, each with its default settings and on a core of its own."""

import asyncio
import os
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL
from types import SimpleNamespace

import aiohttp

from bench.rig.process import free_ports, on_own_core, running
from router.cli.launch import launch_router

OURS = "prefix-router"
PEERS = Path(os.environ.get("PEERS", Path(__file__).parents[2] / ".cache" / "peers")) / "bin"
_COMMANDS = {"smg": ["smg", "launch", "--disable-tokenizer-autoload"], "vllm-router": ["vllm-router"]}


def objective_flags(objective, time_scale=1.0):
    """`serve`'s flags, for pods with this `--time-scale`."""
    seconds = {"ttft": objective.ttft, "ttft-per-1k": objective.ttft_per_1k, "token": objective.token_seconds}
    return [f"--slo-{name}={value * time_scale}" for name, value in seconds.items()]


@asynccontextmanager
async def pinned_router(pods, *options, name=OURS):
    async with AsyncExitStack() as stack:
        with on_own_core():
            launch = launch_router(pods, *options) if name == OURS else launch_peer(name, pods)
            router = await stack.enter_async_context(launch)
        yield router


@asynccontextmanager
async def launch_peer(name, pods):
    program, *arguments = _COMMANDS[name]
    port, metrics_port = map(str, free_ports(2))
    arguments += ["--policy", "cache_aware", "--log-level", "error", "--worker-urls", *pods]
    arguments += ["--host", "127.0.0.1", "--port", port]
    arguments += ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    async with running(PEERS / program, *arguments, env=environment, stdout=DEVNULL) as process:
        url = f"http://127.0.0.1:{port}"
        async with asyncio.timeout(120):
            while not await _serves(url):
                await asyncio.sleep(0.2)
        # It registers its workers one by one.
        await asyncio.sleep(1)
        yield SimpleNamespace(process=process, url=url, admin_url=f"http://127.0.0.1:{metrics_port}")


async def _serves(url):
    body = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    with suppress(aiohttp.ClientError):
        async with aiohttp.request("POST", f"{url}/v1/chat/completions", json=body) as response:
            return response.status == 200
    return False
