import json
from collections import OrderedDict
from random import Random

import pytest

from bench.insight.logs import write_log
from tests.command import command


@pytest.fixture
def trace(tmp_path):
    def write(requests, block=512):
        """Each request is (seconds, tokens, ids)."""
        rows = (
            {
                "timestamp": at * 1000,
                "input_length": size,
                "output_length": 1,
                "hash_ids": ids,
                "block_size": block,
            }
            for at, size, ids in requests
        )
        return write_log(tmp_path / "trace.jsonl", rows)

    return write


def analyze(*arguments):
    return command("analyze", *arguments, "--json").json


@pytest.mark.parametrize("seed", range(3))
def test_the_curves_equal_those_of_a_plain_lru(trace, seed):
    random, prompts = Random(seed), [[]]
    for number in range(150):
        base = random.choice(prompts)
        prompts.append(base[: random.randint(0, len(base))] + [number] * random.randint(1, 9))
    requests = [(7 * at, 100 * len(ids), ids) for at, ids in enumerate(prompts[1:])]
    found = analyze(trace(requests, block=100))

    def hit_rate(size, ttl):
        used, hits = OrderedDict(), 0
        for at, _, ids in requests:
            blocks = [tuple(ids[: end + 1]) for end in range(len(ids))]
            room, held = size, set()
            for block, (when, tokens) in reversed(used.items()):
                if (room := room - tokens) >= 0 and at - when <= ttl:
                    held.add(block)
            hits += 100 * len(held.intersection(blocks))
            used["output", at] = at, 1
            for block in reversed(blocks):
                used.pop(block, None)
                used[block] = at, 100
        return hits / found["prompt_tokens"]

    assert found["best_hit_rate"] == hit_rate(1e9, 1e9) == found["by_cache_size"][-1]["hit_rate"]
    for point in found["by_cache_size"]:
        assert point["hit_rate"] == hit_rate(point["cache_tokens"], 1e9)
    for point in found["by_ttl"][2:7]:
        assert point["hit_rate"] == hit_rate(1e9, point["ttl_seconds"])


def test_turns_are_told_from_a_shared_system_prompt(trace):
    talks = [[0, first, first + 1, first + 2, first + 3] for first in (10, 20, 30)]
    requests = [(at, 512 * size, ids[:size]) for size in (3, 4, 5) for at, ids in enumerate(talks, 9 * size)]
    turns = analyze(trace(requests))["by_turn"]
    assert [(each["first_turn"], each["requests"]) for each in turns] == [(1, 3), (2, 3), (3, 3)]
    assert [each["hit_rate"] for each in turns] == pytest.approx([2 / 9, 3 / 4, 4 / 5])


def test_a_conversations_long_pause_outlasts_a_time_to_live(tmp_path):
    turns = [{"t": 0, "in": 640, "out": 1, "hash_ids": [*range(10)]}]
    turns.append({"t": 1000, "think_time": 1000, "in": 1280, "out": 1, "hash_ids": [*range(20)]})
    (file := tmp_path / "talk.json").write_text(json.dumps({"block_size": 64, "requests": turns}))
    rates = {point["ttl_seconds"]: point["hit_rate"] for point in analyze(file)["by_ttl"]}
    assert (rates[600], rates[1800]) == (0, pytest.approx(1 / 3))


def test_a_month_of_one_long_prompt_at_deepseeks_prices(trace):
    month = trace(((number * 86400 / 500, 50_000, [0]) for number in range(500 * 30)), block=50_000)
    found = analyze(month, "--pricing", "deepseek")
    (bill,) = found["costs"]
    assert bill["uncached_cost"] == pytest.approx(105.00)
    assert bill["cached_cost"] == pytest.approx(2.10, abs=0.01)
    assert found["exact_repeats"]["requests"] == 14_999


@pytest.mark.parametrize(
    ("flags", "tokens", "pause", "billed"),
    [
        (["openai-gpt-5"], 1300, 200, 1300 + 1280 * 0.1 + 20),
        (["openai-gpt-4o"], 1000, 200, 2000),
        (["openai-o3"], 1300, 400, 2600),
        (["openai-gpt-5.6"], 1280, 200, 1280 * 1.35),
        (["anthropic-5m"], 3000, 400, 3000 * 2.5),
        (["anthropic-1h"], 3000, 400, 3000 * 2.1),
        (["anthropic-1h"], 2000, 400, 4000),
        (["anthropic-5m", "--ttl", 500, "--min-tokens", 1024], 2000, 400, 2000 * 1.35),
        (["gemini", "--read-multiplier", 0.25], 3000, 10, 3000 * 1.25),
    ],
)
def test_each_providers_rules_on_a_prompt_sent_twice(trace, flags, tokens, pause, billed):
    file = trace([(at, tokens, [*range(tokens // 10)]) for at in (0, pause)], block=10)
    (bill,) = analyze(file, "--price", 3, "--pricing", *flags)["costs"]
    assert (bill["uncached_cost"], bill["cached_cost"]) == pytest.approx((6e-6 * tokens, 3e-6 * billed))
    assert bill["caching_costs_more"] == (billed > 2 * tokens)


def test_it_says_when_caching_costs_more_than_it_saves():
    text = " ".join(command("analyze", "no-sharing").out.split())
    assert "best possible hit rate is 0.0%" in text
    assert "cost more than it saves under openai-gpt-5.6, anthropic-5m, anthropic-1h:" in text


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--pricing", "gemini"], "needs --read-multiplier"),
        (["--pricing", "acme"], "unknown --pricing 'acme'"),
        (["--price", "nan"], "nan is not from 0"),
        (["--step-tokens", 0], "0 is not from 1"),
        (["--report", "no/such/folder.html"], "there is no folder"),
        (["missing.jsonl"], "no such file"),
    ],
)
def test_a_mistake_gives_one_line(trace, flags, complaint):
    result = command("analyze", trace([(0, 512, [0])]), *flags)
    assert complaint in result.err
    assert (result.out, result.err.count("\n")) == ("", 1)
    assert result.status


def test_a_log_of_one_empty_prompt(tmp_path):
    log = write_log(tmp_path / "log.jsonl", [{"prompt": ""}])
    assert "No cache breakers" in command("analyze", log).out
