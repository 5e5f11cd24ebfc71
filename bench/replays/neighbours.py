"""Traffic that must be protected from other traffic: from a batch job, and from one tenant's flood."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from bench.replays.contest import FIRST_COME, STRONGEST, Contest, at_each_threshold
from bench.replays.fates import Fate
from bench.replays.grid import MIDDLE
from bench.replays.lab import SYNTHETIC, Case, Lab, Workload
from bench.replays.targets import Check, label, listed, report
from sim.baselines.programs import programs_of
from sim.traces.mixing import MIXES, TrafficClass, parts_of
from sim.traces.trace import Trace

BASELINES = (*STRONGEST, "engine-priority+exact", "llm-d-flow+exact", "dynamo-queue+exact")
"""The strongest, and the others that know of priorities or tenants."""
INTERACTIVE_LOAD = 0.7
POINTS_LOST = 2
FLOOD_LOAD, OTHERS_LOAD = 5, 0.5
FLOODER = "noisy"
_OTHER_TENANTS = 4
_NARROW_GATES = (0.2, 0.3, 0.4)  # beside a batch job, flow control needs thresholds below its usual ones
_THROTTLED, _THROTTLES = "lmetric+exact", (4, 8, 16, 32, 64)


class BatchTrial(NamedTuple):
    name: str
    source: str
    block_tokens: int | None = None

    def case(self, lab: Lab, open_requests: int = 512) -> Case:
        interactive, job = MIXES["interactive-batch"]
        jobs = [replace(job, concurrency=open_requests)] if open_requests else []
        load = INTERACTIVE_LOAD * _capacity(lab, Case(self.source, setup=MIDDLE))
        case = Case((replace(interactive, sources=(self.source,)), *jobs), setup=MIDDLE)
        return case.at(load).under(block_tokens=self.block_tokens)

    def checks(self, lab: Lab) -> list[Check]:
        """A baseline does as well if it comes as close as we must to what we attain alone, or as we do."""
        case = self.case(lab)
        alone, ours = lab.fates(self.case(lab, 0).by(lab.ours)), lab.fates(case.by(lab.ours))
        enough = min(_attainment(alone) - POINTS_LOST, _attainment(ours))

        def against(measure: str, cases: dict[str, Case], **bounds: float) -> Check:
            runs = {name: lab.fates(each) for name, each in cases.items()}
            able = [
                (_batch_throughput(run), name) for name, run in runs.items() if _attainment(run) >= enough
            ]
            points, nearest = max((_attainment(run), name) for name, run in runs.items())
            nobody = (0.0, f"None does as well; {nearest} attains {points:.1f}%")
            return Check(measure, _batch_throughput(ours), *max(able, default=nobody), **bounds)

        rivals = at_each_threshold(case, BASELINES)
        rivals += [case.by("llm-d-flow+exact").under(threshold_scale=scale) for scale in _NARROW_GATES]
        throttled = {f"`{_THROTTLED}`, {n} open": self.case(lab, n).by(_THROTTLED) for n in _THROTTLES}
        return [
            Check("Interactive attainment (%)", _attainment(ours), _attainment(alone), "Ours with no job"),
            Check("Points of attainment lost", _attainment(alone) - _attainment(ours), most=POINTS_LOST),
            against("Batch throughput (requests/s)", {label(each): each for each in rivals}, least=1.5),
            against("The same, against a job that is throttled by hand", throttled),
        ]


# In the batch's own blocks of 16 tokens, the synthetic trace's long prompts would be slow to replay.
BATCH_TRIALS = [BatchTrial("chat", "chat"), BatchTrial("synthetic", SYNTHETIC, block_tokens=128)]


def batch(lab: Lab) -> None:
    note = (
        "The job is the `batch` workload at a lower priority, with 512 requests open. Its throughput is "
        f"taken while interactive requests arrive. {listed(BASELINES)}"
    )
    report(lab, f"At {INTERACTIVE_LOAD} of capacity, beside an endless batch job", BATCH_TRIALS, note)


@dataclass(frozen=True)
class Flood:
    """Four tenants share a trace's conversations, while a fifth sends copies of all of it, much faster.

    They are one class, as tenants are when nothing is configured. The copies share no prefixes.
    """

    source: str
    copies: int = 3

    def __call__(self, load: Callable[[Workload], Trace]) -> Trace:
        mix = load(tuple(TrafficClass(str(number), (self.source,)) for number in range(self.copies + 1)))
        others, *copies = (part.numbers for part in parts_of(mix))
        seconds, speed = mix.requests[others[-1]].at, FLOOD_LOAD / OTHERS_LOAD
        conversations = programs_of(mix).ids
        requests = [
            replace(mix.requests[number], tenant=f"tenant-{conversations[number] % _OTHER_TENANTS + 1}")
            for number in others
            if mix.requests[number].at <= self.copies * seconds / speed
        ] + [
            replace(
                mix.requests[number], at=(copy * seconds + mix.requests[number].at) / speed, tenant=FLOODER
            )
            for copy, numbers in enumerate(copies)
            for number in numbers
        ]
        requests.sort(key=lambda request: request.at)
        return Trace(mix.name, mix.block_tokens, False, requests, mix.segments, mix.skipped)


@dataclass(frozen=True)
class WithoutFlooder:
    workload: Workload

    def __call__(self, load: Callable[[Workload], Trace]) -> Trace:
        trace = load(self.workload)
        return replace(trace, requests=[each for each in trace.requests if each.tenant != FLOODER])


class FloodTrial(NamedTuple):
    """In `flooded`, the flood is ten times the other tenants' traffic."""

    name: str
    flooded: Case
    others: Workload
    """Traffic like the other tenants', which sets the pool's capacity."""

    def case(self, lab: Lab) -> Case:
        return self.flooded.at(OTHERS_LOAD * _capacity(lab, replace(self.flooded, workload=self.others)))

    def checks(self, lab: Lab) -> list[Check]:
        case = self.case(lab)
        ours = lab.fates(case.by(lab.ours))
        alone = lab.fates(replace(case, workload=WithoutFlooder(case.workload)).by(lab.ours))
        theirs = {each: lab.fates(each) for each in at_each_threshold(case, BASELINES)}
        start, *_, end = (fate.arrived_at for fate in ours if fate.tenant == FLOODER)

        def others(fates: list[Fate]) -> float:
            return 100 * fmean(
                f.on_time for f in fates if f.tenant != FLOODER and start <= f.arrived_at <= end
            )

        def requests(fates: list[Fate]) -> float:
            return len(_served(fates, start, end)) / (end - start)

        def tokens(fates: list[Fate]) -> float:
            return sum(fate.tokens for fate in _served(fates, start, end)) / (end - start)

        def best(score: Callable[[list[Fate]], float], among: Sequence[str] = BASELINES) -> tuple[float, str]:
            return max((score(run), label(each)) for each, run in theirs.items() if each.policy in among)

        checks = [
            Check("The others' attainment (%)", others(ours), others(alone), "Ours with no flood", 0.95),
            Check("The same, against the baselines", others(ours), *best(others)),
        ]
        for unit, score in (("requests", requests), ("tokens", tokens)):
            checks += [
                Check(f"Throughput ({unit}/s)", score(ours), *best(score), least=0.95),
                Check("The same, against first come, first served", score(ours), *best(score, FIRST_COME)),
            ]
        return checks


