from contextlib import AsyncExitStack

import aiohttp
import pytest

from sim.pod import Pod, PodConfig


@pytest.fixture
async def start():
    """Starts a pod, which answers at once unless told otherwise, and gives it with a client."""
    async with AsyncExitStack() as stack:

        async def start(time_scale=0, **settings):
            pod = await stack.enter_async_context(Pod(PodConfig(time_scale=time_scale, **settings)))
            return pod, await stack.enter_async_context(aiohttp.ClientSession(pod.url))

        yield start
