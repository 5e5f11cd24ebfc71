"""The pod against what a real vLLM 0.32.0 was recorded doing."""

import gzip
import json
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

RECORDINGS = Path(__file__).parents[2] / "recordings"
CHAT = {"messages": [{"role": "user", "content": "Name a colour. " * 20}], "max_tokens": 4}
TEXT = {"prompt": "Name a colour. " * 20, "max_tokens": 4}
USAGE = {"stream_options": {"include_usage": True}}


@pytest.mark.parametrize("name", ["trace_seed1_b32_n256", "trace_seed2_b64_n80"])
async def test_every_cached_tokens_value_is_the_recorded_one(start, name):
    header, *rows = map(
        json.loads, gzip.decompress((RECORDINGS / f"{name}.jsonl.gz").read_bytes()).splitlines()
    )
    _, client = await start(block_size=header["block_size"], blocks=header["num_gpu_blocks"])
    reported = []
    for row in rows:
        body = {key: row[key] for key in ("prompt", "max_tokens", "cache_salt")}
        reply = await client.post("/v1/completions", json={**body, "output_token_ids": row["output"]})
        reported.append((await reply.json())["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert len(rows) == 300
    assert reported == [row["cached_tokens"] for row in rows]


def outline(stream):
    """What a client or a router acts on in each event."""
    events = []
    for line in stream.splitlines():
        if not line.startswith("data: {"):
            events.append(line)
            continue
        event = json.loads(line.removeprefix("data: "))
        usage = event.get("usage") or {}
        events.append(
            (
                sorted(event.keys() - {"prompt_text"}),
                [
                    (choice["finish_reason"], sorted(choice.get("delta", ())))
                    for choice in event.get("choices", ())
                ],
                sorted(key for key, value in usage.items() if value is not None),
                usage.get("completion_tokens"),
                event.get("sequence_number"),
            )
        )
    return events


@pytest.mark.parametrize(
    ("name", "path", "body"),
    [
        ("chat_stream", "/v1/chat/completions", CHAT),
        ("chat_stream_include_usage", "/v1/chat/completions", CHAT | USAGE),
        (
            "chat_stream_continuous_usage",
            "/v1/chat/completions",
            CHAT | {"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
        ),
        ("completions_stream", "/v1/completions", TEXT),
        ("completions_stream_include_usage", "/v1/completions", TEXT | USAGE),
        ("messages_stream", "/v1/messages", CHAT),
        ("responses_stream", "/v1/responses", {"input": "Name a colour.", "max_output_tokens": 5}),
    ],
)
@pytest.mark.parametrize("time_scale", [0, 1])
async def test_streams_have_the_recorded_events(start, name, path, body, time_scale):
    _, client = await start(time_scale)
    reply = await client.post(path, json={**body, "stream": True})
    assert reply.headers["Content-Type"] == "text/event-stream; charset=utf-8"
    assert outline(await reply.text()) == outline((RECORDINGS / "api" / f"{name}.sse").read_text())


@pytest.mark.parametrize(
    ("name", "status", "path", "body"),
    [
        ("chat_unknown_model", 404, "/v1/chat/completions", CHAT | {"model": "nope"}),
        ("messages_unknown_model", 404, "/v1/messages", CHAT | {"model": "nope"}),
        ("empty_salt", 400, "/v1/chat/completions", CHAT | {"cache_salt": ""}),
        ("bad_temperature_stream", 400, "/v1/completions", TEXT | {"temperature": -1, "stream": True}),
        ("stream_options_without_stream", 400, "/v1/chat/completions", CHAT | USAGE),
        ("completions_too_long", 400, "/v1/completions", {"prompt": [5] * 4200, "stream": True}),
        ("unknown_route", 404, "/v1/nope", {}),
        ("bad_content_type", 400, "/v1/completions", None),
        (
            "responses_previous_id",
            404,
            "/v1/responses",
            {"input": "Hi", "previous_response_id": "resp_af74b3497d117c0c"},
        ),
    ],
)
async def test_errors_are_the_recorded_ones(start, name, status, path, body):
    _, client = await start(model="smol", max_model_len=4096)
    reply = await client.post(path, json=body)
    assert (reply.status, await reply.json()) == (status, recorded_error(name))


def recorded_error(name):
    return json.loads((RECORDINGS / "errors" / f"{name}.json").read_text())


async def test_a_full_queue_is_refused(start):
    _, client = await start(time_scale=1000, max_queued=1)
    async with client.post("/v1/completions", json=TEXT | {"stream": True}):
        reply = await client.post("/v1/completions", json=TEXT)
        assert (reply.status, await reply.json()) == (503, recorded_error("queue_full"))


async def test_the_key_guards_the_api_but_not_the_probes(start):
    _, client = await start(api_key="secret")
    for headers in ({}, {"x-api-key": "secret"}, {"Authorization": "Bearer wrong"}):
        reply = await client.get("/v1/models", headers=headers)
        assert (reply.status, await reply.json()) == (401, recorded_error("unauthorized"))
    assert (await client.get("/v1/models", headers={"Authorization": "Bearer secret"})).status == 200
    assert [(await client.get(path)).status for path in ("/health", "/metrics")] == [200, 200]


async def test_every_series_is_one_that_vllm_has(start):
    def series(page):
        return [sample for family in text_string_to_metric_families(page) for sample in family.samples]

    _, client = await start(model="smol", data_parallel=2, block_size=128, blocks=40, loras=("a",))
    real = series(gzip.decompress((RECORDINGS / "metrics_dp2_lora.txt.gz").read_bytes()).decode())
    ours = series(await (await client.get("/metrics")).text())
    assert len(ours) > 80
    for sample in ours:
        labels = [other.labels for other in real if other.name == sample.name]
        if sample.name == "vllm:cache_config_info":
            assert any(sample.labels.items() <= other.items() for other in labels)
        else:
            assert sample.labels in labels, sample