FLOOD_TRIALS = [
    FloodTrial("synthetic", Case(Flood(SYNTHETIC), setup=MIDDLE), SYNTHETIC),
    # Its flood has too few requests to keep 8 pods flooded for as long as a client waits.
    FloodTrial(
        "noisy-neighbour 2-pods",
        Case("noisy-neighbour", setup=MIDDLE).under(pods=2),
        WithoutFlooder("noisy-neighbour"),
    ),
]


def flood(lab: Lab) -> None:
    note = (
        f"Four other tenants together send {OTHERS_LOAD} of capacity. Every figure is taken while the flood "
        f"arrives, and clients give up after {MIDDLE.patience:g} s. {listed(BASELINES)} Those that "
        "reorder requests raise their throughput by leaving the costly ones unserved."
    )
    report(lab, f"One tenant sends {FLOOD_LOAD} times the pool's capacity", FLOOD_TRIALS, note)


def _capacity(lab: Lab, case: Case) -> float:
    return Contest(lab, case, STRONGEST).best.load


def _attainment(fates: list[Fate]) -> float:
    """In points."""
    return 100 * fmean(fate.on_time for fate in fates if fate.measured)


def _served(fates: list[Fate], start: float, end: float) -> list[Fate]:
    return [fate for fate in fates if fate.served and start < fate.ended_at <= end]


def _batch_throughput(fates: list[Fate]) -> float:
    start, *_, end = (fate.arrived_at for fate in fates if fate.measured)
    return sum(fate.background for fate in _served(fates, start, end)) / (end - start)
