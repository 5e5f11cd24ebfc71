"""Capacity away from the grid: on the built-in workloads, and on pools of other sizes and kinds."""

from typing import NamedTuple

from msgspec.structs import replace

from bench.replays.contest import STRONGEST, Contest
from bench.replays.grid import MIDDLE
from bench.replays.lab import SYNTHETIC, Case, Lab
from bench.replays.targets import Check, label, listed, report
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


_POOLS = {"4-pods": {"pods": 4}, "32-pods": {"pods": 32}, "mixed-speeds": {"pod_speeds": (1.0, 0.5)}}
WORKLOAD_TRIALS = [
    CapacityTrial(f"{workload} {pool}", Case(workload, setup=MIDDLE).under(**changes), least=0.98)
    for pool, changes in _POOLS.items()
    for workload in WORKLOADS
]

_ENGINES = {
    "unstreamed": {"unstreamed_share": 1.0},
    **{f"{seats}-seats": {"profile": replace(MIDDLE.profile, max_running=seats)} for seats in (4, 32)},
}
ENGINE_TRIALS = [
    CapacityTrial(f"synthetic {name}", Case(SYNTHETIC, setup=MIDDLE).under(**changes), least=1.0)
    for name, changes in _ENGINES.items()
]


def workloads(lab: Lab) -> None:
    note = f"{listed(STRONGEST)} With mixed speeds, every second one of 8 pods is half as fast."
    report(lab, "The built-in workloads", WORKLOAD_TRIALS, note)


def engines(lab: Lab) -> None:
    report(lab, "With no streamed replies, and with few seats a pod", ENGINE_TRIALS, listed(STRONGEST))
