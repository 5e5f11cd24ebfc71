"""Who is refused while no pod is ready, and the router's limits are reached."""

import asyncio

from router.config import MIB
from scorer.settings import Settings
from tests.harness import COMPLETIONS, http_request, rig
from tests.tenancy import bearer, send


async def join(router, headers, **fields):
    """Sends a request, and returns once it waits."""
    before = await router.metric("waiting_requests")
    sending = asyncio.create_task(send(router, headers, **fields))
    await router.shows("waiting_requests", before + 1)
    return sending


async def test_a_full_lobby_refuses_the_heaviest_tenants_newest():
    async with rig(1, discovered=0, pod_wait=60, scheduler=Settings(max_waiting=3)) as router:
        *older, newest = [await join(router, bearer("heavy")) for _ in range(3)]
        light = asyncio.create_task(send(router, bearer("light")))
        assert ((await newest).status, (await newest).headers["Retry-After"]) == (429, "5")
        assert (await send(router, bearer("heavy"))).status == 429
        await router.discover(router.pods)
        assert [(await reply).status for reply in (*older, light)] == [200] * 3
        await router.settled()


async def test_one_key_is_one_tenant_however_it_is_spelled():
    async with rig(1, discovered=0, pod_wait=60, scheduler=Settings(max_waiting=3)) as router:
        waiting = [await join(router, {"Authorization": "Bearer k"}) for _ in range(3)]
        for spelled in (
            ["Authorization: bEARER k"],
            ["x-api-key: k"],
            ["Authorization: Bearer k", "x-api-key: invented"],
            ["Authorization: Bearer k", "Authorization: Bearer invented"],
            ["Authorization: Bearer k", "x-llm-d-inference-fairness-id: invented"],
        ):
            async with router.socket(http_request(COMPLETIONS, b'{"prompt": "hi"}', *spelled)) as (reader, _):
                assert b" 429 " in await asyncio.wait_for(reader.readline(), 20)
        await router.discover(router.pods)
        assert {(await reply).status for reply in waiting} == {200}


async def test_a_full_buffer_refuses_the_heaviest_tenant_first():
    limits = {"max_buffered_bytes": MIB, "max_body_bytes": MIB, "tenant_header": "X-Tenant"}
    heavy, padding = {"X-Tenant": "heavy"}, "x" * 220_000
    async with rig(1, discovered=0, pod_wait=60, **limits) as router:
        *older, newest = [await join(router, heavy, user=padding) for _ in range(4)]
        assert (await send(router, heavy, user=padding)).status == 429
        light = asyncio.create_task(send(router, {"X-Tenant": "light"}, user=padding))
        assert "--max-buffered-mib" in await (await newest).text()
        await router.discover(router.pods)
        assert [(await reply).status for reply in (*older, light)] == [200] * 4
        await router.settled()
