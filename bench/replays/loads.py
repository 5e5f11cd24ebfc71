"""Service below capacity and past it. Loads are multiples of the best baseline's capacity on the grid."""

import math
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from bench.replays.contest import FIRST_COME, STRONGEST, Contest, at_each_threshold
from bench.replays.fates import Fate
from bench.replays.grid import CELLS, COLUMNS, MIDDLE, Cell, times_capacity
from bench.replays.lab import CLAUDE_CODE, SYNTHETIC, Case, Lab
from bench.replays.targets import Check, label, listed, report
from scorer.objectives import Objective
from sim.replay.figures import Figures

OVERLOAD = 1.5
LOOSE = Objective(ttft=600, ttft_per_1k=10, token_seconds=10)
CROWD = 2000
SLOWDOWN = 8  # an idle step is then longer than the objective for a token


class HalfTrial(NamedTuple):
    name: str
    trace: str
    objective: Objective

    def case(self, lab: Lab) -> Case:
        return times_capacity(lab, self.trace, 0.5).under(slo=self.objective)

    def checks(self, lab: Lab) -> list[Check]:
        """A loose objective would only switch the baselines' thresholds off, so they keep the middle one."""
        case = self.case(lab)
        rivals = at_each_threshold(case.under(slo=MIDDLE.slo), STRONGEST)
        ours, *theirs = lab.figures([case.by(lab.ours), *rivals])
        whole = [(run, label(each)) for run, each in zip(theirs, rivals, strict=True) if not _failed(run)]
        means = {
            "Mean first token (s)": attrgetter("ttft_mean"),
            "Mean end to end (s)": attrgetter("e2e_mean"),
        }
        return [
            Check(measure, mean(ours), *min((mean(run), name) for run, name in whole), most=1.1)
            for measure, mean in means.items()
        ] + [Check("Refused or given up", _failed(ours), most=0)]


HALF_TRIALS = [
    HalfTrial(f"{trace} {name}", trace, objective)
    for trace in ("synthetic", "conversation")
    for name, objective in {"middle": MIDDLE.slo, "loose": LOOSE}.items()
]


def half(lab: Lab) -> None:
    note = (
        f"{listed(STRONGEST)} One that refuses any request is left out. The loose objective is "
        f"{LOOSE.ttft:g} s for the first token and {LOOSE.token_seconds:g} s for each later one."
    )
    report(lab, "At half of capacity", HALF_TRIALS, note)


class OverloadTrial(NamedTuple):
    name: str
    cell: Cell

    def case(self, lab: Lab) -> Case:
        contest = Contest(lab, self.cell.case)
        return contest.at(OVERLOAD * contest.best.load)

    def checks(self, lab: Lab) -> list[Check]:
        case = self.case(lab)
        ours = lab.result(case.by(lab.ours)).figures
        best = Contest(lab, self.cell.case).best_at(case, attrgetter("token_goodput"))
        against = label(case.by(best.figures.policy).under(threshold_scale=best.threshold_scale))
        return [
            Check("Token goodput (tokens/s)", ours.token_goodput, best.value, against, least=1.1),
            Check("Refused or given up (%)", *(100 * _failed(r) / r.requests for r in (ours, best.figures))),
        ]


OVERLOAD_TRIALS = [OverloadTrial(str(cell), cell) for cell in CELLS]


def overload(lab: Lab) -> None:
    trials = [trial for trial in OVERLOAD_TRIALS if trial.cell.column == COLUMNS[1] or lab.cells]
    report(lab, f"At {OVERLOAD} times capacity, with clients that give up", trials)


class PatientTrial(NamedTuple):
    name: str
    load: Callable[[Lab, str], Case]
    trace: str = "synthetic"

    def case(self, lab: Lab) -> Case:
        return self.load(lab, self.trace).under(patience=math.inf)

    def checks(self, lab: Lab) -> list[Check]:
        case = self.case(lab)
        ours = lab.fates(case.by(lab.ours))
        # Shedding is `llm-d+exact` wherever it refuses nothing.
        rivals = at_each_threshold(case, [name for name in STRONGEST if name != "shedding+exact"])
        theirs = {each: lab.fates(each) for each in rivals}
        best = max((_throughput(fates), label(each)) for each, fates in theirs.items())
        checks = [
            Check("Refused", sum(not fate.served for fate in ours), most=0),
            Check("Throughput (requests/s)", _throughput(ours), *best, least=0.98),
        ]
        for kind, follow_up, most in (("follow-up", True, 2), ("new conversation", False, 4)):
            best = min((_longest_wait(theirs[case.by(name)], follow_up), f"`{name}`") for name in FIRST_COME)
            checks.append(
                Check(f"Longest wait, {kind} (s)", _longest_wait(ours, follow_up), *best, most=most)
            )
        return checks


