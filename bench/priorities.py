"""Urgent requests beside an endless batch job, on real vLLM servers with few seats.

Nothing is configured but the objective: both come from one client, and differ in vLLM's `priority`.
Prompts and the objective are sized from the first server's speed.
"""

import asyncio
import re
import secrets
import sys
from dataclasses import replace
from random import Random

import aiohttp

from bench.replays.markdown import table
from bench.rig.routers import objective_flags
from router.cli.launch import launch_router
from scorer.objectives import Objective
from sim.replay.live import LiveReplay
from sim.scenario.setup import Setup
from sim.traces.mixing import Mix, Part, TrafficClass
from sim.traces.trace import Limits, Request, TraceBuilder

POLICIES = ("default", "least-requests")
OPEN_A_SERVER = 8  # twice its seats
BATCH_PREFILL_SECONDS, URGENT_PREFILL_SECONDS = 1.5, 0.5
URGENT_EVERY_SECONDS = 5  # on each server
REPLY_TOKENS = 16
_TRIAL_TOKENS, _MOST_TOKENS = 256, 2048
_BATCH_PROMPTS = 2000


def _trace(requests):
    builder = TraceBuilder("priorities", Limits())
    builder.expect(16, closed_loop=False)
    for request in requests:
        builder.add_unshared(request)
    return builder.build()


def _unseen(setup):
    """Another seed gives other text, which no server has cached."""
    return replace(setup, seed=secrets.randbits(32))


async def _idle_speeds(url, key):
    """Seconds for a prompt token and for a step. The first request only warms the server up."""
    trace = _trace([Request(0, _TRIAL_TOKENS, REPLY_TOKENS)])
    runs = [await LiveReplay(trace, _unseen(Setup()), url).run(api_key=key) for _ in range(2)]
    return runs[-1].figures.ttft_mean / _TRIAL_TOKENS, runs[-1].figures.tpot_mean


def _traffic(servers, seconds, batch_tokens, urgent_tokens):
    random, gap = Random(0), URGENT_EVERY_SECONDS / servers
    requests = [Request(0, batch_tokens, REPLY_TOKENS, priority=10) for _ in range(_BATCH_PROMPTS)]
    for number in range(round(seconds / gap)):
        requests.append(Request((number + random.random()) * gap, urgent_tokens, REPLY_TOKENS))
    trace = _trace(requests)
    batch = TrafficClass("batch", concurrency=OPEN_A_SERVER * servers, background=True)
    parts = (
        Part(batch, range(_BATCH_PROMPTS), False),
        Part(TrafficClass("urgent"), range(_BATCH_PROMPTS, len(requests)), False),
    )
    return Mix(**vars(trace), parts=parts)


async def _requests_seen(urls):
    """By the servers' HTTP layer, which also counts those that were cancelled."""
    seen = 0.0
    for url in urls:
        async with aiohttp.request("GET", f"{url}/metrics") as response:
            found = re.findall(
                r'\nhttp_requests_total\{handler="/v1/completions".* (\S+)', await response.text()
            )
        seen += sum(map(float, found))
    return seen


async def _rows(urls, key, policy, trace, setup):
    print(f"running {policy}...", file=sys.stderr)
    before = await _requests_seen(urls)
    async with launch_router(
        urls, f"--policy={policy}", f"--probe-api-key={key}", *objective_flags(setup.slo)
    ) as router:
        live = LiveReplay(trace, _unseen(setup), router.url)
        groups = (await live.run(api_key=key)).figures.by_class
    await asyncio.sleep(0.5)  # a server counts a request just after its reply
    counts = [len(live._jobs), f"{await _requests_seen(urls) - before:.0f}", live.failures.total()]
    return [
        [f"`{policy}`", name, group.requests]
        + [f"{each or 0:.1f}" for each in (group.ttft_p50, group.ttft_p99, group.longest_wait)]
        + [f"{group.slo_attainment:.0%}", f"{group.throughput:.2f}"]
        for name, group in groups.items()
    ], [f"`{policy}`", *counts]


async def compare(urls, key, seconds):
    token_seconds, step_seconds = await _idle_speeds(urls[0], key)
    batch_tokens, urgent_tokens = (
        min(round(each / token_seconds), _MOST_TOKENS)
        for each in (BATCH_PREFILL_SECONDS, URGENT_PREFILL_SECONDS)
    )
    # There is time to wait for a seat, and for two batch prompts to be prefilled during the reply.
    slo = Objective(5, 1000 * token_seconds, 3 * step_seconds + 2 * BATCH_PREFILL_SECONDS / REPLY_TOKENS)
    trace = _traffic(len(urls), seconds, batch_tokens, urgent_tokens)
    results = [await _rows(urls, key, policy, trace, Setup(slo=slo)) for policy in POLICIES]
    table(
        "Urgent requests beside a batch job",
        [
            "Policy",
            "Traffic",
            "Measured",
            "p50 TTFT (s)",
            "p99 (s)",
            "Longest (s)",
            "Attainment",
            "Requests/s",
        ],
        [row for rows, _ in results for row in rows],
        f"The job keeps {OPEN_A_SERVER} prompts of {batch_tokens} tokens open for each server, and urgent "
        f"ones have {urgent_tokens}. Replies have {REPLY_TOKENS}. The objective is {slo.ttft:g} s, plus "
        f"{slo.ttft_per_1k:.2f} s for each 1,000 prompt tokens, and {slo.token_seconds:.2f} s a later token.",
    )
    table("Requests", ["Policy", "Sent", "Seen by the servers", "Failed"], [counts for _, counts in results])
