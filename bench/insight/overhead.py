"""The CPU time that the breakdown and the decisions add to a request, and the memory that they keep."""

import asyncio
import gc
import tracemalloc
from random import Random
from time import thread_time

from yarl import URL

from router.config import Config
from router.events import Events
from router.http.headers import Headers
from router.http.memory import Body
from router.observe.insight import Insight
from router.pool.pod import Endpoint
from router.request.core import Core
from router.request.exchange import Exchange, RequestArrived, RequestEnded

_REQUESTS = 6000
_REPLY = b'{"usage":{"prompt_tokens":%d,"completion_tokens":9,"prompt_tokens_details":{"cached_tokens":%d}}}'


async def _run(pods, size, traced):
    core, random, spent = Core(Config()), Random(0), 0.0
    core.pool.update(Endpoint(URL(f"http://127.0.0.1:{port + 1}")) for port in range(pods))
    # Stops the probes before any has run.
    await core.pool.close()
    core.events = Events()
    for pod in core.pool.pods.values():
        pod.checked("", 0.0)
    # The listeners get their events by hand, so that they can be timed.
    listeners = core.events
    insight, core.events = Insight(core), Events()
    shared = [random.randbytes(size // 4).hex().encode() for _ in range(50)]
    if traced:
        tracemalloc.start()
    for _ in range(_REQUESTS):
        exchange = Exchange(core, Body(core.memory, Headers([]), 0, 0))
        body = b'{"prompt":"%b%b"}' % (random.choice(shared), random.randbytes(size // 4).hex().encode())
        await exchange.read(None, "", body)
        await exchange.place()
        exchange.take_head(200, "application/json")
        exchange.feed(_REPLY % (size // 4, exchange.tickets[0].predicted_tokens))
        exchange.complete()
        exchange.close()
        listeners.publish(RequestArrived(exchange))
        first = thread_time()
        second = thread_time()
        listeners.publish(RequestEnded(exchange))
        spent += thread_time() - second - (second - first)
    assert insight.total().tokens.cached
    held = tracemalloc.get_traced_memory()[0]
    core.registry.unregister(insight)
    del insight, listeners
    gc.collect()
    held -= tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return held if traced else spent / _REQUESTS


def rows():
    yield "Pods", "Prompt", "CPU a request", "Memory held"
    for pods, size in ((4, 2000), (8, 48_000), (8, 400_000), (256, 2000)):
        seconds, held = (asyncio.run(_run(pods, size, traced)) for traced in (False, True))
        yield pods, f"{size // 1000} KB", f"{seconds * 1e6:.1f} µs", f"{held / 2**20:.0f} MiB"
