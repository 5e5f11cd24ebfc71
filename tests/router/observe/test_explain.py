import asyncio

import pytest

from router.observe import decisions
from sim.pod import Pod, PodConfig
from tests.command import command
from tests.harness import INSTANT, Faulty, answering, hanging, rig, words
from tests.valkey import free_port

PROMPT = words(500, "explained")


async def explain(router, request_id, *flags):
    return await asyncio.to_thread(command, "explain", request_id, "--admin-url", router.admin_url, *flags)


async def test_it_shows_each_candidate_and_what_the_engine_reported():
    async with rig([Pod(INSTANT), Pod(INSTANT), Pod(PodConfig(model="other"))]) as router:
        await router.post("/v1/completions", prompt=PROMPT)
        reply = await router.post("/v1/completions", prompt=PROMPT + " and more")
        request_id, pod = reply.headers["X-Request-Id"], reply.headers["X-Prefix-Router-Pod"]
        decision = (await explain(router, request_id, "--json")).json
        text = (await explain(router, "cmpl-" + request_id)).out
    assert decision["reported"] == {"prompt_tokens": 502, "cached_tokens": 496, "output_tokens": 4}
    (attempt,) = decision["attempts"]
    chosen, other = attempt["candidates"]
    assert chosen["pod"] == attempt["pod"] == pod
    assert chosen["matched_tokens"] == pytest.approx(496, abs=16)
    assert other["matched_tokens"] == 0
    assert other["cost_seconds"] == pytest.approx(sum(other["cost_parts"].values()))
    assert "misses" in chosen["cost_parts"] and "misses" in text
    assert chosen["cost_seconds"] == pytest.approx(sum(chosen["cost_parts"].values()))
    assert "Class: default. Tenant: others" in text
    assert [each["reason"] for each in attempt["excluded"]] == ["does not serve the model"]
    assert f"* {pod}" in text
    assert "502 prompt, 496 cached, 4 output" in text


async def test_it_shows_retries():
    async with rig([Faulty(answering(500)), Faulty(answering(500))]) as router:
        reply = await router.post("/v1/completions", prompt=PROMPT)
        decision = (await explain(router, reply.headers["X-Request-Id"], "--json")).json
    first, second = decision["attempts"][:2]
    assert decision["outcome"] == "pod_error"
    assert decision["retries"] == 1
    assert second["excluded"] == [{"pod": first["pod"], "reason": "already tried"}]


async def test_it_explains_a_request_that_is_still_open_and_one_that_was_refused():
    async with rig([Faulty(hanging)]) as router:
        headers = {"X-Request-Id": "a:b.c"}
        url = router.url + "/v1/completions"
        request = asyncio.ensure_future(router.http.post(url, json={"prompt": PROMPT}, headers=headers))
        await router.shows("pod_requests_in_flight", 1)
        assert "Request a:b.c: open" in (await explain(router, "a:b.c")).out
        request.cancel()
        refused = await router.post("/v1/completions", prompt="x", model="unknown")
        assert "not sent to any pod" in (await explain(router, refused.headers["X-Request-Id"])).out


async def test_old_decisions_are_forgotten(monkeypatch):
    monkeypatch.setattr(decisions, "MOST_BYTES", 10_000)
    async with rig(1) as router:
        ids = [
            (await router.post("/v1/completions", prompt=PROMPT)).headers["X-Request-Id"] for _ in range(9)
        ]
        assert (await explain(router, ids[-1])).status == 0
        forgotten = await explain(router, ids[0])
        listed = await (await router.http.get(router.admin_url + "/decisions?limit=2")).json()
        assert (await router.http.get(router.admin_url + "/decisions?limit=-1")).status == 400
    assert forgotten.status == 1
    assert "no such request" in forgotten.err
    assert [each["id"] for each in listed["decisions"]] == ids[:-3:-1]


async def test_a_wrong_address_gives_one_clear_line():
    async with rig(1) as router:
        wrong_port = await asyncio.to_thread(command, "explain", "x", "--admin-url", router.url)
    nobody = command("explain", "x", "--admin-port", free_port())
    assert "is not a router's admin port" in wrong_port.err
    assert "no router answers" in nobody.err
    assert (nobody.status, nobody.out, nobody.err.count("\n")) == (1, "", 1)
