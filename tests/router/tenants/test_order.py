"""Who goes first, and who is refused, when the pods have no room."""

import asyncio

import pytest
from aiohttp import web

from router.config import MIB
from scorer.settings import Settings
from tests.backlog import BACKLOG, FROZEN, arrive, cold, jam, overtaken, shares_reviewed, thaw
from tests.harness import Faulty, rig, until, words
from tests.tenancy import bearer, config_file, keyed, send


@pytest.mark.parametrize(
    ("bulk", "urgent", "header"),
    [
        ({"priority": 10}, {"priority": 0}, {}),
        ({"service_tier": "flex"}, {}, {}),
        ({}, {"service_tier": "priority"}, {}),
        ({}, {"priority": 5}, {"X-Vllm-Priority": "-1"}),
    ],
)
async def test_a_long_urgent_prompt_passes_its_tenants_batch(bulk, urgent, header):
    async with rig(1, FROZEN) as router:
        sending = await jam(router, bearer("a"), **bulk)
        sending.append(await arrive(router, bearer("a") | header, user="marked", **cold(60_000), **urgent))
        assert set(await thaw(router, sending)) == {200}
        assert overtaken(router) >= BACKLOG // 2


async def test_a_flood_cannot_put_itself_ahead_of_another_tenant():
    async with rig(1, FROZEN) as router:
        # Shares go by the engine time given, so the flood has some seconds of it first.
        sending = [await arrive(router, bearer("flood"), **cold(120_000))]
        sending += await jam(router, bearer("flood"), priority=-1000, service_tier="priority")
        sending.append(await arrive(router, bearer("quiet"), user="marked", priority=1000))
        await shares_reviewed()
        assert set(await thaw(router, sending)) == {200}
        assert overtaken(router) >= BACKLOG // 2


@pytest.mark.parametrize("low", [{"priority": -1}, {"background": True}])
async def test_a_higher_class_goes_first(tmp_path, low):
    async with rig(1, FROZEN, config_file=config_file(tmp_path, classes={"low": low})) as router:
        sending = await jam(router, {"X-Prefix-Router-Class": "low"}, priority=-1000)
        sending.append(await arrive(router, {}, user="marked", **cold(60_000)))
        assert set(await thaw(router, sending)) == {200}
        assert overtaken(router) >= BACKLOG // 2


async def test_a_class_may_ask_for_a_429_after_a_time(tmp_path):
    path = config_file(
        tmp_path, classes={"hasty": {"priority": -1, "refuse_after": 0.2}}, tenants=keyed(a={})
    )
    async with rig(1, FROZEN, config_file=path, keep_alive_interval=0.05) as router:
        sending = await jam(router, bearer("a"), 3)
        refused = await send(router, bearer("a") | {"X-Prefix-Router-Class": "hasty"}, **cold())
        assert (refused.status, "Retry-After" in refused.headers) == (429, True)
        assert "class hasty" in await refused.text()
        assert set(await thaw(router, sending)) == {200}
        assert await router.metric("requests_total", outcome="expired") == 1


async def test_one_client_that_fills_the_line_is_the_one_refused():
    async with rig(1, FROZEN, scheduler=Settings(max_waiting=6)) as router:
        sending = await jam(router, bearer("flood"), 6)
        others = [asyncio.create_task(send(router, bearer("quiet"), **cold())) for _ in range(2)]
        await until(lambda: router.metric("requests_total", outcome="line_full"))
        statuses = await thaw(router, [*others, *sending])
        assert statuses[:2] == [200, 200] and set(statuses[2:]) == {200, 429}


async def test_a_full_buffer_takes_room_from_the_heaviest_in_the_line():
    padded = {"user": "x" * 200_000}
    async with rig(1, FROZEN, max_buffered_bytes=4 * MIB, max_body_bytes=MIB) as router:
        sending = []
        while await router.metric("buffered_bytes") < 3.4 * MIB:
            sending.append(await arrive(router, bearer("flood"), **padded))
        quiet = asyncio.create_task(send(router, bearer("quiet"), user="x" * 600_000))
        await until(lambda: router.metric("requests_total", outcome="buffer_full"))
        statuses = await thaw(router, [quiet, *sending])
        assert statuses[0] == 200 and 429 in statuses


async def test_tokenizing_does_not_wait_behind_chat():
    async with rig(1, FROZEN) as router:
        sending = await jam(router, {}, 3)
        async with asyncio.timeout(20):
            assert (await send(router, {}, "/tokenize", prompt=words(10_000, 1))).status == 200
        assert await router.metric("waiting_requests") > 0
        await thaw(router, sending)


async def test_embeddings_all_run_at_once():
    together = asyncio.Barrier(64)

    async def embed(request, handler):
        await together.wait()
        return web.json_response({"data": []})

    async with rig([Faulty(embed), Faulty(embed)]) as router:
        batches = (send(router, {}, "/v1/embeddings", input=["abc " * 10_000, str(n)]) for n in range(64))
        assert {reply.status for reply in await asyncio.gather(*batches)} == {200}
        assert await router.metric("wait_seconds_bucket", le="0.0") == 64
