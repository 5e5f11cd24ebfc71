"""When a waiting request turns late, when it is overdue, and when the operator's limits end its wait.

An overdue request goes to the front of its rank, and no longer spares that rank's objectives. So the late
get whatever share of the pool keeps their wait in bounds. Those that higher ranks still hold back keep a
slight share, so that none starves.
"""

import math
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from typing import Final

from scorer.calibrate.demand import Demand
from scorer.calibrate.reuse import Reuse
from scorer.engine import Engine
from scorer.policy.admission import SLIGHT
from scorer.policy.candidates import able
from scorer.policy.line import Line, Place, Stage
from scorer.settings import Settings

# Most clients have given up by now, at no cost to the pool. One that is still here is owed its turn.
_PATIENCE_SECONDS: Final = 60.0
# Putting requests off for that long is fair only while it keeps most of them on time.
_MOST_MISSES: Final = 0.5
# Otherwise a request waits this many times its wait under first come, first served. The promise is twice.
_STRETCH: Final = 1.6


class Deadlines:
    def __init__(
        self, settings: Settings, engines: Sequence[Engine], line: Line, demand: Demand, reuse: Reuse
    ) -> None:
        self._settings, self._engines, self._line = settings, engines, line
        self._demand, self._reuse = demand, reuse
        self._checks: list[tuple[float, int, Place]] = []
        self._share_spent_until = -math.inf

    @property
    def next_at(self) -> float:
        return self._checks[0][0] if self._checks else math.inf

    def limit(self, place: Place) -> float:
        """When the operator wants it sent, or refused."""
        ticket = place.ticket
        return ticket.submitted_at + min(self._settings.max_wait, ticket.request.service_class.refuse_after)

    def watch(self, place: Place, at: float) -> None:
        if len(self._checks) > 2 * len(self._line):
            self._checks = sorted(check for check in self._checks if check[2].ticket in self._line)
        heappush(self._checks, (min(at, self.limit(place)), place.serial, place))

    def clear(self) -> None:
        self._checks.clear()

    def expired(self, now: float) -> Iterator[Place]:
        """Moves requests on to their next stages, and gives those that can wait no longer."""
        while self._checks and self._checks[0][0] <= now:
            place = heappop(self._checks)[2]
            if place.ticket not in self._line:
                continue
            if self.limit(place) <= now or self._takes_share(place, now):
                yield place
                continue
            # The bound moves with the line, so it is worked out again each time the wait has doubled.
            since = place.ticket.submitted_at
            check_at = now + max(1.0, now - since)
            if place.stage is Stage.ON_TIME:
                self._demand.learn_fate(0.0)
                self._line.restage(place, Stage.LATE)
            if place.stage is Stage.LATE:
                if (overdue_at := since + self._longest_wait(place)) > now:
                    check_at = min(check_at, overdue_at)
                else:
                    self._line.restage(place, Stage.OVERDUE)
            self.watch(place, check_at)

    def _takes_share(self, place: Place, now: float) -> bool:
        starving = place.stage <= Stage.OVERDUE and now - place.ticket.submitted_at > _PATIENCE_SECONDS
        if not starving or now < self._share_spent_until:
            return False
        self._share_spent_until = now + place.seconds / (SLIGHT * max(1, len(self._engines)))
        return True

    def owes_turns(self, place: Place) -> bool:
        """Whether the late will be served in any case, so that only work is left to save."""
        return place.stage <= Stage.OVERDUE or self._fair_wait(place) >= self._patience()

    def _fair_wait(self, place: Place) -> float:
        engines = able(place.ticket, self._engines)
        return _STRETCH * self._line.seconds_beside(place.ticket) / max(1, len(engines))

    def _patience(self) -> float:
        return _PATIENCE_SECONDS if self._demand.miss_share < _MOST_MISSES else 0.0

    def _longest_wait(self, place: Place) -> float:
        wait = self._fair_wait(place)
        if self._reuse.protected_age:
            # Served in turn, the conversations that are now cached would go cold, and lengthen that wait.
            # A new one waits longer still, since each that is let into a full cache pushes another out.
            chain, prompt = place.ticket.request.chain, place.ticket.prompt
            wait *= 2 * (1 + (prompt.begins_conversation() and not (chain and chain.previous)))
        return max(wait, self._patience())
