"""Capacity away from the grid: on the built-in workloads, and on pools of other sizes and kinds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from msgspec import structs

from bench.replays.contest import STRONGEST, Contest
from bench.replays.grid import MIDDLE
from bench.replays.lab import SYNTHETIC, Case, Lab, Workload
from bench.replays.targets import Check, label, listed, report
from sim.traces.mixing import TrafficClass, parts_of
from sim.traces.trace import Trace
from sim.traces.workloads import WORKLOADS


class CapacityTrial(NamedTuple):
    name: str
    case: Case
    least: float

    def checks(self, lab: Lab) -> list[Check]:
        contest = Contest(lab, self.case, STRONGEST)
        ours, best = contest.ours.load, contest.best
        against = label(self.case.by(best.policy).under(threshold_scale=best.threshold_scale))
        bounded = ", as high as the trace goes" * (best.load == contest.loads.values[-1])
        return [Check(f"Capacity ({contest.loads.unit}{bounded})", ours, best.load, against, self.least)]


@dataclass(frozen=True)
class SideBySide:
    """Copies of a built-in workload as one class. Each has its own seed, prefixes and conversations."""

    source: str
    copies: int

    def __call__(self, load: Callable[[Workload], Trace]) -> Trace:
        mix = load(tuple(TrafficClass(str(number), (self.source,)) for number in range(self.copies)))
        requests = [
            replace(request, conversation=request.conversation and request.conversation * self.copies + copy)
            for copy, part in enumerate(parts_of(mix))
            for request in mix.requests[part.numbers.start : part.numbers.stop]
        ]
        if not mix.closed_loop:
            requests.sort(key=lambda request: request.at)
        return Trace(mix.name, mix.block_tokens, mix.closed_loop, requests, mix.segments, mix.skipped)


# One copy of these meets the objective on 32 pods even when all of it arrives at once.
_ENLARGED = {
    (name, "32-pods"): SideBySide(name, copies)
    for name, copies in (("shared-prefix", 4), ("chat", 4), ("agent", 6))
}
_POOLS = {"4-pods": {"pods": 4}, "32-pods": {"pods": 32}, "mixed-speeds": {"pod_speeds": (1.0, 0.5)}}
WORKLOAD_TRIALS = [
    CapacityTrial(
        f"{workload} {pool}",
        Case(_ENLARGED.get((workload, pool), workload), setup=MIDDLE).under(**changes),
        least=0.98,
    )
    for pool, changes in _POOLS.items()
    for workload in WORKLOADS
]

_ENGINES = {
    "unstreamed": {"unstreamed_share": 1.0},
    **{
        f"{seats}-seats": {"profile": structs.replace(MIDDLE.profile, max_running=seats)} for seats in (4, 32)
    },
    "patient-clients": {"patience": 600.0},
}
ENGINE_TRIALS = [
    CapacityTrial(f"synthetic {name}", Case(SYNTHETIC, setup=MIDDLE).under(**changes), least=1.0)
    for name, changes in _ENGINES.items()
]


def workloads(lab: Lab) -> None:
    note = f"{listed(STRONGEST)} With mixed speeds, every second one of 8 pods is half as fast. "
    note += "On 32 pods, `shared-prefix`, `chat` and `agent` are several copies side by side."
    report(lab, "The built-in workloads", WORKLOAD_TRIALS, note)


def engines(lab: Lab) -> None:
    report(
        lab,
        "With no streamed replies, few seats a pod, or clients that wait ten minutes",
        ENGINE_TRIALS,
        listed(STRONGEST),
    )
