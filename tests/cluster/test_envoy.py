"""The endpoint picker behind a real Envoy."""

import asyncio
import contextlib
import gzip
import io
import json

import aiohttp
import pytest

from router.cli.launch import launch_router
from sim.pod import Pod, PodConfig
from tests.conversations import Conversation
from tests.envoy import DESTINATION, by_metadata, envoy, typed
from tests.harness import INSTANT, rig, until, words
from tests.tenancy import bearer, config_file, keyed
from tests.valkey import free_port

HELD = PodConfig(time_scale=1000)
JSON = [("Content-Type", "application/json")]


@contextlib.asynccontextmanager
async def gateway(pods=4, pod=INSTANT, cluster=lambda pods: None, **config):
    port = free_port()
    async with (
        rig(pods, pod, ext_proc_port=port, **config) as router,
        envoy(port, cluster(router.pods), tls=config.get("ext_proc_tls", True)) as url,
    ):
        yield router, url


def completion(prompt="hello", **fields):
    return {"model": "m", "prompt": prompt, "max_tokens": 4} | fields


async def hit_rate(router, url):
    async def talk(seed):
        conversation = Conversation(seed)
        for _ in range(5):
            await conversation.turn(router.http, url, stream=seed % 2 == 0)

    for first in range(0, 24, 6):
        await asyncio.gather(*map(talk, range(first, first + 6)))
    stats = [pod.engines[0].stats() for pod in router.pods]
    return sum(each.hits for each in stats) / sum(each.queries for each in stats)


@pytest.mark.parametrize("cluster", [lambda _: None, lambda pods: by_metadata([pod.port for pod in pods])])
async def test_streamed_and_plain_requests_have_the_proxys_hit_rate(cluster):
    async with rig(4) as router:
        through_proxy = await hit_rate(router, router.url)
    async with gateway(cluster=cluster) as (router, url):
        assert await hit_rate(router, url) == pytest.approx(through_proxy, abs=0.01)
        await router.settled()
        assert await router.metric("requests_total", outcome="ok") == 120
        assert await router.metric("time_to_first_token_seconds_count") == 60
        assert await router.metric("gateway_corrections_total") == 0
    assert through_proxy > 0.65


@pytest.mark.parametrize("tls", [True, False])
async def test_a_large_body_reaches_the_pod_byte_for_byte(tls):
    body = b'{ "model":"m",  "prompt": "hi", "seed": 9007199254740993, "pad": "%s"}' % (b"x" * 20_000_000)
    async with gateway(1, ext_proc_tls=tls) as (router, url):
        async with router.http.post(url + "/v1/completions", data=io.BytesIO(body), headers=JSON) as response:
            assert response.status == 200
        [received] = router.pods[0].received
        assert received.body == body
        await router.settled()


async def test_counts_return_to_zero_when_clients_hang_up():
    async with gateway(2, HELD) as (router, url):
        uploading = asyncio.Event()

        async def upload():
            yield b'{"model": "m", "prompt": "'
            await uploading.wait()

        async def ask(**request):
            async with router.http.post(url + "/v1/completions", **request) as response:
                await response.read()

        clients = [
            asyncio.create_task(ask(json=completion(words(200, n), stream=n % 2 == 0))) for n in range(6)
        ] + [asyncio.create_task(ask(data=upload()))]
        await router.shows("requests_in_flight", 7)
        await until(lambda: all(pod.engines[0].jobs for pod in router.pods))
        for client in clients:
            client.cancel()
        await router.settled()
        await until(lambda: not any(pod.engines[0].jobs for pod in router.pods))
        assert await router.metric("requests_total", outcome="client_left") == 7


async def test_a_request_waits_past_envoys_message_timeout_and_may_leave_the_line():
    async with gateway(1, HELD) as (router, url):

        def ask(tokens):
            request = completion(words(tokens, tokens), stream=True)
            return asyncio.ensure_future(router.http.post(url + "/v1/completions", json=request))

        long = ask(60_000)
        await until(lambda: router.pods[0].received)
        patient, leaving = ask(2000), ask(2001)
        await router.shows("waiting_requests", 2)
        leaving.cancel()
        await router.shows("waiting_requests", 1)
        await asyncio.sleep(0.5)
        router.pods[0].engines[0].time_scale = 0
        for asked in (long, patient):
            assert (await (await asked).read()).endswith(b"data: [DONE]\n\n")
        assert len(router.pods[0].received) == 2
        await router.settled()


async def test_a_stream_is_not_buffered_and_can_be_left_midway():
    async with gateway(1, PodConfig()) as (router, url):
        request = completion(stream=True, max_tokens=100_000)
        async with router.http.post(url + "/v1/completions", json=request) as response:
            assert (await response.content.readline()).startswith(b"data: {")
            assert await router.metric("pod_requests_in_flight") == 1
            response.close()
        await router.settled()
        await until(lambda: not router.pods[0].engines[0].jobs)


async def test_a_clients_own_destination_and_rank_are_not_obeyed():
    async with Pod(INSTANT, port=0) as outsider, gateway(1) as (router, url):
        headers = [(DESTINATION, f"127.0.0.1:{outsider.port}")] * 2 + [("X-data-parallel-rank", "3"), *JSON]
        for method, path, body, status in [
            ("POST", "/v1/completions", json.dumps(completion()), 200),
            ("POST", "/v1/completions", "not JSON", 400),
            ("POST", "/v1/completions", None, 400),
            ("GET", "/v1/responses/resp_1", None, 404),
            ("GET", "/v1/models", None, 200),
            ("GET", "/health", None, 200),
            ("POST", "/v1/load_lora_adapter", "{}", 404),
            ("GET", "/metrics", None, 404),
        ]:
            async with router.http.request(method, url + path, data=body, headers=headers) as response:
                assert response.status == status, path
        assert not outsider.received
        assert not outsider.probes
        assert len(router.pods[0].received) == 4
        assert all("X-data-parallel-rank" not in each.headers for each in router.pods[0].received)
        await router.settled()


