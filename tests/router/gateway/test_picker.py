"""The picker over gRPC, with the test in the gateway's place. tests/cluster puts a real Envoy there."""

import asyncio
import contextlib
import json
import ssl

import grpc
import pytest

from router.gateway import tls
from router.gateway.health import EXT_PROC
from router.gateway.messages import (
    SERVING,
    HealthCheckRequest,
    HealthCheckResponse,
    ProcessingRequest,
    ProcessingResponse,
)
from router.gateway.protocol import DESTINATION
from scorer.errors import UserError
from scorer.settings import Settings
from sim.pod import PodConfig
from tests.backlog import FROZEN, cold
from tests.harness import INSTANT, Faulty, answering, rig, until, words
from tests.tenancy import config_file, keyed
from tests.valkey import free_port

BODY = json.dumps({"model": "m", "prompt": words(40_000, 1), "stream": True}).encode()
FULL_DUPLEX = {"request_body_mode": 4, "response_body_mode": 4}


def headers(**named):
    return {"headers": [{"key": key, "raw_value": value.encode()} for key, value in named.items()]}


class Call:
    def __init__(self, channel, modes=FULL_DUPLEX):
        self.modes = modes
        self.stream = channel.stream_stream(
            f"/{EXT_PROC}/Process", ProcessingRequest.SerializeToString, ProcessingResponse.FromString
        )()

    async def send(self, metadata=None, **message):
        request = ProcessingRequest(**message)
        for namespace, values in (metadata or {}).items():
            request.metadata_context.filter_metadata.add(key=namespace).value.update(values)
        await self.stream.write(request)

    async def begin(self, metadata=None, **extra):
        named = {":method": "POST", ":path": "/v1/completions"} | extra
        await self.send(metadata, request_headers={"headers": headers(**named)}, protocol_config=self.modes)

    async def ask(self, metadata=None, body=BODY, **extra):
        """Gives the answer to the request's headers."""
        await self.begin(metadata, **extra)
        await self.send(request_body={"body": body, "end_of_stream": True})
        return await self.stream.read()

    async def body(self):
        pieces = []
        while not pieces or not pieces[-1].end_of_stream:
            pieces.append((await self.stream.read()).request_body.response.body_mutation.streamed_response)
        return [piece.body for piece in pieces]

    async def answer(self, status="200", served=None):
        named = headers(**{":status": status, "content-type": "text/event-stream"})
        metadata = served and {"envoy.lb": {f"{DESTINATION}-served": served}}
        await self.send(metadata, response_headers={"headers": named})
        assert (await self.stream.read()).HasField("response_headers")


def set_headers(answer):
    mutation = answer.request_headers.response.header_mutation
    return {option.header.key: option.header.raw_value.decode() for option in mutation.set_headers}


def subset(value):
    return {"envoy.lb.subset_hint": {f"{DESTINATION}-subset": value}}


@contextlib.asynccontextmanager
async def picker(pods=3, pod=INSTANT, **config):
    port = free_port()
    async with (
        rig(pods, pod, ext_proc_port=port, ext_proc_tls=False, **config) as router,
        grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel,
    ):
        yield router, channel, [f"127.0.0.1:{pod.port}" for pod in router.pods]


async def test_the_destination_is_given_twice_and_the_body_comes_back_in_small_pieces():
    async with picker() as (router, channel, names):
        call = Call(channel)
        answer = await call.ask(**{DESTINATION: "127.0.0.1:1", "x-data-parallel-rank": "1"})
        assert set_headers(answer)[DESTINATION] == answer.dynamic_metadata["envoy.lb"][DESTINATION] in names
        removed = answer.request_headers.response.header_mutation.remove_headers
        assert set(removed) == {DESTINATION, "x-data-parallel-rank"}
        pieces = await call.body()
        assert b"".join(pieces) == BODY
        assert max(map(len, pieces)) < 65_000
        await call.answer()
        await call.send(response_body={"body": b"data: {}\n\n"})
        echoed = (await call.stream.read()).response_body.response.body_mutation.streamed_response
        assert (echoed.body, echoed.end_of_stream) == (b"data: {}\n\n", False)
        assert await router.metric("pod_requests_in_flight") == 1
        await call.send(response_trailers={})
        assert (await call.stream.read()).HasField("response_trailers")
        assert await call.stream.code() == grpc.StatusCode.OK
        assert await router.metric("requests_total", outcome="ok") == 1
        assert await router.metric("pod_requests_in_flight") == 0


