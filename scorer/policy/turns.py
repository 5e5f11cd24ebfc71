"""Whose turn it is. A request that should not start yet waits in the router, and not in an engine.

An engine serves first come, first served, and cannot give a request back. Here the order can change, the
engine is chosen only when a request leaves, and a client that gives up has cost nothing. Each waiting request
books the engine that it wants, so that those behind it cannot keep taking that engine.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Final

from scorer.calibrate.demand import Demand
from scorer.classes import Tenant
from scorer.engine import Engine
from scorer.events import Dropped, LineFull
from scorer.policy.candidates import able, preferred, serves
from scorer.policy.cost import Bookings, Pricer, cheapest
from scorer.policy.deadlines import Deadlines
from scorer.policy.line import Line, Place, Stage
from scorer.policy.shares import Shares
from scorer.tickets import Cost, Ticket

# A forecast is good for about this long.
_LOOK_AGAIN_SECONDS: Final = 0.5
# One event prices at most this many requests that then stay, which bounds its CPU however long the line is.
_MOST_QUOTES: Final = 6

_Leaving = Iterator[tuple[Ticket, Cost | None]]


class Turns:
    def __init__(
        self, engines: Sequence[Engine], line: Line, deadlines: Deadlines, pricer: Pricer, shares: Shares,
        demand: Demand,
    ) -> None:  # fmt: skip
        self.wake_at = math.inf
        self._engines, self._line, self._deadlines = engines, line, deadlines
        self._pricer, self._shares, self._demand = pricer, shares, demand
        self._serial, self._ranks_version = count(), 0
        self._dropped: dict[Ticket, None] = {}
        self._changed: set[Engine] = set()
        self._ready: set[Engine] = set()
        self._booked: list[Place] = []  # Those at the front that have booked.
        self._followers: dict[Engine, Place] = {}  # The latest to book each engine that can still be on time.

    @property
    def settled(self) -> bool:
        return not self._line and not self._dropped

    def arrive(self, ticket: Ticket, engines: list[Engine], now: float) -> Cost | None:
        """Where a new request goes now, or None if it waits or has been dropped."""
        self._follow_ranks()
        place, ahead = self._place_for(ticket, engines[0]) if self._line else None, dict[Engine, float]()
        for other in self._booked:
            if place and other.key < place.key:
                _book(ahead, other, now)
        best = self._quote(ticket, engines, self._bookings(place, ahead), False, now)
        if not best.starts_in:
            self._learn_fate(ticket, best)
            return best
        place = place or self._place_for(ticket, engines[0])
        request = ticket.request
        while not self._line.has_room_for(ticket):
            if not self._drop(self._line.gives_way_to(request.tenant, request.body_bytes, place.key[0])):
                raise LineFull
        self._line.join(place)
        self._put_off(place, best, ahead, now)
        self._ready.add(best.engine)
        if len(self._booked) < _MOST_QUOTES * len(self._engines):
            self._booked.append(place)
        late_at = ticket.promise.first_token_by - min([cost.work for cost in ticket.costs])
        self._deadlines.watch(place, max(now, late_at))
        self.wake_at = min(self.wake_at, place.look_at, self._deadlines.next_at)
        return None

    def displace(self, tenant: Tenant, body_bytes: int) -> Ticket | None:
        return self._drop(self._line.gives_way_to(tenant, body_bytes))

    def forget(self, ticket: Ticket) -> None:
        """It has ended with no engine."""
        self._dropped.pop(ticket, None)
        if ticket in self._line:
            self._leave(ticket)

    def engine_changed(self, engine: Engine) -> None:
        """The engine may have room for more than it had."""
        if self._line:
            self._changed.add(engine)

    def due(self, now: float) -> _Leaving:
        """Those that leave now, with their engines. The caller places each before it asks for the next."""
        dropped, self._dropped = self._dropped, {}
        yield from ((ticket, None) for ticket in dropped)
        ready = {engine for engine in self._engines if engine.ready}
        gone, changed, self._ready = self._ready - ready, ready != self._ready, ready
        if gone:
            for ticket in [place.ticket for place in self._line.ordered if place.wants in gone]:
                if not able(ticket, self._engines):
                    yield self._leave(ticket), None
        if self._line and (changed or self._changed or now >= self.wake_at):
            self._follow_ranks()
            yield from self._expire(now)
            self.wake_at = now + _LOOK_AGAIN_SECONDS
            yield from self._start(now)
            self._changed.clear()
        self.wake_at = min(self.wake_at, self._deadlines.next_at) if self._line else math.inf

    def _expire(self, now: float) -> _Leaving:
        for place in self._deadlines.expired(now):
            ticket = self._leave(place.ticket)
            if ticket.submitted_at + ticket.request.service_class.refuse_after <= now:
                ticket.dropped = Dropped.EXPIRED
            engines = [] if ticket.dropped else able(ticket, self._engines)
            yield ticket, self._quote(ticket, engines, Bookings(), True, now) if engines else None

    def _start(self, now: float) -> _Leaving:
        free = {engine for engine in self._ready if self._is_open(engine, now)}
        ahead: dict[Engine, float] = {}
        booked, ordered = [], self._line.ordered
        position, quotes, models = 0, _MOST_QUOTES, self._models_served(free)
        while position < len(ordered) and models and quotes:
            place, open_engines = ordered[position], len(free)
            ticket = place.ticket
            if ticket.request.model not in models:
                position += 1
                continue
            best, stays = None, True
            if now >= place.look_at or self._has_news(place, free):
                engines, overdue = able(ticket, self._engines), place.stage <= Stage.OVERDUE
                best = (
                    self._quote(ticket, engines, self._bookings(place, ahead), overdue, now)
                    if engines
                    else None
                )
                if best and best.starts_in:
                    quotes -= 1
                    self._put_off(place, best, ahead, now)
                else:
                    stays = False
            if stays:
                position += 1
                self.wake_at = min(self.wake_at, place.look_at)
                if _book(ahead, place, now):
                    booked.append(place)
                    free.discard(place.wants)
            else:
                if best and place.stage is Stage.ON_TIME:
                    self._learn_fate(ticket, best)
                yield self._leave(ticket), best
                if best and 2 * best.matched < ticket.prompt.tokens and self._deadlines.owes_turns(place):
                    self._line.bring_forward(place.group)
                    position = 0
                    ahead.clear()
                    booked.clear()
                if best and not self._is_open(best.engine, now):
                    free.discard(best.engine)
            if len(free) < open_engines:
                models = self._models_served(free)
        if not quotes:
            self.wake_at = min(self.wake_at, now + _LOOK_AGAIN_SECONDS / _MOST_QUOTES**2)
        self._booked = booked[: _MOST_QUOTES * len(self._engines)] if self._line else []

    def _has_news(self, place: Place, free: set[Engine]) -> bool:
        """Whether the engine that it wants has changed or is no longer booked, or another has fallen idle."""
        return (place.second and place.wants in free) or any(
            engine is place.wants
            or (not engine.load.generating and any(cost.engine is engine for cost in place.ticket.costs))
            for engine in self._changed & free
        )

    def _is_open(self, engine: Engine, now: float) -> bool:
        """If it is not, the line looks again when it will be."""
        if engine.load.opens_at > now:
            self.wake_at = min(self.wake_at, engine.load.opens_at)
        return engine.load.opens_at <= now

    def _models_served(self, engines: set[Engine]) -> set[str | None]:
        return {model for model in self._line.models if any(serves(engine, model) for engine in engines)}

    def _place_for(self, ticket: Ticket, engine: Engine) -> Place:
        prompt, promise = ticket.prompt, ticket.promise
        cached = min(prompt.tokens, max(prompt.matches()[0].values(), default=0.0))
        seconds = engine.load.engine_seconds(prompt.tokens, cached, promise.outputs.mean)
        return Place(
            ticket,
            next(self._serial),
            seconds,
            Stage.ON_TIME if promise.value else Stage.LATE,
            prompt.group(),
        )

    def _bookings(self, place: Place | None, ahead: dict[Engine, float]) -> Bookings:
        followers = self._followers.items()
        return Bookings(
            ahead, {engine: other.work for engine, other in followers if place and other.key > place.key}
        )

    def _quote(
        self, ticket: Ticket, engines: list[Engine], bookings: Bookings, overdue: bool, now: float
    ) -> Cost:
        ticket.costs = self._pricer.costs(ticket, preferred(ticket, engines), bookings, overdue, now)
        return cheapest(ticket.costs)

    def _put_off(self, place: Place, best: Cost, ahead: dict[Engine, float], now: float) -> None:
        self._unbook(place)
        place.wants, place.work, place.second = best.engine, best.work, best.engine in ahead
        place.look_at = math.nextafter(now + min(best.starts_in, _LOOK_AGAIN_SECONDS), math.inf)
        # One that is about to turn late stands ahead of others that are not, and must not hold them up.
        if best.chance or place.stage is not Stage.ON_TIME:
            place.booked_until = now + best.queue + best.work
        if best.chance:
            self._followers[best.engine] = place

    def _unbook(self, place: Place) -> None:
        place.booked_until = -math.inf
        if place.wants and self._followers.get(place.wants) is place:
            del self._followers[place.wants]

    def _follow_ranks(self) -> None:
        if self._ranks_version != self._shares.version:
            self._ranks_version = self._shares.version
            self._line.follow_ranks()

    def _drop(self, ticket: Ticket | None) -> Ticket | None:
        if ticket:
            ticket.dropped, self._dropped[self._leave(ticket)] = Dropped.DISPLACED, None
            self.wake_at = -math.inf
        return ticket

    def _leave(self, ticket: Ticket) -> Ticket:
        place = self._line.leave(ticket)
        self._unbook(place)
        if place.wants:
            self.engine_changed(place.wants)
        if not self._line:
            self.wake_at, self._booked = math.inf, []
            self._changed.clear()
            self._ready.clear()
            self._deadlines.clear()
        return ticket

    def _learn_fate(self, ticket: Ticket, best: Cost) -> None:
        if ticket.promise.value:
            self._demand.learn_fate(best.chance)


def _book(ahead: dict[Engine, float], place: Place, now: float) -> bool:
    if place.wants is None or place.booked_until <= now:
        return False
    ahead[place.wants] = max(ahead.get(place.wants, 0.0), place.booked_until - now)
    return True
