"""Bars a request that crashes pods, once its pods' deaths are unlikely to be chance.

Every request on a pod that dies is a suspect. A request that crashes pods does so at about the same point
of its life each time, while an unrelated death may come at any point, and on any pod. The chance of a
coincidence is worked out from those two, from how many suspects were as recent as it, and from how often
pods are dying without it. The first deaths of a wave look like one request's doing, so every later death
reopens the recent verdicts.
"""

import math
from bisect import bisect_left, bisect_right, insort
from dataclasses import dataclass, field
from time import monotonic
from typing import Final

from cachetools import TTLCache

from router.logs import log, warn
from router.pool.pod import Pod
from router.pool.visits import Fault, Visit, Visits
from router.refusals import Outcome, Refusal

_MINUTES: Final = 5
_MOST_SUSPECTS: Final = 16_384
_MOST_DEATHS: Final = 4096
_MOST_CHANCE: Final = 0.02
# Each death in a wave is another try at a coincidence.
_MOST_CHANCE_IN_A_WAVE: Final = 0.0005
_WAVE_SECONDS: Final = 2.0
"""A death is part of a wave if a pod that did not have the suspect dies this soon before or after."""
_RECENT_SECONDS: Final = 60.0
# Rolling restarts come seconds apart. An engine that reports its own failure has crashed, which is rare.
_SECONDS_BETWEEN_RESTARTS: Final = 10.0
_SECONDS_BETWEEN_CRASHES: Final = 600.0
# Two crashes by one request still differ in time by this much.
_JITTER_SECONDS: Final = 0.05
_JITTER_SHARE: Final = 0.2
# A bystander that went the same way must not be barred in the culprit's place.
_CLEAR_MARGIN: Final = 2.0
_LONGEST_AGONY_SECONDS: Final = 5.0
"""From a request's failure to the health check that finds its pod dead."""


@dataclass(frozen=True, slots=True)
class _Death:
    at: float
    crashed: bool
    pods: int
    """How many it could have hit."""


@dataclass(slots=True)
class _Suspect:
    rivals: int
    """The requests on the first pod that had been there about as briefly, itself included."""
    least_age: float = math.inf
    most_age: float = 0.0
    """Bounds on how long it had been on each pod when that died."""
    deaths: list[_Death] = field(default_factory=list)
    """Pods that die together are one event, and count once here."""
    witnessed: list[float] = field(default_factory=list)
    """When each pod died that had it, in order."""
    pod: Pod | None = None

    def doubt(self, all_deaths: list[float]) -> float:
        """The chance of a coincidence, over the most that is accepted."""

        def others(death: _Death, seconds: float) -> int:
            return _near(all_deaths, death.at, seconds) - _near(self.witnessed, death.at, seconds)

        in_wave = any(others(death, _WAVE_SECONDS) > 0 for death in self.deaths)
        spread = self.most_age - self.least_age + _JITTER_SHARE * max(0.0, self.least_age) + _JITTER_SECONDS
        chance = float(self.rivals)
        for death in self.deaths[1:]:
            usual = _SECONDS_BETWEEN_CRASHES if death.crashed else _SECONDS_BETWEEN_RESTARTS
            seen_per_second = max(
                others(death, _RECENT_SECONDS) / _RECENT_SECONDS,
                _near(all_deaths, death.at, _WAVE_SECONDS) / _WAVE_SECONDS if in_wave else 0.0,
            )
            chance *= min(1.0, max(min(1.0, spread / usual), spread * seen_per_second) / death.pods)
        return chance / (_MOST_CHANCE_IN_A_WAVE if in_wave else _MOST_CHANCE)


def _near(times: list[float], moment: float, seconds: float) -> int:
    return bisect_right(times, moment + seconds) - bisect_left(times, moment - seconds)


