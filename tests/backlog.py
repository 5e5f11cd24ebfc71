"""Fills a router's waiting line, and then lets it run."""

import asyncio
import itertools
import json

from router.cli.launch import read_metrics
from sim.pod import PodConfig
from tests.harness import until, words
from tests.tenancy import send

FROZEN = PodConfig(time_scale=10_000)
BACKLOG = 12
_NUMBERS = itertools.count()


def cold(tokens=30_000):
    return {"prompt": words(9, next(_NUMBERS)) + " abc" * tokens, "stream": True}


async def arrive(router, headers, **fields):
    """Sends a cold prompt, and returns once it waits or has gone to a pod."""

    async def taken():
        metrics = await read_metrics(router.admin_url)
        return metrics.total("waiting_requests") + metrics.total("pod_requests_total")

    before = await taken()
    sending = asyncio.create_task(send(router, headers, **cold() | fields))
    await until(taken, lambda count: count > before)
    return sending


async def jam(router, headers, waiting=BACKLOG, **fields):
    sending = []
    while await router.metric("waiting_requests") < waiting:
        sending.append(await arrive(router, headers, **fields))
    return sending


async def shares_reviewed():
    """Tenants are ranked once a second."""
    await asyncio.sleep(2)


async def thaw(router, sending):
    """The pods run quickly, but still one prompt after another. Gives the statuses."""
    for pod in router.pods:
        pod.engines[0].time_scale = 0.02
    replies = await asyncio.gather(*sending)
    await router.settled()
    return [reply.status for reply in replies]


def overtaken(router):
    """How many requests reached their pod after the one marked."""
    for pod in router.pods:
        marks = [json.loads(each.body).get("user") for each in pod.received]
        if "marked" in marks:
            return marks[::-1].index("marked")
    raise AssertionError("it reached no pod")
