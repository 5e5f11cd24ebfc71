"""Requests that wait in the router."""

import asyncio
import json

import aiohttp
import pytest

from router.cli.launch import Samples, read_metrics
from router.config import Config
from router.service import Service
from scorer.settings import Settings
from sim.engine import Profile
from sim.pod import Pod, PodConfig
from tests.harness import Faulty, Rig, http_request, rig, until, words

PATH = "/v1/completions"
FROZEN = PodConfig(time_scale=10_000)


def cold(number, tokens=60_000):
    """About four seconds of prefill."""
    return {"prompt": words(9, number) + " abc" * tokens, "stream": True}


async def fill_line(router):
    """Sends cold prompts until one has to wait."""
    sending, metrics = [], Samples("")
    while not metrics.total("waiting_requests"):
        sending.append(asyncio.create_task(router.post(PATH, **cold(len(sending)))))
        metrics = await until(
            lambda: read_metrics(router.admin_url),
            lambda seen: seen.total("waiting_requests") + seen.total("pod_requests_total") == len(sending),
        )
    return sending


def thaw(pod):
    pod.engines[0].time_scale = 0


async def test_a_client_that_hangs_up_while_waiting_reaches_no_pod():
    async with rig(1, FROZEN) as router:
        sending = await fill_line(router)
        request = http_request(PATH, json.dumps(cold("leaves")).encode(), "X-Request-Id: leaves")
        async with router.socket(request):
            await router.shows("waiting_requests", 2)
        await until(lambda: router.metric("waiting_requests"), lambda count: count < 2, seconds=1)
        thaw(router.pods[0])
        assert {(await reply).status for reply in sending} == {200}
        assert "leaves" not in [got.headers["X-Request-Id"] for got in router.pods[0].received]
        await router.settled()


async def test_a_full_line_refuses_with_a_429():
    async with rig(1, FROZEN, scheduler=Settings(max_waiting=1)) as router:
        sending = await fill_line(router)
        refused = await router.post(PATH, **cold("one more"))
        assert (refused.status, "Retry-After" in refused.headers) == (429, True)
        thaw(router.pods[0])
        await asyncio.gather(*sending)
        await router.settled()


async def test_a_waiting_request_gets_a_503_when_the_last_pod_stays_away():
    async with rig(1, FROZEN, discovered=1, pod_wait=0.1) as router:
        *running, waiting = await fill_line(router)
        await router.discover([])
        assert (await waiting).status == 503
        thaw(router.pods[0])
        assert {(await reply).status for reply in running} == {200}
        await router.settled()


async def test_a_waiting_stream_outlasts_the_timeouts_and_gets_comments():
    timeouts = dict.fromkeys(("client_timeout", "idle_timeout", "reply_timeout"), 1)
    async with rig(1, discovered=0, keep_alive_interval=0.3, pod_wait=60, **timeouts) as router:
        stream = await router.http.post(router.url + PATH, json=cold("patient", 9) | {"max_tokens": 4})
        assert stream.content_type == "text/event-stream"
        for _ in range(6):
            assert await stream.content.readuntil(b"\n\n") == b": waiting\n\n"
        await router.discover(router.pods)
        assert (await stream.text()).count("data:") == 5
        await router.settled()


async def test_a_refusal_after_a_comment_is_the_streams_last_event():
    async with rig(1, discovered=0, keep_alive_interval=0.01, pod_wait=0.5) as router:
        stream, whole = await asyncio.gather(router.ask(stream=True), router.ask())
        assert (stream.status, whole.status) == (200, 503)
        assert json.loads((await stream.text()).rpartition("data: ")[2])["error"]["code"] == 503


@pytest.mark.parametrize(("seconds", "status"), [(60, 200), (0, 503)])
async def test_a_drain_serves_those_that_wait_or_tells_them_to_retry(seconds, status):
    async with Pod(FROZEN, port=0) as pod, aiohttp.ClientSession() as http:
        config = Config(endpoints=(pod.url,), port=0, admin_port=0, shutdown_timeout=seconds)
        async with Service(config).running() as service:
            *running, waiting = await fill_line(Rig(service.port, service.admin_port, [pod], http, None))
            draining = asyncio.create_task(service.drain(0))
            await asyncio.wait([draining], timeout=0.2)
            thaw(pod)
            assert (await waiting).status == status
            await asyncio.gather(draining, *running)


async def test_a_pod_with_few_seats_gets_each_request_once_and_the_rest_wait_in_the_router():
    pod = Faulty(config=PodConfig(time_scale=5, profile=Profile(max_running=4)))
    seen = []

    async def counting(request, handler):
        seen.append(request)
        return await handler(request)

    def send(count):
        bodies = [
            {"prompt": words(20, len(sending) + n), "stream": True, "max_tokens": 500} for n in range(count)
        ]
        sending.extend(asyncio.create_task(router.post(PATH, **body)) for body in bodies)

    pod.fault, sending, engine = counting, [], pod.engines[0]
    async with rig([pod]) as router:
        send(6)
        await router.shows("pod_seats", 4)
        send(15)
        await router.shows("waiting_requests", 15)
        engine.time_scale = 0
        assert {reply.status for reply in await asyncio.gather(*sending)} == {200}
        assert len(seen) == 21
