import asyncio
import json

import pytest

from router.observe.metrics.verdicts import Verdict
from scorer.objectives import Objective
from scorer.settings import Settings
from tests.harness import (
    COMPLETIONS,
    DONE,
    TOKEN,
    Faulty,
    answering,
    hanging,
    http_request,
    open_stream,
    rig,
    until,
    words,
    writing,
)
from tests.router.gateway.test_picker import Call, picker

LOOSE = Settings(objective=Objective(600, 0, 600))
STREAM = json.dumps({"model": "m", "prompt": words(100, 0), "stream": True}).encode()


async def verdicts(router, ended=1, unit="requests", **labels):
    await router.shows("requests_total", ended)
    counts = {v: await router.metric(f"objective_{unit}_total", result=v, **labels) for v in Verdict}
    return {verdict: count for verdict, count in counts.items() if count}


def streaming(then):
    """A token, a moment later another, and then the given end."""

    async def fault(request, handler):
        response = await open_stream(request, TOKEN)
        await asyncio.sleep(0.02)
        await response.write(TOKEN)
        if then is None:
            await response.write(DONE)
        return response if then is None else await then(request, handler)

    return fault


@pytest.mark.parametrize(
    ("objective", "stream", "verdict"),
    [
        (LOOSE.objective, True, "met"),
        (Objective(0, 6000, 600), True, "met"),
        (Objective(0, 0, 600), True, "first_token"),
        (Objective(0, 0, 0), True, "first_token"),
        (Objective(600, 0, 0), True, "later_tokens"),
        (Objective(0, 0, 600), False, "met"),
        (Objective(0, 0, 0), False, "whole_reply"),
    ],
)
async def test_a_reply_is_judged_by_the_part_that_it_missed(objective, stream, verdict):
    async with rig(1, scheduler=Settings(objective=objective)) as router:
        await router.ask(stream=stream)
        assert await verdicts(router, tenant="others") == {verdict: 1}
        assert await verdicts(router, unit="tokens") == {verdict: pytest.approx(104, abs=8 * stream)}


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (answering(500), {"not_served": 1}),
        (answering(429), {"not_served": 1}),
        (streaming(writing(b"")), {"not_served": 1}),
        (answering(400), {}),
        (answering(401), {}),
        (answering(200, b"{}"), {}),
    ],
    ids=["failed", "busy", "cut", "bad request", "no key", "no usage"],
)
async def test_a_pods_failures_miss_and_a_clients_do_not_count(fault, expected):
    async with (
        rig([Faulty(fault)], scheduler=LOOSE) as router,
        router.socket(http_request(COMPLETIONS, STREAM)),
    ):
        assert await verdicts(router) == expected


async def test_only_generation_that_could_be_served_is_judged():
    async with rig(1, scheduler=LOOSE) as router:
        await router.post("/tokenize", prompt="a")
        await router.post("/v1/embeddings", input="a")
        await router.post("/nowhere")
        await router.ask(model="unknown")
        assert await verdicts(router, ended=4) == {}


@pytest.mark.parametrize(
    ("fault", "token_seconds", "verdict"),
    [(hanging, 600, "not_served"), (streaming(hanging), 600, "met"), (streaming(hanging), 0, "later_tokens")],
)
async def test_a_client_that_leaves_is_judged_by_what_it_had_got(fault, token_seconds, verdict):
    async with rig([Faulty(fault)], scheduler=Settings(objective=Objective(600, 0, token_seconds))) as router:
        async with router.socket(http_request(COMPLETIONS, STREAM)) as (reader, _):
            await (router.shows("pod_requests_total", 1) if fault is hanging else reader.readuntil(TOKEN))
        assert await verdicts(router) == {verdict: 1}


async def test_requests_that_wait_are_shown_and_those_turned_away_miss():
    async with rig(1, discovered=0, pod_wait=600, scheduler=Settings(max_waiting=1)) as router:
        async with router.socket(http_request(COMPLETIONS, STREAM)):
            await router.shows("class_waiting_requests", 1, **{"class": "default"})
            assert await router.metric("class_longest_wait_seconds") > 0
            assert (await router.ask()).status == 429
            [waiting] = (await router.admin("/status.json"))["waiting"]
            assert (waiting["class"], waiting["requests"]) == ("default", 1)
        assert await verdicts(router, ended=2) == {"not_served": 2}
        assert await verdicts(router, ended=2, unit="tokens") == {"not_served": pytest.approx(200, abs=20)}
        assert await router.metric("class_waiting_requests") == 0


