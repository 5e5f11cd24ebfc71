"""Runs replays, and keeps their results on disk until the code, the trace or the settings change."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from bench.replays.fates import Fate, fates
from bench.replays.kept import ROOT, folder_of, name_of
from scorer.errors import UserError
from scorer.settings import Settings
from sim.replay.figures import Figures
from sim.replay.probe import probe
from sim.replay.production import LedgerSize, Production
from sim.replay.run import replay
from sim.scenario.setup import Setup
from sim.traces.mixing import TrafficClass, load_traffic
from sim.traces.trace import Limits, Trace

T = TypeVar("T")

CONVERSATION, SYNTHETIC, CLAUDE_CODE = "Mooncake conversation", "Mooncake synthetic", "Claude Code"
TRACE_FILES = {
    CONVERSATION: "mooncake/conversation_trace.jsonl",
    SYNTHETIC: "mooncake/synthetic_trace.jsonl",
    CLAUDE_CODE: "claude-code/conversations.tar.xz",
}
MAX_TURNS = 30
CLOCK_STEP_SECONDS = 3.0  # of the conversation trace; the synthetic one has none

# A public trace or a built-in workload by name; a mix whose classes' sources are such names; or a hashable
# recipe that makes a trace, given a function that loads other workloads.
Workload = str | tuple[TrafficClass, ...] | Callable[[Callable[["Workload"], Trace]], Trace]


@dataclass(frozen=True)
class Case:
    workload: Workload
    policy: str = "default"
    setup: Setup = field(default_factory=Setup)
    settings: Settings = field(default_factory=Settings)

    def __post_init__(self) -> None:
        if any(CONVERSATION in each.sources for each in _classes(self.workload)):
            object.__setattr__(self, "setup", replace(self.setup, spread=CLOCK_STEP_SECONDS))

    def at(self, load: float) -> "Case":
        """The load is a concurrency for conversations, and otherwise a speed."""
        if self.workload in (CLAUDE_CODE, "agent"):
            return self.under(concurrency=max(1, round(load)))
        return self.under(speed=round(float(load), 4))

    def by(self, policy: str) -> "Case":
        return replace(self, policy=policy)

    def under(self, **changes: Any) -> "Case":
        """With some fields of `Setup` changed."""
        return replace(self, setup=replace(self.setup, **changes))


class Result(msgspec.Struct):
    figures: Figures
    ledger_sizes: list[LedgerSize]


@dataclass(frozen=True)
class Lab:
    traces: Path
    processes: int = 1
    quick: bool = False
    cells: Sequence[str] = ()
    """Words that pick cells by their names."""
    ours: str = "default"
    """The policy that is held to the targets."""
    kept: Path = ROOT / ".cache" / "bench"

    def trace(self, workload: Workload) -> Trace:
        return _trace(self.traces, workload)

    def map(self, function: Callable[["Lab", Any], T], items: Sequence[Any]) -> Iterator[T]:
        """`function(lab, item)` for each item, in order, spread over the processes."""
        if min(self.processes, len(items)) <= 1:
            yield from map(partial(function, self), items)
            return
        with ProcessPoolExecutor(self.processes) as pool:
            yield from pool.map(partial(function, replace(self, processes=1)), items)

    def attainment(self, case: Case) -> float:
        """As `probe` gives it."""
        return self._recall(case, "probe", probe, float)

    def result(self, case: Case) -> Result:
        return self._recall(case, "result", _result, Result)

    def fates(self, case: Case) -> list[Fate]:
        return self._recall(case, "fates", fates, list[Fate])

    def results(self, cases: Iterable[Case]) -> list[Result]:
        cases = list(cases)
        list(self.map(Lab.result, [case for case in cases if not self._file(case, "result").exists()]))
        return [self.result(case) for case in cases]

    def figures(self, cases: Iterable[Case]) -> list[Figures]:
        return [result.figures for result in self.results(cases)]

    def _file(self, case: Case, kind: str) -> Path:
        settings = case.settings if case.policy == "default" else None
        return (
            self.kept
            / folder_of(case.policy, kind)
            / name_of(self.trace(case.workload), case.setup, settings)
        )

    def _recall(self, case: Case, kind: str, run: Callable[..., T], result_type: type[T]) -> T:
        file = self._file(case, kind)
        if not file.exists():
            result = run(self.trace(case.workload), case.policy, case.setup, case.settings)
            file.parent.mkdir(parents=True, exist_ok=True)
            unfinished = file.with_suffix(f".{os.getpid()}")
            unfinished.write_bytes(msgspec.json.encode(result))
            unfinished.replace(file)
        return msgspec.json.decode(file.read_bytes(), type=result_type)


def _classes(workload: Workload) -> tuple[TrafficClass, ...]:
    if callable(workload):
        return ()
    return (TrafficClass(sources=(workload,)),) if isinstance(workload, str) else workload


@cache
def _trace(traces: Path, workload: Workload) -> Trace:
    def source(name: str) -> str:
        if name in TRACE_FILES and not (traces / TRACE_FILES[name]).is_file():
            raise UserError(
                f"{traces / TRACE_FILES[name]} is missing; set TRACES as docs/benchmarks.md describes"
            )
        return str(traces / TRACE_FILES[name]) if name in TRACE_FILES else name

    if callable(workload):
        return workload(partial(_trace, traces))
    limits = Limits(max_turns=MAX_TURNS)
    if isinstance(workload, str):
        return load_traffic([source(workload)], (), limits)
    return load_traffic(
        [], [replace(each, sources=tuple(map(source, each.sources))) for each in workload], limits
    )


def _result(trace: Trace, policy: str, setup: Setup, settings: Settings) -> Result:
    run = replay(trace, policy, setup, settings)
    adapts = isinstance(run.router, Production) and settings.ledger_adapts
    return Result(run.figures, run.router.ledger_sizes if adapts else [])
