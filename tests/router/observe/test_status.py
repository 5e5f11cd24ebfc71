import asyncio
import math
from dataclasses import replace

import pytest

from scorer.settings import Settings
from tests.harness import INSTANT, Faulty, rewriting, rig, words

COMPLETIONS = "/v1/completions"
SMALL = replace(INSTANT, blocks=101)


async def status(router):
    async with router.http.get(router.admin_url + "/status.json") as response:
        return await response.json()


async def send(router, *seeds, tokens=1000, **fields):
    for seed in seeds:
        assert (await router.post(COMPLETIONS, prompt=words(tokens, seed), **fields)).status == 200


async def test_the_fates_add_up_to_what_the_pods_counted():
    async with rig(2) as router:
        await send(router, "a", "b", "a", "b", "a")
        await send(router, "c", tokens=10)
        await router.post("/tokenize", prompt="not a generation")
        await router.post(COMPLETIONS, prompt=words(50, "refused"), model="other")
        stats = [pod.engines[0].stats() for pod in router.pods]
        assert await router.metric("prompt_tokens_total") == sum(each.queries for each in stats) == 5010
        assert await router.metric("prompt_tokens_total", fate="cached") == sum(each.hits for each in stats)
        assert await router.metric("prompt_tokens_total", fate="new") == pytest.approx(2000, abs=24)
        assert await router.metric("advice") == await router.metric("advice", action="nothing") == 1


async def test_evicted_tokens_ask_for_more_cache():
    async with rig(1, SMALL) as router:
        await send(router, *"abcabcabc")
        page = await status(router)
        assert page["total"]["breakdown"]["evicted"] == pytest.approx(6 * 992, abs=50)
        assert page["advice"]["action"] == "more_cache"


async def test_tokens_given_up_for_load_ask_for_more_pods():
    async with rig(2, scheduler=Settings(policy="round-robin")) as router:
        await send(router, *"aabbcc")
        page = await status(router)
        assert page["total"]["breakdown"]["elsewhere"] == 3 * 992
        assert page["advice"]["action"] == "more_pods"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_ledger_that_is_too_large_shows_with_or_without_usage(stream):
    async with rig(1, SMALL, scheduler=Settings(ledger_tokens=12_000)) as router:
        await send(router, *"abcabc", stream=stream)
        async with asyncio.timeout(20):
            while sum((fates := (await status(router))["total"]["breakdown"]).values()) < 5900:
                await asyncio.sleep(0.02)
        assert fates["undelivered"] > 2000
        assert await router.metric("advice", action="ledger_size") == 1


async def test_a_changing_start_asks_for_a_prompt_change():
    async with rig(2) as router:
        for number in range(5):
            await router.post(COMPLETIONS, prompt=f"{number} " + words(1000, "shared"))
        assert "analyze" in (await status(router))["advice"]["text"]
        assert await router.metric("blind_cached_tokens_total") == 0


async def test_returning_prompts_save_prefill_against_blind_routing():
    async with rig(4) as router:
        await send(router, *list(range(30)) * 2)
        total = (await status(router))["total"]
        # A random pod has a repeated prompt one time in four.
        assert total["hit_rate"] == pytest.approx(0.5, abs=0.01)
        assert total["blind_hit_rate"] == pytest.approx(0.125, abs=0.09)
        assert total["saved_tokens"] > 15_000


async def test_no_prompt_salt_or_key_reaches_the_admin_port_or_a_capture(tmp_path):
    capture = tmp_path / "capture.jsonl"
    async with rig(1, capture=capture, probe_api_key="hushkey") as router:
        headers = {"X-Request-Id": "one", "Authorization": "Bearer hushkey"}
        for model in ("m", "hushmodel"):
            body = {"model": model, "prompt": "hushprompt " * 50, "cache_salt": "hushsalt"}
            await (await router.http.post(router.url + COMPLETIONS, json=body, headers=headers)).read()
            for path in ("/", "/status.json", "/decisions", "/decisions/one", "/doctor", "/metrics"):
                response = await router.http.get(router.admin_url + path)
                assert response.status == 200
                assert "hush" not in await response.text()
    assert "hush" not in capture.read_text() != ""


async def test_a_departed_pod_leaves_the_status_and_its_tokens_stay():
    async with rig(2, discovered=2) as router:
        await send(router, "a", "b", stream=True)
        await router.discover([])
        page = await status(router)
        assert page["pods"] == []
        assert page["total"]["prompt_tokens"] == pytest.approx(2000, rel=0.1)
        assert [finding["check"] for finding in page["findings"]] == ["no_pods"]


async def test_a_pods_seats_show_once_requests_queue_for_them():
    async with rig([Faulty()]) as router:
        assert await router.metric("pod_seats") == math.inf
        assert (await status(router))["pods"][0]["seats"] is None
        labels = b'{engine="0",model_name="m"} '
        router.pods[0].faults["/metrics"] = rewriting(
            (b"requests_running" + labels + b"0", b"requests_running" + labels + b"4"),
            (b"requests_waiting" + labels + b"0", b"requests_waiting" + labels + b"2"),
        )
        await router.shows("pod_seats", 4)
        assert (await status(router))["pods"][0]["seats"] == 4