async def test_the_status_weighs_requests_and_tokens():
    async with rig([Faulty()], scheduler=LOOSE) as router:
        assert (await router.admin("/status.json"))["attainment"]["of_requests"] is None
        await router.statuses(3)
        router.pods[0].fault = answering(501)
        await router.ask(prompt=words(936, "long"))
        await router.settled()
        status = await router.admin("/status.json")
    assert status["tenants"] == [{"class": "default", "tenant": "others"} | status["attainment"]]
    assert status["attainment"] == {
        "requests": 4,
        "of_requests": 0.75,
        "of_tokens": pytest.approx(0.25, abs=0.02),
        "missed": {"first_token": 0, "later_tokens": 0, "whole_reply": 0, "not_served": 1},
    }


async def test_the_picker_judges_the_replies_that_it_sees():
    async with picker(1, scheduler=LOOSE) as (router, channel, _):
        for status in ("200", "503"):
            call = Call(channel)
            await call.ask(body=STREAM)
            await call.body()
            await call.answer(status)
            await call.send(response_body={"body": TOKEN + DONE, "end_of_stream": True})
            await call.stream.read()
        assert await verdicts(router, ended=2) == {"met": 1, "not_served": 1}


CONFIG = """
classes:
  strict: {objective: {ttft: 0, ttft_per_1k: 0, token: 0}}
  batch: {background: true}
tenants:
  shop: {class: strict}
  lab: {class: batch}
  small: {requests_per_minute: 1}
"""


@pytest.fixture
def configured(tmp_path):
    (file := tmp_path / "config.yaml").write_text(CONFIG)
    return {"config_file": file, "tenant_header": "X-Tenant", "scheduler": LOOSE}


async def send_as(router, *tenants):
    for tenant in tenants:
        headers = {"X-Tenant": tenant, "Authorization": "Bearer hush"}
        await (
            await router.http.post(router.url + COMPLETIONS, json=json.loads(STREAM), headers=headers)
        ).read()
    await router.settled()


async def attained(router):
    rows = (await router.admin("/status.json"))["tenants"]
    return {(row["class"], row["tenant"]): (row["requests"], row["of_requests"]) for row in rows}


async def test_each_class_has_its_own_objective_and_only_configured_names_are_shown(configured):
    async with rig(1, **configured) as router:
        await send_as(router, "shop", "lab", "small", "small", "hush", "hush2")
        assert await router.metric("requests_total", outcome="rate_limited") == 1
        assert await attained(router) == {
            ("strict", "shop"): (1, 0),
            ("default", "small"): (1, 1),
            ("default", "others"): (2, 1),
        }
        assert await verdicts(router, ended=6, tenant="shop") == {"first_token": 1}
        newest_first = (await router.admin("/decisions"))["decisions"]
        assert (newest_first[-1]["class"], newest_first[-1]["tenant"]) == ("strict", "shop")
        for path in ("/metrics", "/status.json"):
            assert "hush" not in await (await router.http.get(router.admin_url + path)).text()


async def test_tenants_past_the_limit_are_counted_together(configured, monkeypatch):
    monkeypatch.setattr("router.observe.metrics.attainment.MOST_GROUPS", 2)
    async with rig(1, **configured) as router:
        await send_as(router, "shop", "small", "shop")
        assert await attained(router) == {("strict", "shop"): (2, 0), ("default", "_more"): (1, 1)}


async def test_the_status_forgets_old_requests_and_the_metrics_forget_removed_tenants(
    configured, monkeypatch
):
    monkeypatch.setattr("router.observe.insight._MARK_SECONDS", 0)
    async with rig(1, **configured) as router:
        await send_as(router, "shop", "anyone")
        await until(lambda: attained(router), lambda rows: not rows)
        assert await router.metric("objective_requests_total") == 2
        configured["config_file"].write_text("{}")
        await router.shows("objective_requests_total", 1)
