"""Rate limits, on a clock that the test moves."""

import pytest

from router.tenants import directory, limits
from tests.harness import Faulty, answering, rig, words
from tests.tenancy import bearer, config_file, keyed, send

A = bearer("a")


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(limits, "monotonic", lambda: now[0])
    return now


async def waits_as_told(router, clock, **fields):
    """Gives the Retry-After, having checked that it is neither too short nor too long."""
    seconds = int((await send(router, A, **fields)).headers["Retry-After"])
    clock[0] += seconds - 1
    assert (await send(router, A, **fields)).status == 429
    clock[0] += 1
    assert (await send(router, A, **fields)).status == 200
    return seconds


async def test_requests_past_the_limit_are_told_when_to_return(tmp_path, clock):
    path = config_file(tmp_path, tenants=keyed(a={"requests_per_minute": 3}, b={}))
    async with rig(1, config_file=path) as router:
        assert [(await send(router, A)).status for _ in range(4)] == [200, 200, 200, 429]
        assert (await send(router, bearer("b"))).status == 200
        refused = await (await send(router, A, "/v1/messages")).json()
        assert (
            refused["error"]["type"] == "rate_limit_error"
            and "3 requests a minute" in refused["error"]["message"]
        )
        assert await waits_as_told(router, clock) == 20
        assert await router.metric("requests_total", outcome="rate_limited") == 4


@pytest.mark.parametrize("stream", [False, True])
async def test_output_counts_too_and_may_overdraw(tmp_path, clock, stream):
    async with rig(
        1, config_file=config_file(tmp_path, tenants=keyed(a={"tokens_per_minute": 600}))
    ) as router:
        assert (await send(router, A, max_tokens=700, ignore_eos=True, stream=stream)).status == 200
        await router.settled()
        assert (await send(router, A, "/tokenize", prompt="hi")).status == 200
        # 900 are used, and 200 more must fit in 600, at 10 a second.
        assert await waits_as_told(router, clock) in (50, 51)


async def test_a_prompt_over_a_minutes_worth_passes_alone_and_a_refused_one_is_free(tmp_path, clock):
    pod, long = Faulty(answering(400)), words(1000, 1)
    async with rig(
        [pod], config_file=config_file(tmp_path, tenants=keyed(a={"tokens_per_minute": 600}))
    ) as router:
        assert (await send(router, A, prompt=long)).status == 400
        pod.fault = None
        assert [(await send(router, A, prompt=long)).status for _ in range(2)] == [200, 429]


async def test_a_reload_keeps_the_count_and_takes_the_new_limit(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(directory, "POLL_SECONDS", 0.01)
    async with rig(
        1, config_file=config_file(tmp_path, tenants=keyed(a={"requests_per_minute": 1}))
    ) as router:
        assert [(await send(router, A)).status for _ in range(2)] == [200, 429]
        config_file(tmp_path, tenants=keyed(a={"requests_per_minute": 2}))
        await router.shows("config_reloads_total", 1)
        assert [(await send(router, A)).status for _ in range(2)] == [200, 429]