async def test_trailers_may_end_a_request():
    async with picker() as (_, channel, _):
        call = Call(channel)
        await call.begin()
        await call.send(request_body={"body": b'{"model": "m"}'})
        await call.send(request_trailers={})
        answers = [await call.stream.read() for _ in range(3)]
        kinds = [answer.WhichOneof("kind") for answer in answers]
        assert kinds == ["request_headers", "request_body", "request_trailers"]
        assert not answers[1].request_body.response.body_mutation.streamed_response.end_of_stream


async def test_a_subset_is_kept_to_in_every_form():
    async with picker() as (_, channel, names):
        for value, allowed in [
            ([names[2]], names[2:]),
            ([names[1], "127.0.0.1:1"], names[1:2]),
            (f"127.0.0.1:1, {names[0]}", names[:1]),
            (["127.0.0.1"], names),
        ]:
            assert set_headers(await Call(channel).ask(subset(value)))[DESTINATION] in allowed
        for value in ([], "", ["127.0.0.1:1"]):
            assert (await Call(channel).ask(subset(value))).immediate_response.status.code == 503


async def test_a_pod_with_several_ranks_is_told_which():
    async with picker(1, PodConfig(time_scale=0, data_parallel=2)) as (_, channel, names):
        given = set_headers(await Call(channel).ask())
        assert given[DESTINATION] == names[0]
        assert given["x-data-parallel-rank"] in ("0", "1")


@pytest.mark.parametrize("known", [True, False])
async def test_load_moves_to_the_pod_that_served(known):
    async with picker() as (router, channel, names):
        call = Call(channel)
        await call.ask(subset(names[:1]))
        await call.body()
        await call.answer(served=names[1] if known else "127.0.0.1:1")
        loads = [await router.metric("pod_requests_in_flight", endpoint=name) for name in names]
        assert loads == [0, known, 0]
        assert await router.metric("pod_ledger_fill_ratio", endpoint=names[0]) == 0
        await call.send(response_body={"body": b"data: [DONE]\n\n", "end_of_stream": True})
        assert (await call.stream.read()).HasField("response_body")
        assert await router.metric("pod_requests_in_flight") == 0


async def test_a_pods_refusal_leaves_nothing_in_the_ledger():
    async with picker(1) as (router, channel, _):
        call = Call(channel)
        await call.ask()
        await call.body()
        await call.answer("400")
        await call.send(response_body={"body": b"{}", "end_of_stream": True})
        await call.stream.read()
        assert await router.metric("requests_total", outcome="rejected") == 1
        assert await router.metric("pod_ledger_fill_ratio") == 0


@pytest.mark.parametrize(("modes", "kept"), [(None, True), (FULL_DUPLEX, False)])
async def test_a_gateway_that_only_asks_is_told_apart_from_a_client_that_left(modes, kept):
    async with picker(1) as (router, channel, _):
        call = Call(channel, modes)
        await call.ask()
        await call.stream.done_writing()
        await call.body()
        await router.settled()
        assert (await router.metric("pod_ledger_fill_ratio") > 0) == kept


async def test_a_request_may_wait_its_turn_or_leave_the_line_or_be_shed():
    async with picker(1, scheduler=Settings(max_waiting=2)) as (router, channel, _):
        running, patient, leaving, _ = calls = [Call(channel) for _ in range(4)]
        sizes = (60_000, 2000, 2000, 2000)
        bodies = [{"model": "m", "prompt": words(size, n), "stream": True} for n, size in enumerate(sizes)]
        asks = [call.ask(body=json.dumps(body).encode()) for call, body in zip(calls, bodies, strict=True)]
        await asks[0]
        waits = [asyncio.ensure_future(ask) for ask in asks[1:3]]
        await router.shows("waiting_requests", 2)
        assert (await asks[3]).immediate_response.status.code == 429
        await leaving.stream.done_writing()
        with pytest.raises(grpc.aio.AioRpcError):
            await waits[1]
        running.stream.cancel()
        assert DESTINATION in set_headers(await waits[0])
        patient.stream.cancel()
        await router.settled()
        assert await router.metric("pod_requests_total") == 2


async def test_a_stream_never_ends_cleanly_without_a_destination():
    async with picker() as (router, channel, _):
        cut_short, headless = Call(channel), Call(channel)
        await cut_short.begin()
        await cut_short.send(request_body={"body": b"{"})
        await cut_short.stream.done_writing()
        await headless.send(request_body={"body": b"{}", "end_of_stream": True})
        assert grpc.StatusCode.OK not in (await cut_short.stream.code(), await headless.stream.code())
        await router.settled()


