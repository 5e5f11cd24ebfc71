"""Routers that share a real Valkey or Redis, in front of simulated pods."""

import asyncio
import contextlib
import random
import signal

import aiohttp
import pytest

from router.cli.launch import launch_router
from router.replicas import follower, peers, stream
from router.replicas.events import Checkpoint, Placed, decode
from scorer.classes import Tenant
from scorer.errors import UserError
from scorer.settings import Settings
from sim.pod import Pod, PodConfig
from tests.backlog import BACKLOG, FROZEN, arrive, jam, overtaken, shares_reviewed, thaw
from tests.conversations import Conversation
from tests.harness import INSTANT, router_for, until, words
from tests.tenancy import bearer, config_file, keyed, send

KEY = "prefix-router:v2:pool"


@pytest.fixture
async def stack(valkey):
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
async def pods(stack):
    config = PodConfig(time_scale=0, store_responses=True)
    return [await stack.enter_async_context(Pod(config, port=0)) for _ in range(4)]


@pytest.fixture
def replica(stack, valkey, pods):
    async def start(**config):
        config = {"redis": valkey.url, "pool_name": "pool"} | config
        return await stack.enter_async_context(router_for(pods, **config))

    return start


async def engines(router):
    return (await router.admin("/status.json"))["pods"]


async def loads(router):
    return [engine["in_flight"] for engine in await engines(router)]


async def cached(router):
    return sum(engine["ledger_fill"] * engine["ledger_tokens"] for engine in await engines(router))


async def logged(valkey):
    entries = await valkey.call("XRANGE", (await valkey.call("KEYS", "*"))[0], "-", "+")
    return [event for _, fields in entries for batch in fields.values() for event in decode(batch)]


def hold(pods, time_scale=1e6):
    for pod in pods:
        pod.engines[0].time_scale = time_scale


async def agree(*routers):
    async def close():
        """Token counts are partly each replica's own estimates."""
        amounts = [await cached(router) for router in routers]
        return max(amounts) - min(amounts) < 300 + max(amounts) / 20 and not any(
            [any(await loads(each)) for each in routers]
        )

    await until(close)


async def begin(router, seeds):
    conversations = [Conversation(seed) for seed in seeds]
    for conversation in conversations:
        await conversation.turn(router.http, router.url)
    return conversations


async def all_remembered(router, conversations):
    for conversation in reversed(conversations):
        await conversation.turn(router.http, router.url)
    return all(conversation.remembered for conversation in conversations)


async def test_turns_dealt_at_random_find_their_pod(replica):
    routers, deal = [await replica() for _ in range(3)], random.Random(1)
    conversations = [Conversation(seed) for seed in range(12)]
    for turn in range(4):
        for conversation in conversations:
            router = deal.choice(routers)
            await conversation.turn(router.http, router.url, stream=deal.random() < 0.5)
            assert not turn or conversation.remembered
        # Ledgers may differ a little: a scrape that overtakes an event takes its request for a foreign one.
        for router in routers:
            await router.shows("pod_requests_total", (turn + 1) * len(conversations))
            await router.shows("pod_requests_in_flight", 0)
    for router in routers:
        assert await router.metric("replica_peers") == 2
        assert await router.metric("pod_ledger_pinned_tokens") == 0


async def test_load_is_shared_even_with_a_replica_that_starts_later(replica, pods):
    first = await replica()
    hold(pods)
    asked = [asyncio.create_task(first.post("/v1/completions", prompt=words(50, n))) for n in range(3)]
    await first.shows("pod_requests_in_flight", 3)
    second = await replica()
    await second.shows("pod_requests_in_flight", 3)
    assert await loads(second) == await loads(first)
    asked[0].cancel()
    await second.shows("pod_requests_in_flight", 2)
    hold(pods, 0)
    await asyncio.gather(*asked[1:])
    await second.shows("pod_requests_in_flight", 0)


async def test_a_request_waits_for_another_replicas_prefill(valkey, pods, stack):
    first, second = [
        await stack.enter_async_context(router_for(pods[:1], redis=valkey.url)) for _ in range(2)
    ]
    hold(pods)
    long = asyncio.create_task(first.post("/v1/completions", prompt=words(60_000, 1), stream=True))
    await second.shows("pod_requests_in_flight", 1)
    short = asyncio.create_task(second.post("/v1/completions", prompt=words(2000, 2), stream=True))
    await second.shows("waiting_requests", 1)
    assert await first.metric("waiting_requests") == 0
    hold(pods, 0)
    assert [response.status for response in await asyncio.gather(long, short)] == [200, 200]


