"""Our policy against the baselines on one workload and pool, each baseline at its best threshold."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from bench.replays.lab import Case, Lab
from sim.baselines.catalogue import BASELINES, rule_of
from sim.replay.capacity import capacity, loads_of
from sim.replay.figures import Figures
from sim.replay.probe import ATTAINMENT, with_patience

QUICK_BASELINES = ("llm-d+exact", "lmetric+exact", "shortest-first+exact", "thunderagent+exact", "llm-d")
FIRST_COME = ("least-requests", "llm-d+exact", "lmetric+exact", "preble+exact")
"""These hold nothing back, and their pods serve requests in the order of arrival."""
STRONGEST = (*FIRST_COME, "shedding+exact", "shortest-first+exact", "thunderagent+exact")
"""For where all would take too long: the rules that lead on the grid, and the best that ignores caches."""


def at_each_threshold(case: Case, baselines: Iterable[str]) -> list[Case]:
    return [
        case.by(name).under(threshold_scale=scale)
        for name in baselines
        for scale in rule_of(name).THRESHOLD_SCALES
    ]


class Capacity(NamedTuple):
    load: float
    policy: str
    threshold_scale: float = 1.0


class Best(NamedTuple):
    value: float
    figures: Figures
    threshold_scale: float


class Contest:
    """The searches start from one another's results, in a fixed order, so a rerun repeats the same probes."""

    def __init__(self, lab: Lab, case: Case, baselines: Sequence[str] = ()) -> None:
        self.lab, self.case = lab, case
        self.baselines = baselines or (QUICK_BASELINES if lab.quick else BASELINES)
        self._trace = lab.trace(case.workload)
        self._one_priority = len({request.priority for request in self._trace.requests}) == 1
        self.loads = loads_of(self._trace, case.setup)

    @cached_property
    def capacities(self) -> dict[str, Capacity]:
        """Of each baseline."""
        usual = self.case.setup.slots(self._trace) or self.case.setup.pods / 8
        found = {"llm-d+exact": self._search(Capacity(usual, "llm-d+exact"))}
        start = found["llm-d+exact"].load or usual
        # A rule with a perfect view goes first, and shows where its plain twin lies.
        for name in sorted(map(self._standing_for, self.baselines), key=lambda name: "+" not in name):
            if name not in found:
                twin = found.get(self._standing_for(f"{name}+exact"))
                twin = twin or Capacity(start, name, rule_of(name).THRESHOLD_SCALES[0])
                found[name] = self._at_its_best(Capacity(twin.load or start, name, twin.threshold_scale))
        return {name: found[self._standing_for(name)]._replace(policy=name) for name in self.baselines}

    @property
    def best(self) -> Capacity:
        return max(self.capacities.values(), key=lambda each: each.load)

    @cached_property
    def ours(self) -> Capacity:
        return self._search(Capacity(self.best.load or self.loads.values[0], self.lab.ours))

    def at(self, load: float) -> Case:
        return replace(self.case, setup=self.loads.applied(self.case.setup, round(load, 4)))

    def best_at(self, case: Case, score: Callable[[Figures], float]) -> Best:
        """The baseline and threshold with the highest score on a case, such as one from `at`."""
        tried = at_each_threshold(case, dict.fromkeys(map(self._standing_for, self.baselines)))
        runs = zip(self.lab.figures(tried), tried, strict=True)
        return max(
            (Best(score(run), run, each.setup.threshold_scale) for run, each in runs),
            key=lambda best: best.value,
        )

    def _standing_for(self, name: str) -> str:
        """Some baselines are the same as another, and are not run twice."""
        if self._one_priority:
            name = name.replace("engine-priority", "llm-d")
        return "dynamo+exact" if name == "dynamo-lru+exact" else name

    def _at_its_best(self, guess: Capacity) -> Capacity:
        """One probe just above the best capacity so far rules a threshold out."""
        best, scales = self._search(guess), list(rule_of(guess.policy).THRESHOLD_SCALES)
        while above := next((load for load in self.loads.values if load > best.load), None):
            scales.remove(best.threshold_scale)
            case = self.case.by(guess.policy)
            setup = self.loads.applied(with_patience(case.setup), above)
            attained = {
                scale: self.lab.attainment(replace(case, setup=setup).under(threshold_scale=scale))
                for scale in scales
            }
            scales = sorted((scale for scale in scales if attained[scale] >= ATTAINMENT), key=attained.get)
            if not scales:
                break
            best = self._search(Capacity(above, guess.policy, scales[-1]), above=best.load)
        return best

    def _search(self, guess: Capacity, above: float = 0) -> Capacity:
        case = self.case.by(guess.policy).under(threshold_scale=guess.threshold_scale)
        loads = replace(self.loads, values=[load for load in self.loads.values if load > above])
        found = capacity(
            loads, case.setup, lambda setup: self.lab.attainment(replace(case, setup=setup)), guess.load
        )
        return guess._replace(load=found)