async def test_health_serves_on_both_ports_even_with_no_pod():
    port = free_port()
    async with (
        picker(1, ext_proc_health_port=port, pod_wait=0.1) as (router, channel, _),
        grpc.aio.insecure_channel(f"127.0.0.1:{port}") as probes,
    ):
        codec = (HealthCheckRequest.SerializeToString, HealthCheckResponse.FromString)

        async def check(on, service):
            call = on.unary_unary("/grpc.health.v1.Health/Check", *codec)
            return (await call(HealthCheckRequest(service=service))).status

        services = ("liveness", "readiness", EXT_PROC, "")
        watch = probes.unary_stream("/grpc.health.v1.Health/Watch", *codec)(HealthCheckRequest())
        assert (await watch.read()).status == SERVING
        assert {await check(on, service) for on in (channel, probes) for service in services} == {SERVING}
        await router.pods[0].stop()
        await router.shows("ready_pods", 0)
        assert [await check(probes, service) for service in services] == [SERVING] * 4
        assert (await Call(channel).ask()).immediate_response.status.code == 503
        with pytest.raises(grpc.aio.AioRpcError) as unknown:
            await check(probes, "other")
        assert unknown.value.code() == grpc.StatusCode.NOT_FOUND


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{"role": "user", "content": words(300, 0)}]},
        {"system": words(300, 0), "messages": [{"role": "user", "content": "a"}]},
        {"prompt": words(300, 0)},
        {"input": words(300, 0)},
    ],
    ids=["chat", "messages", "completions", "responses"],
)
async def test_a_gateway_that_sends_no_path_or_method_gets_cache_aware_picks(body):
    async def pick(data):
        call = Call(channel)
        plain = {"headers": [{"key": "Content-Type", "value": b"application/json"}]}
        await call.send(request_headers={"headers": plain})
        await call.send(
            request_body={"body": json.dumps({"model": "m"} | data).encode(), "end_of_stream": True}
        )
        await call.stream.done_writing()
        first, *_ = [answer async for answer in call.stream]
        return first

    async with picker(4) as (router, channel, names):
        assert len({set_headers(await pick(body))[DESTINATION] for _ in range(6)}) == 1
        assert (await router.admin("/decisions?limit=1"))["decisions"][0]["predicted_tokens"] > 200
        assert set_headers(await pick({"input": ["an", "embedding"]}))[DESTINATION] in names
        assert (await pick(body | {"kv_transfer_params": {}})).immediate_response.status.code == 400


async def relay(channel, prompt, status_of):
    """Play a gateway that never retries. Gives the pod that was picked."""
    call = Call(channel)
    answer = await call.ask(body=json.dumps({"model": "m", "prompt": prompt}).encode())
    if answer.HasField("immediate_response"):
        return answer.immediate_response.status.code
    picked = set_headers(answer)[DESTINATION]
    await call.body()
    await call.answer(status_of(picked))
    await call.send(response_body={"body": b"data: [DONE]\n\n", "end_of_stream": True})
    await call.stream.read()
    return picked


@pytest.mark.parametrize("broken", [1, 2])
async def test_pods_that_fail_everything_are_ejected_without_retries(broken):
    async with picker(4) as (router, channel, names):
        for number in range(80):
            await relay(channel, words(50, number), lambda pod: "500" if pod in names[:broken] else "200")
        ejected = [await router.metric("pod_ejections_total", endpoint=name) > 0 for name in names]
        assert ejected == [number < broken for number in range(4)]


async def test_requests_that_fail_everywhere_eject_nobody():
    async with picker(4) as (router, channel, _):
        for number in range(120):
            await relay(channel, words(50, number), lambda _, number=number: "500" if number % 4 else "200")
        assert await router.metric("pod_ejections_total") == 0


async def test_a_request_that_crashes_pods_takes_two():
    def crash(name):
        router.pods[names.index(name)].faults["/health"] = answering(503)
        return "500"

    async with picker([Faulty() for _ in range(4)]) as (router, channel, names):
        assert [await relay(channel, "poison", crash) for _ in range(6)][2:] == [422] * 4
        assert await router.metric("ready_pods") == 2


