"""What a replica's CPU goes on, and so how far replicas and pools can grow.

Two cores cannot saturate several replicas, so their CPU is measured, and a core's worth is worked out.
"""

import asyncio
import math
from random import Random

from bench.replays.markdown import table
from bench.replicas.feeder import feeder
from bench.replicas.fleet import Chats, client, cpu_per_call, replicas
from bench.replicas.picker import front_costs
from sim.pod.launch import launch_pods
from tests.valkey import Valkey

COUNTS = (1, 2, 3, 6)
FEW_PODS, MANY_PODS = 8, 64
PEER_REQUESTS = 20_000
REQUESTS_PER_POD = 2.0
OUTPUT_TOKENS = 300
USABLE_CORE = 0.7
SPLIT_SHARE = 0.5
"""A pool is too large once following it takes this share of a replica's usable CPU."""


async def _request_cost(pods: list[str], count: int, *options: str) -> tuple[float, float]:
    """The CPU seconds that all replicas together spend on one request, and the rate. Scrapes are off."""
    async with replicas(count, pods, "--probe-interval=600", *options) as fleet, client() as http:
        chats, deal = Chats(http), Random(0)
        return await cpu_per_call(fleet, lambda n: chats.turn(n, deal.choice(fleet).url), 64, 3)


async def _peer_cost(pods: list[str], redis: str) -> float:
    """CPU seconds for another replica's request, once there are enough to fill batches."""
    async with (
        feeder(pods, redis, 2500, 2500, 22_000) as source,
        replicas(1, pods, "--probe-interval=600", f"--redis={redis}") as [follower],
    ):
        await source.feed(PEER_REQUESTS // 2)
        before = follower.cpu_seconds
        await source.feed(PEER_REQUESTS)
        await asyncio.sleep(0.5)
        return (follower.cpu_seconds - before) / PEER_REQUESTS


async def _probe_cost(pods: list[str]) -> float:
    """CPU seconds a second for each pod. Up to 64 idle pods are probed as often as busy ones."""
    async with replicas(1, pods) as [replica]:
        before = replica.cpu_seconds
        await asyncio.sleep(5)
        return (replica.cpu_seconds - before) / 5 / len(pods)


async def scaling() -> None:
    async with launch_pods(MANY_PODS, "--time-scale=0") as pods, Valkey() as valkey:
        few = pods[:FEW_PODS]
        own, rate = await _request_cost(few, 1)
        shared = {n: await _request_cost(few, n, f"--redis={valkey.url}", f"--pool-name={n}") for n in COUNTS}
        peer = await _peer_cost(few, valkey.url)
        per_pod = max(0.0, (await _request_cost(pods, 1))[0] - own) / (MANY_PODS - FEW_PODS)
        probe = await _probe_cost(pods)
    _, token = await front_costs(picker=False)

    rows = [["1, no Redis", f"{rate:.0f}", f"{own * 1e6:.0f}", "", f"{1 / own:.0f}", f"{1 / own:.0f}"]]
    for count, (cost, rate) in shared.items():
        # Calls to Redis are capped, so what they take is a share of the core, not a cost of each request.
        work = own + (count - 1) * peer
        link = max(0.0, cost - work) * rate / count
        most = (1 - link) / work
        rows.append(
            [count, f"{rate:.0f}", f"{cost * 1e6:.0f}", f"{link:.0%}", f"{most:.0f}", f"{count * most:.0f}"]
        )
    columns = [
        "Replicas",
        "Requests/s offered",
        "CPU per request, all replicas (µs)",
        "Of each core, calling Redis",
    ]
    columns += ["Requests/s per replica", "Requests/s in all"]
    note = "14 KB chat requests, one-token replies. The last two columns are worked out for a core a replica."
    table("Adding replicas", columns, rows, note)

    following = REQUESTS_PER_POD * peer + probe
    rows = []
    for size in (16, 64, 128, 256, 512, 1024):
        serving = own - peer + OUTPUT_TOKENS * token + per_pod * (size - FEW_PODS)
        spare = USABLE_CORE - link - size * following
        needed = math.ceil(size * REQUESTS_PER_POD * serving / spare) if spare > 0 else "no number is enough"
        rows.append([size, f"{size * REQUESTS_PER_POD:.0f}", f"{link + size * following:.0%}", needed])
    note = (
        f"Worked out from {peer * 1e6:.0f} µs for another replica's request, {probe * 1e6:.0f} µs a second "
        f"for a pod's probes, {per_pod * 1e6:.1f} µs a request for each pod scored and {token * 1e6:.0f} µs "
        f"a streamed token, at {REQUESTS_PER_POD:g} requests/s a pod, {OUTPUT_TOKENS} tokens a reply and "
        f"{USABLE_CORE:.0%} of a core a replica. "
        f"Split the pool at about {(SPLIT_SHARE * USABLE_CORE - link) / following:.0f} pods."
    )
    table(
        "Growing the pool", ["Pods", "Requests/s", "Of each core, to follow the pool", "Replicas"], rows, note
    )
