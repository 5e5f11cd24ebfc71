"""Traffic that must be protected from other traffic: from a batch job, and from one tenant's flood."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from bench.replays.contest import STRONGEST, Contest, at_each_threshold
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


class BatchTrial(NamedTuple):
    name: str
    source: str
    block_tokens: int | None = None

    def case(self, lab: Lab, batch: bool = True) -> Case:
        interactive, job = MIXES["interactive-batch"]
        classes = (replace(interactive, sources=(self.source,)), *[job] * batch)
        load = INTERACTIVE_LOAD * _capacity(lab, Case(self.source, setup=MIDDLE))
        return Case(classes, setup=MIDDLE).at(load).under(block_tokens=self.block_tokens)

    def checks(self, lab: Lab) -> list[Check]:
        """A baseline does as well if it comes as close as we must to what we attain alone, or as we do."""
        case = self.case(lab)
        alone, ours = lab.fates(self.case(lab, batch=False).by(lab.ours)), lab.fates(case.by(lab.ours))
        enough = min(_attainment(alone) - POINTS_LOST, _attainment(ours))
        theirs = [
            (_batch_throughput(fates), _attainment(fates), label(each))
            for each in at_each_threshold(case, BASELINES)
            for fates in [lab.fates(each)]
        ]
        best, _, holder = max(
            (each for each in theirs if each[1] >= enough), default=(0, 0, "None does as well")
        )
        nearest, attainment, name = max(theirs, key=lambda each: each[1])
        return [
            Check("Points of attainment lost", _attainment(alone) - _attainment(ours), most=POINTS_LOST),
            Check("Batch throughput (requests/s)", _batch_throughput(ours), best, holder, least=1.5),
            Check("Interactive attainment (%)", _attainment(ours), attainment, f"The highest: {name}"),
            Check("Batch throughput (requests/s)", _batch_throughput(ours), nearest, name),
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
        theirs = {label(each): lab.fates(each) for each in at_each_threshold(case, BASELINES)}

        def against_the_best(measure: str, score: Callable[[list[Fate]], float], **bounds: float) -> Check:
            return Check(
                measure, score(ours), *max((score(run), name) for name, run in theirs.items()), **bounds
            )

        flood = [fate.arrived_at for fate in ours if fate.tenant == FLOODER]

        def others(fates: list[Fate]) -> float:
            during = [f for f in fates if f.tenant != FLOODER and flood[0] <= f.arrived_at <= flood[-1]]
            return 100 * fmean(fate.on_time for fate in during)

        def served(fates: list[Fate], weight: Callable[[Fate], int]) -> float:
            done = [fate for fate in fates if fate.served and flood[0] <= fate.ended_at <= flood[-1]]
            return sum(map(weight, done)) / (flood[-1] - flood[0])

        return [
            Check("The others' attainment (%)", others(ours), others(alone), "Ours with no flood", 0.95),
            against_the_best("The others' attainment (%)", others),
            against_the_best("Throughput (requests/s)", lambda run: served(run, lambda _: 1), least=0.95),
            against_the_best(
                "Throughput (tokens/s)", lambda run: served(run, lambda f: f.tokens), least=0.95
            ),
        ]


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
        f"arrives, and clients give up after {MIDDLE.patience:g} s. {listed(BASELINES)}"
    )
    report(lab, f"One tenant sends {FLOOD_LOAD} times the pool's capacity", FLOOD_TRIALS, note)


def _capacity(lab: Lab, case: Case) -> float:
    return Contest(lab, case, STRONGEST).best.load


def _attainment(fates: list[Fate]) -> float:
    """In points."""
    return 100 * fmean(fate.on_time for fate in fates if fate.measured)


def _batch_throughput(fates: list[Fate]) -> float:
    start, *_, end = (fate.arrived_at for fate in fates if fate.measured)
    return sum(fate.background and fate.served and start < fate.ended_at <= end for fate in fates) / (
        end - start
    )
