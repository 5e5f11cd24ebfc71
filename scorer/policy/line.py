"""The waiting line. A request that no suitable engine can start waits here, and not in an engine.

An engine serves first come, first served; the line lets the cheapest go first, and chooses each
request's engine only when it leaves. When a request's patience runs out it is overdue, and is sent anyway.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from typing import Final

from scorer.engine import Engine
from scorer.events import LineFull
from scorer.policy.candidates import is_confined
from scorer.policy.cost import Pricer, choose
from scorer.policy.triage import Triage
from scorer.settings import Settings
from scorer.tickets import Cost, Ticket

# Waiting this long makes a request look half as costly. Patience, not this, bounds the wait.
_AGEING_SECONDS: Final = 90.0
_LOOK_AGAIN_SECONDS: Final = 0.5
_MOST_PASSED_OVER: Final = 6.0
_ATTACHED_WEIGHT: Final = 0.05
_MOST_SHARERS: Final = 8
_SOON: Final = 1e-6


@dataclass(slots=True, eq=False)
class _Place:
    ticket: Ticket
    rank: tuple[float, int]
    deadline: tuple[float, int]
    service: float
    wants: Engine | None = None
    weight: float = 1.0  # How much its being unable to start says about the requests behind it.
    look_at: float = -math.inf  # Until then it is passed over, unless `wants` was busy and no longer is.


_rank: Final = attrgetter("rank")
_deadline: Final = attrgetter("deadline")


class Line:
    def __init__(self, settings: Settings, engines: Sequence[Engine], triage: Triage, pricer: Pricer) -> None:
        self.wake_at = math.inf
        self.held_bytes = 0
        self.elsewhere: Mapping[str | None, float] = {}
        self._settings, self._engines, self._triage, self._pricer = settings, engines, triage, pricer
        self._places: dict[Ticket, _Place] = {}
        self._by_rank: list[_Place] = []
        self._by_deadline: list[_Place] = []
        self._models: dict[str | None, list[float]] = {}  # Each one's requests and seconds of work.
        self._serial = count()
        self._changed = self._idled = False

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._places

    def wants_any_room(self) -> bool:
        """Whether some waiting request would take whichever engine had room."""
        return any(place.weight == 1 for place in self._by_rank)

    def work(self) -> dict[str | None, float]:
        return {model: totals[1] for model, totals in self._models.items()}

    def set_elsewhere(self, work: Mapping[str | None, float]) -> None:
        self.elsewhere = work

    def join(self, ticket: Ticket, costs: Sequence[Cost], best: Cost, now: float) -> bool:
        """False if the request has no patience, and is overdue already."""
        settings = self._settings
        service = self._triage.service(ticket, best)
        fair_wait = self._triage.fair_wait(self._waiting_work(ticket.request.model), costs, now)
        patience = self._triage.patience(service, best, fair_wait)
        deadline = ticket.submitted_at + min(settings.max_wait, patience)
        if deadline <= now:
            return False
        if not settings.has_room_to_wait(len(self), self.held_bytes, ticket.request.body_bytes):
            raise LineFull
        serial = next(self._serial)
        rank = math.log2(best.work / _sharers(ticket) + _SOON) + ticket.submitted_at / _AGEING_SECONDS
        if "cheapest-first" in settings.without:
            rank = ticket.submitted_at
        place = self._places[ticket] = _Place(ticket, (rank, serial), (deadline, serial), service)
        insort(self._by_rank, place, key=_rank)
        insort(self._by_deadline, place, key=_deadline)
        self._account(place, 1)
        self._put_off(place, costs, best, now)
        self.wake_at = min(self.wake_at, deadline, place.look_at)
        return True

    def leave(self, ticket: Ticket) -> None:
        place = self._places.pop(ticket)
        del self._by_rank[bisect_left(self._by_rank, place.rank, key=_rank)]
        del self._by_deadline[bisect_left(self._by_deadline, place.deadline, key=_deadline)]
        self._account(place, -1)
        if not self._places:
            self.wake_at = math.inf

    def engine_changed(self, engine: Engine) -> None:
        """The engine may have room for more than it had."""
        self._changed = True
        self._idled = self._idled or not engine.load.in_flight

    def send_overdue(self, ticket: Ticket, costs: Sequence[Cost], now: float) -> Cost:
        return self._triage.overdue(ticket, costs, self._waiting_work(ticket.request.model), now)

    def due(self, now: float) -> Iterator[tuple[Ticket, Cost | None]]:
        """Those that leave now, with their engines. The caller places each before it asks for the next."""
        if not self._places or (not self._changed and now < self.wake_at):
            return
        while self._places and self._by_deadline[0].deadline[0] <= now:
            ticket = self._by_deadline[0].ticket
            costs = self._pricer.quote(ticket, now)
            best = self.send_overdue(ticket, costs, now) if costs else None
            self.leave(ticket)
            yield ticket, best
        self.wake_at = now + _LOOK_AGAIN_SECONDS
        yield from self._start_cheapest(now)
        self._changed = self._idled = False
        if not self._places:
            self.wake_at = math.inf
            return
        openings = [engine.load.opens_at + _SOON for engine in self._engines if engine.load.opens_at > now]
        self.wake_at = min(self.wake_at, self._by_deadline[0].deadline[0], *openings)

    def _start_cheapest(self, now: float) -> Iterator[tuple[Ticket, Cost | None]]:
        opened = {engine for engine in self._engines if engine.load.opens_at <= now and engine.ready}
        if not opened and any(engine.ready for engine in self._engines):
            return
        # Once a few that could go anywhere cannot start, neither can the costlier ones behind them.
        chances = dict.fromkeys(self._models, _MOST_PASSED_OVER)
        position = 0
        while position < len(self._by_rank) and chances:
            place = self._by_rank[position]
            ticket, model = place.ticket, place.ticket.request.model
            position += 1
            if model not in chances:
                continue
            if now >= place.look_at or place.wants in opened or self._idled:
                costs = self._pricer.quote(ticket, now)
                best = choose(costs) if costs else None
                if best is None or not best.starts_in:
                    position -= 1
                    self.leave(ticket)
                    yield ticket, best
                    if best and best.engine.load.opens_at > now:
                        opened.discard(best.engine)
                        if not opened:
                            return
                    continue
                self._put_off(place, costs, best, now)
            if place.look_at < self.wake_at:
                self.wake_at = place.look_at
            chances[model] -= place.weight
            if chances[model] <= 0:
                del chances[model]

    def _put_off(self, place: _Place, costs: Sequence[Cost], best: Cost, now: float) -> None:
        place.wants = best.engine if best.engine.load.opens_at > now else None
        place.look_at = now + min(best.starts_in + _SOON, _LOOK_AGAIN_SECONDS)
        attached = 2 * best.prefill < max([cost.prefill for cost in costs]) or best.hold
        place.weight = _ATTACHED_WEIGHT if attached or is_confined(place.ticket, self._engines) else 1.0

    def _waiting_work(self, model: str | None) -> float:
        here = self._models[model][1] if model in self._models else 0.0
        return here + self.elsewhere.get(model, 0.0)

    def _account(self, place: _Place, change: int) -> None:
        self.held_bytes += change * place.ticket.request.body_bytes
        totals = self._models.setdefault(place.ticket.request.model, [0, 0.0])
        totals[0] += change
        totals[1] += change * place.service
        if not totals[0]:
            del self._models[place.ticket.request.model]


def _sharers(ticket: Ticket) -> float:
    """A prefix that several requests have asked for repays its prefill several times."""
    shared, branches = ticket.prompt.fork()
    return min(max(1, branches), _MOST_SHARERS) if 2 * shared > ticket.prompt.tokens else 1