async def test_a_stored_response_is_found_from_any_replica(replica):
    first, second = await replica(), await replica()
    made = [await first.post("/v1/responses", input=words(50, n), max_output_tokens=4) for n in range(8)]
    await agree(first, second)
    for router in (second, await replica()):
        for response in made:
            stored = (await response.json())["id"]
            async with router.http.get(f"{router.url}/v1/responses/{stored}") as fetched:
                assert (fetched.status, router.pod_of(fetched)) == (200, first.pod_of(response))


async def test_redis_holds_no_text_salt_or_response_id(replica, valkey):
    router = await replica()
    response = await router.post("/v1/responses", input="my secret plan " * 99, cache_salt="pepper")
    await agree(router, await replica())
    assert await valkey.call("KEYS", "*") == [KEY.encode()]
    assert 0 < await valkey.call("TTL", KEY) <= 3600
    held = b"".join(
        batch for _, fields in await valkey.call("XRANGE", KEY, "-", "+") for batch in fields.values()
    )
    assert b"127.0.0.1" in held
    for secret in ("secret", "pepper", (await response.json())["id"].removeprefix("resp_")):
        assert secret.encode() not in held


async def test_a_lone_replica_remembers_across_a_restart(valkey, pods, replica):
    async with router_for(pods, redis=valkey.url, pool_name="pool") as router:
        conversations = await begin(router, range(12))
    assert await all_remembered(await replica(), conversations)


async def test_checkpoints_bound_the_log_and_lose_nothing(replica, valkey, monkeypatch):
    monkeypatch.setattr(follower, "CHECKPOINT_EVENTS", 20)
    monkeypatch.setattr(follower, "TRIM_DELAY_SECONDS", 0.2)
    first, second = await replica(), await replica()
    conversations = await begin(first, range(12))
    response = await second.post("/v1/responses", input="hello", max_output_tokens=4)
    newest = (await valkey.call("XREVRANGE", KEY, "+", "-", "COUNT", 1))[0][0]
    async with asyncio.timeout(20):
        while await valkey.call("XRANGE", KEY, "-", newest):
            await begin(second, ["filler"])
    assert any(isinstance(event, Checkpoint) for event in await logged(valkey))
    third = await replica()
    for _ in range(4):
        fetched = await third.http.get(f"{third.url}/v1/responses/{(await response.json())['id']}")
        assert fetched.status == 200
    assert await all_remembered(third, conversations)


@pytest.mark.parametrize("fault", ["killed", "frozen", "flushed", "full"])
async def test_routing_goes_on_without_redis_and_heals(replica, valkey, monkeypatch, fault):
    monkeypatch.setattr(stream, "TIMEOUT_SECONDS", 1.2 if fault == "frozen" else 3)
    first, second = await replica(), await replica()
    conversations = await begin(first, range(4))
    if fault == "killed":
        await valkey.kill()
    elif fault == "frozen":
        valkey.process.send_signal(signal.SIGSTOP)
    else:
        await valkey.call(*{"flushed": ["FLUSHALL"], "full": ["CONFIG", "SET", "maxmemory", 1]}[fault])
    conversations += await begin(first, range(4, 8)) + await begin(second, range(8, 12))
    if fault != "flushed":
        await first.shows("redis_up", 0)
        await second.shows("redis_up", 0)
    assert await first.unready() is None
    if fault == "killed":
        await valkey.start()
    elif fault == "frozen":
        valkey.process.send_signal(signal.SIGCONT)
    else:
        await valkey.call("CONFIG", "SET", "maxmemory", 0)
    for router in (first, second):
        await router.shows("replica_peers", 1)
        await until(lambda router=router: cached(router), lambda tokens: tokens > 12 * 600)
    for router in (first, second, await replica()):
        await agree(first, second, router)
        assert await all_remembered(router, conversations)
        assert await router.metric("pod_cache_wipes_total") == 0


async def test_a_replica_that_starts_before_redis_joins_later(replica, valkey):
    await valkey.kill()
    early = await replica()
    assert await early.unready() is None
    conversations = await begin(early, range(6))
    await valkey.start()
    late = await replica()
    await agree(early, late)
    assert await all_remembered(late, conversations)


async def test_a_killed_replicas_requests_expire(replica, valkey, pods, monkeypatch):
    monkeypatch.setattr(peers, "SILENCE_SECONDS", 2)
    survivor = await replica()
    async with launch_router(
        [pod.url for pod in pods], f"--redis={valkey.url}", "--pool-name=pool"
    ) as doomed:
        hold(pods)
        body = {"model": "m", "prompt": "hello"}
        asked = asyncio.ensure_future(survivor.http.post(f"{doomed.url}/v1/completions", json=body))
        await survivor.shows("pod_requests_in_flight", 1)
        doomed.process.kill()
    with pytest.raises(aiohttp.ClientError):
        await asked
    await survivor.shows("pod_requests_in_flight", 0)
    assert await survivor.metric("replica_peers") == 0
    assert await survivor.metric("pod_ledger_pinned_tokens") == 0