async def test_the_ledger_follows_the_pod_that_envoy_really_used():
    async with gateway(3, cluster=lambda pods: by_metadata([pods[2].port])) as (router, url):
        conversations = [Conversation(seed) for seed in range(9)]
        for conversation in conversations:
            await conversation.turn(router.http, url)
        corrections = await router.metric("gateway_corrections_total")
        assert corrections > 0
        for conversation in conversations:
            await conversation.turn(router.http, url)
            assert conversation.remembered
        assert await router.metric("gateway_corrections_total") == corrections
        for pod in router.pods[:2]:
            assert await router.metric("pod_ledger_fill_ratio", endpoint=f"127.0.0.1:{pod.port}") == 0
        await router.settled()


async def test_a_subset_hint_from_another_filter_is_kept_to():
    port = free_port()
    async with rig(3, ext_proc_port=port) as router:
        value = {f"{DESTINATION}-subset": [f"127.0.0.1:{router.pods[1].port}"]}
        hint = typed(
            "filters.http.set_metadata.v3.Config",
            metadata=[{"metadata_namespace": "envoy.lb.subset_hint", "value": value}],
        )
        async with envoy(port, filters=[hint]) as url:
            for seed in range(6):
                await Conversation(seed).turn(router.http, url)
            assert [len(pod.received) for pod in router.pods] == [0, 6, 0]
            await router.pods[1].stop()
            await router.shows("ready_pods", 2)
            async with router.http.post(url + "/v1/completions", json=completion()) as response:
                assert response.status == 503


async def test_refusals_reach_the_client_as_the_proxys_do():
    limits = {"max_body_bytes": 100_000, "max_buffered_bytes": 20_000}
    async with gateway(1, **limits) as (router, url):
        for request, status, text in [
            (completion(model="other"), 404, "does not exist"),
            (completion("x" * 50_000), 429, "--max-buffered-mib"),
            (completion("x" * 200_000), 413, "--max-body-mib"),
        ]:
            async with router.http.post(url + "/v1/completions", json=request) as response:
                assert response.status == status
                assert text in (await response.json())["error"]["message"]
        await router.settled()


async def test_a_route_may_have_a_prefix_that_the_gateway_strips():
    async with gateway(2) as (router, url):
        conversation = Conversation(1)
        for _ in range(2):
            await conversation.turn(router.http, url + "/team")
        assert conversation.remembered


async def test_a_gateway_that_buffers_is_told_what_to_change():
    port = free_port()
    async with (
        rig(1, ext_proc_port=port) as router,
        envoy(port, body_mode="BUFFERED") as url,
        router.http.post(url + "/v1/completions", json=completion()) as response,
    ):
        assert response.status == 500
        assert "FULL_DUPLEX_STREAMED" in await response.text()


async def test_a_drain_lets_open_streams_end_and_sends_envoy_away():
    port = free_port()
    async with (
        Pod(HELD) as pod,
        launch_router([pod.url], f"--ext-proc-port={port}", "--drain-delay=0") as router,
        envoy(port) as url,
        aiohttp.ClientSession() as http,
        asyncio.timeout(30),
    ):
        asked = asyncio.ensure_future(http.post(url + "/v1/completions", json=completion(stream=True)))
        await until(lambda: pod.engines[0].jobs)
        router.process.terminate()
        await until(lambda: http.get(url + "/v1/models"), lambda reply: reply.status != 200)
        assert router.process.returncode is None
        pod.engines[0].time_scale = 0
        assert (await (await asked).read()).endswith(b"data: [DONE]\n\n")
        assert await router.process.wait() == 0


async def test_a_pod_that_dies_mid_stream_breaks_the_clients_stream():
    async with gateway(1, PodConfig()) as (router, url):
        request = completion(stream=True, max_tokens=100_000)
        async with router.http.post(url + "/v1/completions", json=request) as response:
            assert (await response.content.readline()).startswith(b"data: {")
            await router.pods[0].stop()
            with pytest.raises(aiohttp.ClientPayloadError):
                await response.read()
        await router.settled()


async def test_envoy_swaps_a_tenants_key_and_passes_its_salt(tmp_path):
    path = config_file(tmp_path, tenants=keyed(a={"cache_salt": "pepper"}))
    locked = PodConfig(time_scale=0, api_key="pod-key")
    async with gateway(1, locked, config_file=path, pod_api_key="pod-key") as (router, url):
        body = gzip.compress(json.dumps(completion()).encode())
        more = [*JSON, ("Content-Encoding", "gzip"), ("X-Vllm-Priority", "-9")]
        for key, status in [
            ({"Authorization": "Bearer pod-key"}, 401),
            (bearer("a"), 200),
            ({"x-api-key": "key-of-a"}, 200),
        ]:
            async with router.http.post(
                url + "/v1/completions", data=body, headers=[*more, *key.items()]
            ) as reply:
                assert reply.status == status
        for received in router.pods[0].received:
            assert json.loads(received.body) == completion(cache_salt="pepper")
            assert "key-of" not in repr(received.headers) and received.headers["X-Vllm-Priority"] == "0"
