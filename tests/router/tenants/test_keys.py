"""Keys that the router checks, and what keeps tenants apart behind the pods' one key."""

import gzip
import json
from dataclasses import replace

import anthropic
import openai
import pytest

from tests.harness import COMPLETIONS, INSTANT, http_request, rig
from tests.tenancy import PROMPTS, TURNS, bearer, config_file, keyed, send

LOCKED = replace(INSTANT, api_key="pod-key", store_responses=True)
RESPONSES = "/v1/responses"
JSON = {"Content-Type": "application/json"}


@pytest.fixture
async def router(tmp_path):
    path = config_file(
        tmp_path, tenants=keyed(a={"cache_salt": "salt-a"}, b={"cache_salt": "salt-b"}, plain={})
    )
    async with rig(1, LOCKED, config_file=path, pod_api_key="pod-key", tenant_header="X-Tenant") as router:
        yield router
        await router.settled()


def last_body(router):
    return json.loads(router.pods[0].received[-1].body)


async def post_bytes(router, name, body, path=COMPLETIONS, **headers):
    async with router.http.post(router.url + path, data=body, headers=bearer(name) | JSON | headers) as reply:
        return reply.status


async def test_the_sdks_see_a_wrong_key_as_theirs(router):
    async with openai.AsyncOpenAI(base_url=router.url + "/v1", api_key="pod-key") as client:
        with pytest.raises(openai.AuthenticationError, match="not valid"):
            await client.models.list()
    async with anthropic.AsyncAnthropic(base_url=router.url, api_key="wrong") as client:
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            await client.messages.create(model="m", max_tokens=1, messages=TURNS)
    assert (await send(router, {"X-Tenant": "a"})).status == 401
    assert not router.pods[0].received
    assert await router.metric("requests_total", outcome="unauthorized") == 3
    assert (await router.http.get(router.url + "/health")).status == 200


async def test_pods_see_their_own_key_and_never_a_clients(router):
    both = {"x-api-key": "key-of-a", "Authorization": "Bearer key-of-nobody", "Connection": "authorization"}
    for headers in (bearer("a"), both):
        assert {(await send(router, headers, path)).status for path in PROMPTS} == {200}
        assert (await router.http.get(router.url + "/v1/models", headers=headers)).status == 200
        assert (await send(router, headers, model="absent")).status == 404
    await router.http.options(router.url + COMPLETIONS, headers=bearer("a"))
    pod = router.pods[0]
    assert pod.received[-1].method == "OPTIONS"
    assert "key-of" not in repr([dict(each.headers) for each in (*pod.received, *pod.probes)])
    assert "key-of" not in json.dumps(await router.admin("/status.json"))


async def test_a_stranger_who_is_let_in_does_not_get_the_pods_key(tmp_path):
    path = config_file(tmp_path, tenants=keyed(a={}), require_keys=False)
    async with rig(1, LOCKED, config_file=path, pod_api_key="pod-key", tenant_header="X-Tenant") as router:
        assert (await send(router, {"X-Tenant": "a"})).status == 401
        own = {"Authorization": "Bearer pod-key"}
        stored = (await (await send(router, bearer("a"), RESPONSES)).json())["id"]
        assert (await send(router, own)).status == 200
        assert (await send(router, own, RESPONSES, previous_response_id=stored)).status == 404


async def test_a_stored_response_is_its_tenants_alone(router):
    stored = (await (await send(router, bearer("a"), RESPONSES)).json())["id"]
    url = f"{router.url}{RESPONSES}/{stored}"
    assert (await router.http.get(url, headers=bearer("a"))).status == 200
    assert (await send(router, bearer("a"), RESPONSES, previous_response_id=stored)).status == 200
    router.pods[0].received.clear()
    for name in ("b", "plain"):
        assert (await router.http.get(url, headers=bearer(name))).status == 404
        assert (await router.http.post(url + "/cancel", headers=bearer(name))).status == 404
        assert (await send(router, bearer(name), RESPONSES, previous_response_id=stored)).status == 404
        assert (await send(router, bearer(name), RESPONSES, previous_response_id=stored, n="?")).status == 404
        assert (await send(router, bearer(name), RESPONSES, request_id=stored, store=False)).status == 400
        wide = json.dumps({"input": "hi", "previous_response_id": stored}).encode("utf-16")
        assert await post_bytes(router, name, wide, RESPONSES) == 400
    assert not router.pods[0].received


