"""What a replica's CPU goes on, and so how far replicas and pools can grow.

Two cores cannot saturate several replicas, so their CPU is measured, and a core's worth is worked out.
"""

import asyncio
import math
from random import Random

from bench.replays.markdown import table
from bench.replicas.fleet import Chats, client, cpu_per_call, replicas
from bench.replicas.picker import front_costs
from sim.pod.launch import launch_pods
from tests.valkey import Valkey

COUNTS = (1, 2, 3, 6)
FEW_PODS, MANY_PODS = 8, 64
REQUESTS_PER_POD = 2.0
OUTPUT_TOKENS = 300
USABLE_CORE = 0.7
SPLIT_SHARE = 0.5
"""A pool is too large once following it takes this share of a replica's usable CPU."""


async def _request_cost(pods: list[str], count: int, *options: str) -> float:
    """The CPU seconds that all replicas together spend on one request. Scrapes are all but off."""
    async with replicas(count, pods, "--probe-interval=60", *options) as fleet, client() as http:
        chats, deal = Chats(http), Random(0)
        return (await cpu_per_call(fleet, lambda n: chats.turn(n, deal.choice(fleet).url), 64, 3))[0]


async def _probe_cost(pods: list[str]) -> float:
    """CPU seconds a second for each pod. Up to 64 idle pods are probed as often as busy ones."""
    async with replicas(1, pods) as [replica]:
        before = replica.cpu_seconds
        await asyncio.sleep(5)
        return (replica.cpu_seconds - before) / 5 / len(pods)


async def scaling() -> None:
    async with launch_pods(MANY_PODS, "--time-scale=0") as pods, Valkey() as valkey:
        few = pods[:FEW_PODS]
        alone = await _request_cost(few, 1)
        shared = {n: await _request_cost(few, n, f"--redis={valkey.url}", f"--pool-name={n}") for n in COUNTS}
        per_pod = max(0.0, await _request_cost(pods, 1) - alone) / (MANY_PODS - FEW_PODS)
        probe = await _probe_cost(pods)
    _, token = await front_costs(picker=False)
    rows = [
        [name, f"{cost * 1e6:.0f}", f"{1 / cost:.0f}", f"{count / cost:.0f}"]
        for name, count, cost in [("1, no Redis", 1, alone), *((n, n, cost) for n, cost in shared.items())]
    ]
    columns = ["Replicas", "CPU per own request (µs)", "Requests/s per replica", "Requests/s in all"]
    table("Adding replicas", columns, rows, "Chat requests of 14 KB with one-token replies; a core each.")

    peer = (shared[COUNTS[-1]] - shared[1]) / (COUNTS[-1] - 1)
    following = REQUESTS_PER_POD * peer + probe
    rows = []
    for size in (16, 64, 128, 256, 512, 1024):
        own = shared[1] - peer + OUTPUT_TOKENS * token + per_pod * (size - FEW_PODS)
        spare = USABLE_CORE - size * following
        needed = math.ceil(size * REQUESTS_PER_POD * own / spare) if spare > 0 else "no number is enough"
        rows.append([size, f"{size * REQUESTS_PER_POD:.0f}", f"{size * following:.0%}", needed])
    note = (
        f"Worked out from {peer * 1e6:.0f} µs for another replica's request, {probe * 1e6:.0f} µs a second "
        f"for a pod's probes, {per_pod * 1e6:.1f} µs a request for each pod scored and {token * 1e6:.0f} µs "
        f"a streamed token, at {REQUESTS_PER_POD:g} requests/s a pod, {OUTPUT_TOKENS} tokens a reply and "
        f"{USABLE_CORE:.0%} of a core a replica. "
        f"Split the pool at about {SPLIT_SHARE * USABLE_CORE / following:.0f} pods."
    )
    table(
        "Growing the pool", ["Pods", "Requests/s", "Of each core, to follow the pool", "Replicas"], rows, note
    )
