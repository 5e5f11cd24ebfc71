"""Runs many replays of one trace in parallel processes, each of which is handed the trace once."""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.pool import Pool
from typing import Any, Self, TypeVar

from sim.traces.trace import Trace

T = TypeVar("T")

# Each process holds its own chains, and a container may see far more cores than it may use.
_MOST_BY_DEFAULT = 8
_trace: Trace


class Workers:
    def __init__(self, trace: Trace, processes: int | None) -> None:
        self.trace = trace
        self._processes = processes or min(os.cpu_count() or 1, _MOST_BY_DEFAULT)
        self._pool: Pool | None = None

    def map(self, function: Callable[..., T], cases: Sequence[tuple[Any, ...]]) -> Iterator[T]:
        """`function(trace, *case)` for each case, in order."""
        if min(self._processes, len(cases)) <= 1:
            return (function(self.trace, *case) for case in cases)
        self._pool = self._pool or Pool(min(self._processes, len(cases)), _start, (self.trace,))
        return self._pool.imap(_call, [(function, case) for case in cases])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.terminate()


def _start(trace: Trace) -> None:
    global _trace
    _trace = trace
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the pool
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a handler of the parent's would keep it alive


def _call(task: tuple[Callable[..., T], tuple[Any, ...]]) -> T:
    function, case = task
    return function(_trace, *case)