class Quarantine:
    def __init__(self, visits: Visits) -> None:
        self._visits = visits
        self._suspects: TTLCache[int, _Suspect] = TTLCache(_MOST_SUSPECTS, 60 * _MINUTES)
        self._barred: TTLCache[int, _Suspect] = TTLCache(_MOST_SUSPECTS, 60 * _MINUTES)
        self._deaths: list[float] = []
        self._in_use_until = -math.inf

    def pod_died(self, pod: Pod, survivors: int) -> None:
        now = monotonic()
        failed = [
            visit
            for visits in self._visits.failed.values()
            for visit in visits
            if visit.pod is pod
            and visit.fault is not Fault.BUSY
            and now - visit.failed_at < _LONGEST_AGONY_SECONDS
        ]
        last = [visit for visit in failed if visit.failed_at > pod.passed_at]
        died_at = min((visit.failed_at for visit in last), default=now)
        death = _Death(died_at, any(visit.fault is Fault.ERROR for visit in last), survivors + 1)
        # A timeout or a probe tells only that the pod died since its last health check.
        timed = any(visit.fault is not Fault.SILENT for visit in last)
        alive_at = died_at if timed else pod.passed_at
        insort(self._deaths, died_at)
        del self._deaths[:-_MOST_DEATHS]
        present = [visit for visit in (*failed, *self._visits.open.get(pod, ())) if visit.sent_at <= died_at]
        latest = {visit.digest: visit for visit in sorted(present, key=lambda visit: visit.sent_at)}
        by_age, doubts = sorted(died_at - visit.sent_at for visit in latest.values()), {}
        for visit in latest.values():
            age = died_at - visit.sent_at
            suspect = self._suspects.get(visit.digest) or _Suspect(bisect_right(by_age, 2 * age))
            insort(suspect.witnessed, died_at)
            if not suspect.deaths or visit.sent_at >= suspect.deaths[-1].at:
                suspect.deaths.append(death)
                suspect.least_age = min(suspect.least_age, min(visit.failed_at, alive_at) - visit.sent_at)
                suspect.most_age, suspect.pod = max(suspect.most_age, age), None
                self._suspects[visit.digest], doubts[visit] = suspect, suspect.doubt(self._deaths)
        self._in_use_until = now + 60 * _MINUTES
        self._reopen()
        self._judge(doubts)

    def check(self, digest: int) -> Pod | None:
        """Refuse a barred request. A suspect's copies share one pod, which this gives, so they risk one."""
        if monotonic() > self._in_use_until:
            return None
        if culprit := self._barred.get(digest):
            raise _refusal(culprit.deaths[-1])
        suspect = self._suspects.get(digest)
        return suspect.pod if suspect else None

    def sent(self, visit: Visit) -> None:
        if visit.sent_at < self._in_use_until and (suspect := self._suspects.get(visit.digest)):
            suspect.pod = visit.pod

    def served(self, visit: Visit) -> None:
        if visit.sent_at < self._in_use_until:
            self._suspects.pop(visit.digest, None)

    def _reopen(self) -> None:
        for digest, culprit in list(self._barred.items()):
            if culprit.doubt(self._deaths) >= 1:
                log("quarantine lifted", reason="pods are dying without the request")
                self._barred.pop(digest, None)

    def _judge(self, doubts: dict[Visit, float]) -> None:
        least, next_least, *_ = sorted([*doubts.values(), math.inf, math.inf])
        if least < min(1.0, next_least / _CLEAR_MARGIN):
            culprit = min(doubts, key=doubts.__getitem__)
            warn("request quarantined", id=culprit.request_id, pod=culprit.pod.name)
            self._barred[culprit.digest] = self._suspects[culprit.digest]


def _refusal(last: _Death) -> Refusal:
    """Pods that died without a word may start a wave. Until that would show, clients may try again."""
    if not last.crashed and (unsure := last.at + _WAVE_SECONDS - monotonic()) > 0:
        message = "Pods died in turn while serving this request. Try again in a moment."
        return Refusal(503, Outcome.QUARANTINED, message, {"Retry-After": str(math.ceil(unsure))})
    message = f"Pods crashed in turn while serving this request, so it is refused for {_MINUTES} minutes."
    return Refusal(422, Outcome.QUARANTINED, message)
