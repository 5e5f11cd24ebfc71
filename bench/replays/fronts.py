"""Attainment near capacity through the real proxy and the real picker, against the offline replay.

The routers run side by side in real time, each over its own simulated pods, for about three minutes.
"""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

import uvloop

from bench.replays.contest import Contest
from bench.replays.grid import MIDDLE
from bench.replays.lab import SYNTHETIC, Case, Lab, Workload
from bench.replays.markdown import table
from bench.rig.process import free_ports
from bench.rig.routers import objective_flags
from router.cli.launch import launch_router
from sim.pod.launch import launch_pods
from sim.replay.figures import Figures
from sim.replay.live import LiveReplay
from sim.scenario.setup import Feedback
from sim.traces.trace import Trace
from tests.envoy import envoy

PODS, REQUESTS = 4, 900
LOAD = 0.95  # of our own capacity on these requests
ROUTERS = (("default", "Proxy"), ("default", "Picker"), ("least-requests", "Proxy"))
_FIGURES = {
    "Attainment": ("slo_attainment", ".1%"),
    "Token attainment": ("token_attainment", ".1%"),
    "Hit rate": ("hit_rate", ".1%"),
    "Median TTFT (s)": ("ttft_p50", ".2f"),
    "p99 TTFT (s)": ("ttft_p99", ".2f"),
    "Refused": ("refused", "d"),
    "Gave up": ("gave_up", "d"),
}


@dataclass(frozen=True)
class Opening:
    workload: Workload
    requests: int

    def __call__(self, load: Callable[[Workload], Trace]) -> Trace:
        trace = load(self.workload)
        return replace(trace, requests=trace.requests[: self.requests])


def fronts(lab: Lab) -> None:
    case = Case(Opening(SYNTHETIC, REQUESTS), setup=MIDDLE).under(pods=PODS, feedback=Feedback.CACHED)
    contest = Contest(lab, case, ["llm-d+exact"])
    case = contest.at(LOAD * contest.ours.load)
    offline = lab.figures(case.by(policy) for policy, _ in ROUTERS)
    live = uvloop.run(_side_by_side(lab.trace(case.workload), case))
    rows = [
        [f"`{policy}`", front]
        + [" / ".join(format(getattr(run, name), form) for run in runs) for name, form in _FIGURES.values()]
        for (policy, front), *runs in zip(ROUTERS, live, offline, strict=True)
    ]
    note = (
        f"The first {REQUESTS} requests of {SYNTHETIC} on {PODS} simulated pods, at speed "
        f"{case.setup.speed:g}, which is {LOAD} of our capacity on them. "
        "The picker is behind a real Envoy."
    )
    table("Near capacity, live / offline", ["Policy", "Front", *_FIGURES], rows, note)


async def _side_by_side(trace: Trace, case: Case) -> list[Figures]:
    """No traffic starts until every process has, as starting one would hold up the others."""
    async with AsyncExitStack() as stack:
        urls = [await _start(stack, trace, case.by(policy), front) for policy, front in ROUTERS]
        runs = await asyncio.gather(*(LiveReplay(trace, case.setup, url).run() for url in urls))
    return [run.figures for run in runs]


async def _start(stack: AsyncExitStack, trace: Trace, case: Case, front: str) -> str:
    [port] = free_ports(1)
    options = [f"--policy={case.policy}", *objective_flags(case.setup.slo)]
    options += [f"--ext-proc-port={port}"] * (front == "Picker")
    pods = await stack.enter_async_context(launch_pods(PODS, f"--block-size={trace.block_tokens}"))
    router = await stack.enter_async_context(launch_router(pods, *options))
    return await stack.enter_async_context(envoy(port)) if front == "Picker" else router.url
