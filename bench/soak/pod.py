"""A simulated pod that takes on each fault that is named to it through a pipe.

It always answers 500 to a body with CURSED in it, and dies under one with POISON.
"""

import asyncio
import os

import uvloop

from sim.pod import PodConfig
from tests.harness import SLEEPING, Faulty, answering, close_port, hanging, open_stream, rewriting

CURSED, POISON = "a cursed prompt", "a poisoned prompt"
PROBES = ("/health", "/metrics", "/v1/models")


async def usual(request, handler):
    body = await request.read()
    if POISON.encode() in body:
        os._exit(1)
    return await (answering(500)(request, handler) if CURSED.encode() in body else handler(request))


async def fails_when_queued(request, handler):
    response = await open_stream(request, b": keep-alive\n\n")
    await asyncio.sleep(0.1)
    await response.write(b'data: {"error": {"code": 500}}\n\ndata: [DONE]\n\n')
    return response


async def misreports(request, handler):
    if b'"stream":true' in await request.read():
        return await usual(request, handler)
    return await rewriting((b'_tokens":', b'_tokens":99999'))(request, lambda _: usual(request, handler))


FAULTS = {
    "asleep": (hanging, {"/metrics": rewriting(SLEEPING)}),
    "not an engine": (answering(404), dict.fromkeys(PROBES, answering(404))),
    "failing after comments": (fails_when_queued, {}),
    "misreporting": (misreports, {"/metrics": rewriting((b".0\n", b"999999.0\n"))}),
    "silent on SIGTERM": (hanging, {}),
}


async def serve(port, orders):
    async with Faulty(usual, PodConfig(time_scale=0.2, blocks=4000), port=port, record=False) as pod:
        orders.send(pod.url)
        while name := await asyncio.to_thread(orders.recv):
            pod.fault, pod.faults = FAULTS.get(name, (usual, {}))
            if name == "silent on SIGTERM":
                await asyncio.sleep(0.5)
                await close_port(pod)


def run(port, orders):
    uvloop.run(serve(port, orders))
