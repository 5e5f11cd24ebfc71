"""Coverage-guided fuzzing of the parsers, with atheris: `make fuzz`.

    python -m bench.fuzz TARGET FOLDER [libFuzzer's options]

The corpus grows in FOLDER, and an input that breaks a rule is left beside it.
"""

import gzip
import json
import math
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(include=["scorer", "router", "sim"]):
    from router.engines.vllm.metrics import MOST_RANKS, read_page
    from router.engines.vllm.replies import VllmReply
    from router.tenants.schema import read_roster
    from scorer.errors import UserError
    from scorer.events import Outcome, Request
    from scorer.objectives import Objective
    from scorer.prompt.formats import Api, read_prompt
    from scorer.scheduler import Scheduler
    from scorer.settings import Settings
    from scorer.tickets import Ticket
    from sim.traces.load import load_trace
    from tests.sim.traces.samples import SAMPLES

RECORDINGS = Path(__file__).parents[1] / "tests" / "recordings"
PARTS = [
    {"type": "text", "text": "x-anthropic-billing-header: 1\nb", "cache_control": {}},
    {"type": "image_url", "image_url": {"url": "u"}},
    {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "thinking", "thinking": "t"}]},
]
CALL = {"function": {"name": "f", "arguments": "{}"}}
BODIES = [
    {"model": "m", "prompt": [[1, 2], "a"], "cache_salt": "s", "max_tokens": 1, "n": 2, "stream": True},
    {"system": PARTS, "tools": [CALL], "thinking": {"type": "disabled"}, "messages": [{"content": PARTS}]},
    {"messages": [{"role": "system", "content": "a"}, {"role": "assistant", "tool_calls": [CALL]}]},
    {"instructions": "i", "reasoning": {"effort": "low"}, "input": [{"type": "a_output", "output": PARTS}]},
]
TURN = {"t": 0.0, "in": 130, "out": 5, "hash_ids": [1, 2], "think_time": 1, "api_time": 1, "model": "m"}
ROW = {"timestamp": 1, "input_length": 600, "output_length": 5}
CAPTURED = ROW | {"capture_version": 1, "engine_block_size": 16, "passages": [[1, 500], [2, 100]]}
TRACES = [
    [ROW | {"hash_ids": [1, 2]}, ROW | {"hash_ids": [1, 3], "block_size": 512}],
    [ROW | {"chat_id": 1, "parent_chat_id": -1, "turn": 1, "input_length": 20, "hash_ids": [1, 2]}],
    [
        {
            "block_size": 64,
            "tool_tokens": 64,
            "requests": [TURN, {"type": "subagent", "t": 1, "requests": [TURN]}],
        }
    ],
    [CAPTURED, CAPTURED | {"echo": [2, 5], "passages": [[1, 500], [2, 100], [3, 9]], "input_length": 609}],
    [{"url": "/v1/messages", "timestamp": "2025-01-01T00:00:00Z", "body": BODIES[2]}, BODIES[0]],
    *SAMPLES.values(),
    [SAMPLES["sharegpt"]],
]
TABLE = b"Timestamp,Session ID,Request tokens,Response tokens\n5,a,472,18\n2026-03-02 09:15:00,,1087,2\n"
CONFIG = (
    (Path(__file__).parents[1] / "docs" / "tenants.md").read_bytes().split(b"```yaml")[1].split(b"```")[0]
)
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    0.5,
    1e308,
    2**31,
    2**63,
    2**64,
    10**40,
    "",
    "1",
    "nan",
    "\ud800",
    [],
    {},
    [[]],
    [{}],
]


def serve_one(chain=None, max_tokens=None, usage=None, scrapes=()):
    """Whatever a parser gives, the scheduler must be able to take."""
    scheduler = Scheduler(Settings(max_wait=0))
    engine = scheduler.add_engine("pod")
    for now, scrape in enumerate([*scrapes, None, None]):
        if scrape:
            scheduler.scraped(engine, scrape, now)
        ticket = Ticket(Request(chain or USUAL.chain, max_tokens=max_tokens))
        assert scheduler.submit(ticket, now)
        assert all(math.isfinite(cost.total) for cost in ticket.costs)
        scheduler.finish(ticket, now + 0.5, Outcome.DONE, *([usage] if usage else []))
    assert engine.load.in_flight == engine.ledger.pinned == 0


