"""A real router in front of simulated pods, all in the test's own event loop, on loopback."""

import asyncio
import contextlib
import random
from dataclasses import dataclass

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from router.config import Config
from router.service import Service
from sim.pod import Pod, PodConfig

INSTANT = PodConfig(time_scale=0)


def words(count, seed):
    """Text that a simulated pod reads as exactly `count` tokens."""
    rng = random.Random(str(seed))
    return "".join(" " + "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=3)) for _ in range(count))


async def until(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)


@dataclass
class Rig:
    service: Service
    pods: list[Pod]
    http: aiohttp.ClientSession

    @property
    def url(self):
        return f"http://127.0.0.1:{self.service.port}"

    @property
    def admin_url(self):
        return f"http://127.0.0.1:{self.service.admin_port}"

    def pod_of(self, response):
        """The index of the pod that answered."""
        name = response.headers["X-Prefix-Router-Pod"].partition("/")[0]
        return [f"127.0.0.1:{pod.port}" for pod in self.pods].index(name)

    async def post(self, path, **body):
        response = await self.http.post(self.url + path, json={"model": "m", "max_tokens": 4} | body)
        await response.read()
        return response

    async def metric(self, name, **labels):
        """The sum of a metric's series that have these labels."""
        async with self.http.get(self.admin_url + "/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"prefix_router_{name}" and labels.items() <= sample.labels.items()
        )


@contextlib.asynccontextmanager
async def router_for(pods, **config):
    """A router for pods that are already running."""
    usual = {"port": 0, "admin_port": 0, "debug_headers": True, "probe_interval": 0.1}
    service = Service(Config(**{"endpoints": tuple(pod.url for pod in pods)} | usual | config))
    async with service.running(), aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        yield Rig(service, pods, http)


@contextlib.asynccontextmanager
async def rig(pods=2, pod=INSTANT, **config):
    """`pods` is a number of like pods, or a list of pods not yet started."""
    async with contextlib.AsyncExitStack() as stack:
        unstarted = [Pod(pod, port=0) for _ in range(pods)] if isinstance(pods, int) else pods
        started = [await stack.enter_async_context(each) for each in unstarted]
        yield await stack.enter_async_context(router_for(started, **config))
