"""A real router in front of simulated pods, all in the test's own event loop, on loopback."""

import asyncio
import contextlib
import random
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from router.config import Config
from router.launch import read_metrics
from router.service import Service
from sim.pod import Pod, PodConfig

INSTANT = PodConfig(time_scale=0)
ZERO_WHEN_IDLE = (
    *("requests_in_flight", "waiting_requests", "waiting_bytes", "buffered_bytes"),
    *("pod_requests_in_flight", "pod_ledger_pinned_tokens"),
)


def words(count, seed):
    """Text that a simulated pod reads as exactly `count` tokens."""
    rng = random.Random(str(seed))
    return "".join(" " + "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=3)) for _ in range(count))


async def until(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)


class Faulty(Pod):
    """A pod on which `fault(request, handler)` answers inference, and `faults[path]` a probe, while set."""

    def __init__(self, fault=None, config=INSTANT, **options):
        self.fault, self.faults = fault, {}

        @web.middleware
        async def intercept(request, handler):
            is_probe = request.path in ("/health", "/metrics", "/v1/models")
            fault = self.faults.get(request.path) if is_probe else self.fault
            return await (fault(request, handler) if fault else handler(request))

        super().__init__(config, middlewares=[intercept], **options)


def answering(status, body=b'{"error":{"message":"from the pod"}}', content_type="application/json"):
    async def fault(request, handler):
        return web.Response(status=status, body=body, content_type=content_type)

    return fault


async def hanging(request, handler):
    await asyncio.Event().wait()


async def open_stream(request, *chunks):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for chunk in chunks:
        await response.write(chunk)
    return response


def http_request(path, body, *headers):
    lines = [f"POST {path} HTTP/1.1", "Host: router", "Content-Type: application/json", *headers]
    return "\r\n".join([*lines, f"Content-Length: {len(body)}", "", ""]).encode() + body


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

    @contextlib.asynccontextmanager
    async def socket(self, sent=b""):
        """A bare connection to the router, which is cut at the end."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.service.port)
        try:
            writer.write(sent)
            yield reader, writer
        finally:
            writer.transport.abort()

    async def metric(self, name, **labels):
        """The sum of a metric's series that have these labels."""
        return (await read_metrics(self.admin_url)).total(name, **labels)

    async def settled(self):
        """Wait until nothing is open, then check that every count is back at exactly zero."""
        await until(lambda: not self.service.core.open)
        metrics = await read_metrics(self.admin_url)
        for name in ZERO_WHEN_IDLE:
            assert metrics.total(name) == 0, name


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