@pytest.mark.parametrize("path", PROMPTS)
async def test_a_salt_reaches_the_chain_and_the_pod(router, path):
    async def predicted(name, **fields):
        return int(
            (await send(router, bearer(name), path, **fields)).headers["X-Prefix-Router-Predicted-Tokens"]
        )

    assert await predicted("a") == 0
    assert last_body(router) == {"model": "m", "max_tokens": 4, "cache_salt": "salt-a"} | PROMPTS[path]
    assert await predicted("a", cache_salt=None) > 100
    assert await predicted("b") == await predicted("plain") == await predicted("b", cache_salt="salt-a") == 0
    derived = last_body(router)["cache_salt"]
    assert derived.startswith("salt-b~")
    for salt, status in (("salt-a", 403), (derived, 403), ("my-own", 200)):
        assert (await send(router, bearer("plain"), path, cache_salt=salt)).status == status


async def test_a_salt_holds_however_the_body_is_written(router):
    escaped = b'{"prompt": "hi", "cache_salt": "x", "cache\\u005fsalt": "salt-a"}'
    assert await post_bytes(router, "b", escaped) == 200
    assert last_body(router)["cache_salt"].startswith("salt-b~")
    assert await post_bytes(router, "plain", escaped) == 403
    assert (
        await post_bytes(router, "b", gzip.compress(b' {"prompt": "{hi"}'), **{"Content-Encoding": "gzip"})
        == 200
    )
    assert last_body(router) == {"prompt": "{hi", "cache_salt": "salt-b"}
    assert "Content-Encoding" not in router.pods[0].received[-1].headers
    await post_bytes(router, "b", b"{ }", "/v1/embeddings")
    assert last_body(router) == {"cache_salt": "salt-b"}
    for path in (COMPLETIONS, "/v1/chat/completions/batch"):
        for unreadable in (
            b'{"cache_salt": "salt-a", "x": NaN}',
            '{"cache_salt": "salt-a"}'.encode("utf-16"),
        ):
            assert await post_bytes(router, "plain", unreadable, path) == 400
    await post_bytes(router, "b", b"--x\r\n\r\n{sound}\r\n--x--", "/v1/audio/transcriptions")
    assert router.pods[0].received[-1].body == b"--x\r\n\r\n{sound}\r\n--x--"


async def test_the_operator_alone_chooses_classes_and_pods_rank_by_them(tmp_path):
    classes = {"gold": {"priority": 5}, "batch": {"background": True}}
    tenants = {"shop": {"class": "gold"}, "lab": {"may_ask_for": ["gold"]}}
    path = config_file(tmp_path, classes=classes, tenants=tenants)
    async with rig(1, config_file=path, tenant_header="X-Tenant") as router:

        async def rank(tenant, asked="", **more):
            reply = await send(router, {"X-Tenant": tenant, "X-Prefix-Router-Class": asked} | more)
            return int(router.pods[0].received[-1].headers["X-Vllm-Priority"]) if reply.ok else reply.status

        assert [await rank("shop"), await rank("shop", "default"), await rank("lab", "gold")] == [-5, 0, -5]
        assert await rank("who", "batch") > 1_000_000
        assert await rank("who", "gold") == await rank("lab", "batch") == await rank("shop", "absent") == 403
        tried = {
            "X-Vllm-Priority": "-9",
            "x-llm-d-inference-objective": "gold",
            "Connection": "x-vllm-priority",
        }
        assert await rank("who", **tried) == 0


@pytest.mark.parametrize(
    "odd", ['"high"', "[1]", "1e999", "null", "0.5", "9" * 5000, '{"a": 1}'], ids=lambda x: x[:9]
)
async def test_a_priority_of_the_wrong_type_is_the_pods_to_judge(odd):
    body = f'{{"prompt": "hi", "priority": {odd}, "service_tier": {odd}}}'.encode()
    async with (
        rig(1) as router,
        router.socket(http_request(COMPLETIONS, body, "X-Vllm-Priority: é")) as (reader, _),
    ):
        await reader.readline()
        assert router.pods[0].received[-1].body == body
        assert await router.metric("unreadable_requests_total") == 0