def _overloaded(lab: Lab, trace: str) -> Case:
    return times_capacity(lab, trace, OVERLOAD)


def _crowded(_lab: Lab, trace: str) -> Case:
    return Cell(trace, COLUMNS[1]).case.under(concurrency=CROWD)


def _too_slow(lab: Lab, trace: str) -> Case:
    """The profile is slowed, and not `pod_speeds`, as baselines are calibrated from the profile."""
    slow = replace(MIDDLE, pod_speeds=(1 / SLOWDOWN,)).engines(lab.trace(SYNTHETIC))[0].profile
    return times_capacity(lab, trace, 1 / SLOWDOWN).under(profile=slow)


PATIENT_TRIALS = [
    PatientTrial("synthetic overload", _overloaded),
    PatientTrial("synthetic crowd", _crowded),
    PatientTrial("synthetic slow-pods", _too_slow),
    PatientTrial("conversation overload", _overloaded, "conversation"),
]


def patient(lab: Lab) -> None:
    note = (
        f"`overload` is {OVERLOAD} times capacity, and `crowd` keeps {CROWD:,} requests open. "
        f"`slow-pods` makes both the pods and the traffic at capacity {SLOWDOWN} times slower, so that even "
        "an idle pod's tokens are late. Every request counts, and throughput runs until the last has ended. "
        f"{listed(STRONGEST)} First come, first served is the best of those that hold nothing back."
    )
    report(lab, "With clients that never give up", PATIENT_TRIALS, note)


AGENTS_A_POD = (5, 7.5, 10, 15, 25)
"""The loads among which our peak goodput is sought."""


def agents_case(conversations_a_pod: float) -> Case:
    return Case(CLAUDE_CODE, setup=MIDDLE).under(patience=math.inf).at(conversations_a_pod * MIDDLE.pods)


class AgentTrial(NamedTuple):
    name: str
    conversations_a_pod: int

    def case(self, _lab: Lab) -> Case:
        return agents_case(self.conversations_a_pod)

    def checks(self, lab: Lab) -> list[Check]:
        case = self.case(lab)
        ours, checks = lab.result(case.by(lab.ours)).figures, []
        for names, least in ((["llm-d+exact"], 1.4), (["thunderagent", "thunderagent+exact"], 1.0)):
            rivals = at_each_threshold(case, names)
            best, each = max(zip(lab.figures(rivals), rivals, strict=True), key=lambda it: it[0].throughput)
            checks += [
                Check("Throughput (requests/s)", ours.throughput, best.throughput, label(each), least),
                Check("Longest wait (s)", ours.longest_wait, best.longest_wait, label(each)),
            ]
        runs = lab.figures(agents_case(load).by(lab.ours) for load in AGENTS_A_POD)
        peak, load = max(zip((run.goodput for run in runs), AGENTS_A_POD, strict=True))
        return [*checks, Check("Goodput (requests/s)", ours.goodput, peak, f"Ours at {load:g} a pod", 0.75)]


AGENT_TRIALS = [AgentTrial(f"claude-code {load}-a-pod", load) for load in (15, 25)]


def agents(lab: Lab) -> None:
    report(lab, "More conversations than the caches hold", AGENT_TRIALS, "Clients never give up.")


def _failed(run: Figures) -> int:
    return run.refused + run.gave_up


def _throughput(fates: list[Fate]) -> float:
    """Of the whole run: over a part of it, serving the cheapest requests first would look faster."""
    return sum(fate.served for fate in fates) / max(fate.ended_at for fate in fates)


def _longest_wait(fates: list[Fate], follow_up: bool) -> float:
    return max((fate.wait for fate in fates if fate.follow_up == follow_up), default=0.0)