async def shown_certificate(port):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    _, writer = await asyncio.open_connection("127.0.0.1", port, ssl=context)
    shown = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
    writer.transport.abort()
    return ssl.DER_cert_to_PEM_cert(shown).encode()


async def test_a_renewed_certificate_is_used_and_a_half_written_one_is_not(tmp_path):
    port, (old, new) = free_port(), (tls.self_signed(), tls.self_signed())
    (tmp_path / "tls.key").write_bytes(old[0])
    (tmp_path / "tls.crt").write_bytes(old[1])
    async with rig(1, ext_proc_port=port, ext_proc_cert_dir=tmp_path):
        assert await shown_certificate(port) == old[1]
        (tmp_path / "tls.crt").write_bytes(new[1])
        assert await shown_certificate(port) == old[1]
        (tmp_path / "tls.key").write_bytes(new[0])
        assert await shown_certificate(port) == new[1]


async def test_mistakes_are_named_at_the_start(tmp_path):
    port = free_port()
    async with rig(1, ext_proc_port=port) as router:
        for config, named in [
            ({"ext_proc_port": port}, "--ext-proc-port"),
            ({"ext_proc_cert_dir": tmp_path}, "tls.crt and tls.key"),
            ({"ext_proc_cert_dir": tmp_path, "ext_proc_tls": False}, "contradict"),
            ({"endpoints": (f"http://localhost:{router.pods[0].port}",)}, "IP:PORT"),
        ]:
            with pytest.raises(UserError, match=named):
                async with rig(1, **{"ext_proc_port": 0} | config):
                    pass


async def test_keys_salts_and_limits_hold_behind_a_gateway(tmp_path):
    path = config_file(tmp_path, tenants=keyed(a={"cache_salt": "pepper", "requests_per_minute": 1}))
    key = {"x-api-key": "key-of-a"}
    async with picker(1, config_file=path, pod_api_key="pod-key") as (_, channel, _):
        claimed = await Call(channel).ask(body=b"{}", **{"x-llm-d-inference-fairness-id": "a"})
        assert claimed.immediate_response.status.code == 401
        call = Call(channel)
        answer = await call.ask(**key)
        body = b"".join(await call.body())
        assert json.loads(body) == json.loads(BODY) | {"cache_salt": "pepper"}
        assert set_headers(answer)["authorization"] == "Bearer pod-key"
        assert set_headers(answer)["content-length"] == str(len(body))
        assert "x-api-key" in answer.request_headers.response.header_mutation.remove_headers
        assert (await Call(channel).ask(**key)).immediate_response.status.code == 429
        pathless = await Call(channel).ask(body=b"{}", **key, **{":path": ""})
        assert pathless.immediate_response.status.code == 500


@pytest.mark.parametrize("prefix", ["x-gateway-inference-", "x-llm-d-inference-"])
async def test_the_gateways_headers_name_a_tenant_and_a_class_that_it_may_have(tmp_path, prefix):
    classes = {"gold": {"priority": 5}, "silver": {"priority": 2}}
    path = config_file(
        tmp_path, classes=classes, tenants={"shop": {"class": "gold"}}, others={"may_ask_for": "silver"}
    )
    async with picker(1, config_file=path) as (_, channel, _):
        for tenant, objective, priority in [
            ("shop", "", "-5"),
            ("shop", "silver", "-2"),
            ("who", "silver", "-2"),
            ("who", "gold", "0"),
            ("", "absent", "0"),
        ]:
            named = {prefix + "fairness-id": tenant, prefix + "objective": objective}
            answer = await Call(channel).ask(body=b'{"prompt": "hi"}', **named)
            assert set_headers(answer)["x-vllm-priority"] == priority


async def test_a_full_line_refuses_the_heaviest_fairness_id():
    calls = []

    async def status(flow):
        calls.append(call := Call(channel))
        answer = await call.ask(body=json.dumps(cold()).encode(), **{"x-llm-d-inference-fairness-id": flow})
        return answer.immediate_response.status.code

    async with picker(1, FROZEN, scheduler=Settings(max_waiting=3)) as (_, channel, _):
        flood = [asyncio.create_task(status("flood")) for _ in range(12)]
        await until(lambda: sum(each.done() for each in flood) >= len(flood) - 3)
        waiting = [each for each in flood if not each.done()]
        quiet = asyncio.create_task(status("quiet"))
        await until(lambda: any(each.done() and each.result() == 429 for each in waiting))
        assert not quiet.done() or quiet.result() != 429
        for each in (*flood, quiet):
            each.cancel()
