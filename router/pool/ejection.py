"""Ejects a pod for failing requests that others serve, and never for requests that fail everywhere.

A failure is a strike once the same request has been served elsewhere, or if the pod could not be reached.
Where nothing is retried, a run of failures counts if the other pods' record over the same time makes it
too long to be chance.
"""

import math
from dataclasses import dataclass, field
from time import monotonic
from typing import Final
from weakref import WeakKeyDictionary

from router.pool.pod import Pod
from router.pool.visits import Fault, Visit

_FAILURES: Final = (Fault.ERROR, Fault.BROKEN, Fault.SILENT)
_STRIKES_TO_EJECT: Final = 2
_FIRST_EJECTION_SECONDS: Final = 2.0
_LONGEST_EJECTION_SECONDS: Final = 30.0
_DIVERSION_SECONDS: Final = 1.0
_CHANCE_OF_A_RUN: Final = 0.0002
_SHORTEST_RUN: Final = 3
_LONGEST_RUN: Final = 64
# While this many pods in turn are too busy for one request, a refusal says little about any one of them.
_REFUSALS_EVERYWHERE: Final = 3
_REFUSALS_DOUBTED_SECONDS: Final = 10.0


@dataclass(slots=True)
class _Record:
    """Of a pod since its last success."""

    pool_served: int
    pool_failed: int
    """The pool's counts when the record began."""
    strikes: int = 0
    failures: int = 0
    run: set[int] = field(default_factory=set)
    """The digests of requests that it failed, and that have failed nowhere else."""
    ejection_seconds: float = _FIRST_EJECTION_SECONDS


class Ejection:
    def __init__(self) -> None:
        self._records: WeakKeyDictionary[Pod, _Record] = WeakKeyDictionary()
        self._served = self._failed = 0
        self._refusals_doubted_until = -math.inf

    def served(self, pod: Pod, earlier: list[Visit]) -> None:
        self._served += 1
        if self._records and not pod.ejected:
            self._records.pop(pod, None)
        for other, fault in {visit.pod: visit.fault for visit in earlier if visit.pod is not pod}.items():
            if fault is Fault.BUSY:
                other.divert(_DIVERSION_SECONDS)
            elif fault in _FAILURES:
                self._strike(other, fault)

    def failed(self, visit: Visit, history: list[Visit]) -> None:
        """`history` is every recent failure of the same request."""
        pod, fault = visit.pod, visit.fault
        pods = {each.pod for each in history if each.fault in (*_FAILURES, Fault.BUSY)}
        if fault is Fault.UNREACHABLE:
            self._strike(pod, fault)
        elif fault is Fault.BUSY:
            if len(pods) >= _REFUSALS_EVERYWHERE:
                self._refusals_doubted_until = monotonic() + _REFUSALS_DOUBTED_SECONDS
            if len(pods) == 1 and monotonic() > self._refusals_doubted_until:
                pod.divert(_DIVERSION_SECONDS)
        elif fault in _FAILURES:
            self._count(visit, fault, pods)

    def _count(self, visit: Visit, fault: Fault, failed_on: set[Pod]) -> None:
        record = self._record(visit.pod)
        record.failures += 1
        self._failed += 1
        if len(failed_on) > 1:
            for pod in failed_on:
                self._record(pod).run.discard(visit.digest)
            return
        if len(record.run) < _LONGEST_RUN:
            record.run.add(visit.digest)
        served, failed = (
            self._served - record.pool_served,
            self._failed - record.pool_failed - record.failures,
        )
        # The others' rate of failure is itself an estimate, which each failure of the run would raise.
        chance = math.prod(
            (failed + 1 + more) / (failed + served + 2 + more) for more in range(len(record.run))
        )
        if served and len(record.run) >= _SHORTEST_RUN and chance < _CHANCE_OF_A_RUN:
            self._eject(visit.pod, record, fault)

    def _strike(self, pod: Pod, fault: Fault) -> None:
        """After an ejection the strikes stand, so one more ejects it again, for twice as long."""
        record = self._record(pod)
        record.strikes += 1
        if record.strikes >= _STRIKES_TO_EJECT:
            self._eject(pod, record, fault)

    def _eject(self, pod: Pod, record: _Record, fault: Fault) -> None:
        if not pod.ejected and pod.engines:
            pod.eject(record.ejection_seconds, fault.value)
            record.ejection_seconds = min(2 * record.ejection_seconds, _LONGEST_EJECTION_SECONDS)

    def _record(self, pod: Pod) -> _Record:
        return self._records.setdefault(pod, _Record(self._served, self._failed))