async def test_what_a_pod_held_before_it_restarted_is_not_caught_up_on(valkey, stack):
    async with Pod(INSTANT, port=0) as pod, router_for([pod], redis=valkey.url) as router:
        await begin(router, [1])
    await asyncio.sleep(0.05)
    again = await stack.enter_async_context(Pod(INSTANT, port=pod.port))
    assert await cached(await stack.enter_async_context(router_for([again], redis=valkey.url))) == 0


async def test_two_pools_share_one_redis(replica, valkey, pods, stack):
    ours, twin = await replica(pool_name=None), await replica(pool_name=None)
    named = await replica(pool_name="other")
    smaller = await stack.enter_async_context(router_for(pods[:3], redis=valkey.url))
    await begin(ours, range(4))
    await agree(ours, twin)
    assert [await each.metric("pod_requests_total") > 0 for each in (twin, named, smaller)] == [
        True,
        False,
        False,
    ]
    assert len(await valkey.call("KEYS", "*")) == 3


async def test_a_pod_that_was_discovered_late_is_filled_in(replica, valkey, pods, stack):
    first = await replica()
    slow = await stack.enter_async_context(router_for(pods, 1, redis=valkey.url, pool_name="pool"))
    conversations = await begin(first, range(8))
    await slow.shows("pod_requests_total", (await engines(first))[0]["requests"])
    await slow.discover(pods)
    await agree(first, slow)
    assert await all_remembered(slow, conversations)


async def test_an_unreadable_entry_is_skipped(replica, valkey):
    first, second = await replica(), await replica()
    await valkey.call("XADD", KEY, "*", "someone", "something else")
    conversations = await begin(first, range(3))
    await agree(first, second)
    assert await all_remembered(second, conversations)
    assert await second.metric("replica_resyncs_total") == 0


async def test_a_wrong_password_is_named_and_not_shown(replica, valkey):
    await valkey.call("CONFIG", "SET", "requirepass", "right")
    with pytest.raises(UserError, match="password in --redis") as refused:
        await replica(redis=valkey.url.replace("//", "//:hunter2@"))
    assert "hunter2" not in str(refused.value)
    router = await replica(redis=valkey.url.replace("//", "//:right@"))
    assert await router.metric("redis_up") == 1


@pytest.mark.parametrize(
    "url", ["http://127.0.0.1", "redis://:hunter2@127.0.0.1:port", "redis://127.0.0.1?x=1"]
)
async def test_a_bad_url_is_refused(url):
    async with Pod(INSTANT, port=0) as pod:
        with pytest.raises(UserError, match="--redis takes") as refused:
            async with router_for([pod], redis=url):
                pass
    assert "hunter2" not in str(refused.value)


async def test_replicas_share_owners_and_rate_limits_but_no_key(replica, valkey, tmp_path):
    classes = {"gold": {"priority": 1, "objective": {"ttft": 2}}}
    tenants = keyed(a={"class": "gold", "weight": 3, "requests_per_minute": 1, "cache_salt": "pepper"}, b={})
    path = config_file(tmp_path, classes=classes, tenants=tenants, require_keys=False)
    first, second = await replica(config_file=path), await replica(config_file=path)
    stored = (await (await send(first, bearer("a"), "/v1/responses")).json())["id"]
    for router in (second, await replica(config_file=path)):
        await router.shows("pod_requests_total", await first.metric("pod_requests_total"))
        url = f"{router.url}/v1/responses/{stored}"
        assert [(await router.http.get(url, headers=bearer(name))).status for name in "ab"] == [200, 404]
        assert (await send(router, bearer("a"))).status == 429
    await send(first, bearer("stranger"))
    events = await until(lambda: logged(valkey), lambda events: "id='#" in repr(events))
    placed = next(event for event in events if isinstance(event, Placed))
    assert (placed.tenant, placed.service_class.objective.ttft, placed.generates) == (Tenant("a", 3), 2, True)
    assert "key-of" not in repr(events) and "pepper" not in repr(events)


async def test_a_tenants_use_on_one_replica_counts_on_another(valkey, stack):
    pods = [await stack.enter_async_context(Pod(FROZEN, port=0))]
    first, second = [
        await stack.enter_async_context(router_for(pods, redis=valkey.url, scheduler=settings))
        for settings in (Settings(max_wait=0), Settings())
    ]
    sending = [await arrive(first, bearer("greedy")) for _ in range(6)]
    await second.shows("pod_requests_total", 6)
    # The second replica has sent nothing for either, and would take them as they came.
    sending += await jam(second, bearer("greedy"))
    sending.append(await arrive(second, bearer("modest"), user="marked"))
    await shares_reviewed()
    assert set(await thaw(second, sending)) == {200}
    assert overtaken(second) >= BACKLOG // 2
