"""Our policy against the baselines on one workload and pool: capacity, and figures at multiples of C."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from bench.replays.lab import CLAUDE_CODE, Case, Lab
from sim.baselines.catalogue import BASELINES
from sim.replay.figures import Figures
from sim.replay.sizing import ATTAINMENT, highest_passing

LOADS = (0.5, 0.8, 1.0, 1.1, 1.25, 1.5)
OVERLOADS = LOADS[2:]
HIGHER_IS_BETTER = {"goodput", "throughput", "slo_attainment", "hit_rate"}

# The most promising come first, which saves bisections. Dynamo's two differ only in their ledgers.
QUICK_BASELINES = ("llm-d+exact", "lmetric+exact", "dualmap+exact", "preble+exact", "llm-d")
ALL_BASELINES = tuple(
    name for name in dict.fromkeys(QUICK_BASELINES + BASELINES) if name != "dynamo-lru+exact"
)


class Comparison(NamedTuple):
    ours: float
    theirs: float
    baseline: str

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs if self.theirs else float("inf")


def best_at(figure: str, runs: Sequence[Figures]) -> Figures:
    return (max if figure in HIGHER_IS_BETTER else min)(runs, key=lambda run: getattr(run, figure))


def compare(figure: str, ours: Figures, theirs: Sequence[Figures]) -> Comparison:
    best = best_at(figure, theirs)
    return Comparison(getattr(ours, figure), getattr(best, figure), best.policy)


def baselines_of(lab: Lab) -> Sequence[str]:
    return QUICK_BASELINES if lab.quick else ALL_BASELINES


class Contest:
    def __init__(self, lab: Lab, case: Case, baselines: Sequence[str] = ()) -> None:
        self.lab, self.case, self.baselines = lab, case, baselines or baselines_of(lab)
        # Loads are searched on a grid: one conversation, or under 1% of a typical capacity.
        self._step = 1 if case.workload == CLAUDE_CODE else 0.0025 * case.setup.pods

    @cached_property
    def _best(self) -> tuple[int, str]:
        """One run just above the best capacity so far rules a baseline out; only the others are bisected."""
        guess = 5 * self.case.setup.pods if self.case.workload == CLAUDE_CODE else 128
        best = self._highest(self.case.by(self.baselines[0]), guess), self.baselines[0]
        for baseline in self.baselines[1:]:
            if self._passes(self.case.by(baseline), best[0] + 1):
                best = self._highest(self.case.by(baseline), best[0] + 1), baseline
        return best

    @property
    def c(self) -> float:
        return self._best[0] * self._step

    @property
    def c_holder(self) -> str:
        return self._best[1]

    def ours(self, load: float) -> Figures:
        return self.lab.figures([self.case.at(load * self.c)])[0]

    def theirs(self, load: float) -> list[Figures]:
        return self.lab.figures(self.case.by(name).at(load * self.c) for name in self.baselines)

    def compare(self, figure: str, load: float) -> Comparison:
        return compare(figure, self.ours(load), self.theirs(load))

    def capacity(self) -> Comparison:
        return Comparison(self._highest(self.case, self._best[0]) * self._step, self.c, self.c_holder)

    def best_overload_goodput(self) -> tuple[float, str]:
        by_baseline = zip(*map(self.theirs, OVERLOADS), strict=True)
        return max((sum(run.goodput for run in runs), runs[0].policy) for runs in by_baseline)

    def overload_goodput(self) -> Comparison:
        ours = self.lab.figures(self.case.at(load * self.c) for load in OVERLOADS)
        return Comparison(sum(run.goodput for run in ours), *self.best_overload_goodput())

    def _passes(self, case: Case, steps: int) -> bool:
        return self.lab.figures([case.at(steps * self._step)])[0].slo_attainment >= ATTAINMENT

    def _highest(self, case: Case, guess: int) -> int:
        return highest_passing(lambda steps: self._passes(case, steps), guess, limit=16 * guess)