USUAL = read_prompt(Api.COMPLETIONS, json.dumps({"prompt": "abc " * 100}).encode())


def prompt(data):
    for api in Api:
        read = read_prompt(api, data)
        (read.model or "").encode()
        if read.chain:
            assert read.chain.size == len(read.text)
            serve_one(read.chain, read.max_tokens)


def config(data):
    try:
        read_roster(data, Objective())
    except UserError as error:
        assert len(str(error).splitlines()) == 1


def usage(data):
    for api in (Api.CHAT, Api.RESPONSES, Api.MESSAGES):
        reply, step = VllmReply(api, data.startswith((b"data", b"event"))), 1 + sum(data[-2:]) * 4
        assert sum(reply.feed(data[at : at + step]) for at in range(0, len(data), step)) <= 1
        assert reply.ended_in_error in (True, False)
        found = reply.usage()
        assert (found.cached_tokens or 0) <= (found.prompt_tokens or 0)
        serve_one(usage=found)


def metrics(data):
    engines = read_page(data, 0).engines
    assert len(engines) <= MOST_RANKS
    serve_one(scrapes=engines.values())


def traces(data):
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as file, suppress(UserError):
        file.write(data)
        file.flush()
        trace = load_trace([file.name])
        for request in trace.requests:
            assert 0 <= request.at < math.inf and request.output_tokens > 0
            assert sum(trace.segments.tokens[segment] for segment in request.path) == request.prompt_tokens


def mutate_json(data, most, seed):
    """Random bytes rarely stay JSON, so half the time one value is swapped, dropped or repeated."""
    random = Random(seed)
    try:
        records = [json.loads(line) for line in data.splitlines()] if seed % 2 else []
        places, unseen = [], [records]
        while unseen:
            holder = unseen.pop()
            for key in holder if isinstance(holder, dict) else range(len(holder)):
                places.append((holder, key))
                unseen += [holder[key]] if isinstance(holder[key], dict | list) else []
        (holder, key), (other, other_key) = random.choice(places), random.choice(places)
    except (ValueError, IndexError, RecursionError):
        return atheris.Mutate(data, most)
    value = random.choice([random.choice(ODD_VALUES), json.loads(json.dumps(other[other_key]))])
    if random.random() < 0.2:
        del holder[key]
    elif isinstance(holder, list) and random.random() < 0.5:
        holder.append(value)
    else:
        holder[other_key if isinstance(holder, dict) and isinstance(other, dict) and seed % 3 else key] = (
            value
        )
    return _lines(records)[:most]


def _lines(records):
    return "\n".join(map(json.dumps, records)).encode()


def _pages():
    wanted = (b"vllm:num_requests_", b"vllm:kv_", b"vllm:prefix_", b"vllm:cache_", b"process_start")
    for path in RECORDINGS.glob("metrics*.gz"):
        yield b"\n".join(
            line for line in gzip.decompress(path.read_bytes()).split(b"\n") if line.startswith(wanted)
        )


TARGETS = {
    "prompt": (prompt, [_lines([body]) for body in BODIES], {"custom_mutator": mutate_json}),
    "usage": (usage, [path.read_bytes()[-2000:] for path in RECORDINGS.glob("*/*")], {}),
    "metrics": (metrics, _pages(), {}),
    "config": (config, [CONFIG, b"tenants: {a: &a {weight: 2}, b: {<<: [*a]}}"], {}),
    "traces": (traces, [*map(_lines, TRACES), TABLE], {"custom_mutator": mutate_json}),
}

if __name__ == "__main__":
    _, name, folder, *options = sys.argv
    check, seeds, settings = TARGETS[name]
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        Path(folder, f"seed-{number}").write_bytes(seed)
    atheris.Setup(
        [sys.argv[0], folder, f"-artifact_prefix={folder}-", "-timeout=10", *options], check, **settings
    )
    atheris.Fuzz()
