"""Whose turn it is. A request that should not start yet waits in the router, and not in an engine.

An engine serves first come, first served, and cannot give a request back. Here the order can change, the
engine is chosen only when a request leaves, and a client that gives up has cost nothing.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Final

from scorer.calibrate.demand import Demand
from scorer.classes import Tenant
from scorer.engine import Engine
from scorer.events import Dropped, LineFull
from scorer.policy.bookings import BookingDesk, Bookings, add_booking
from scorer.policy.candidates import able, preferred, serves
from scorer.policy.cost import Pricer, cheapest
from scorer.policy.deadlines import Deadlines
from scorer.policy.line import Line, Place, Stage
from scorer.policy.shares import Shares
from scorer.tickets import Cost, Ticket

# A forecast is good for about this long.
_LOOK_AGAIN_SECONDS: Final = 0.5
# One event prices at most this many requests that then stay, which bounds its CPU however long the line is.
_MOST_QUOTES: Final = 4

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
        self._desk = BookingDesk()

    @property
    def settled(self) -> bool:
        return not self._line and not self._dropped

    def arrive(self, ticket: Ticket, engines: list[Engine], now: float) -> Cost | None:
        """Where a new request goes now, or None if it waits or has been dropped."""
        self._follow_ranks()
        place = self._place_for(ticket, engines[0]) if self._line else None
        bookings = self._desk.seen_from(place, self._desk.ahead_of(place, now)) if place else Bookings()
        best = self._quote(ticket, engines, bookings, False, now)
        if not best.starts_in:
            if ticket.promise.value:
                self._demand.learn_fate(best.chance)
            return best
        place = place or self._place_for(ticket, engines[0])
        request = ticket.request
        while not self._line.has_room_for(ticket):
            if not self._drop(self._line.gives_way_to(request.tenant, request.body_bytes, place.key[0])):
                raise LineFull
        self._line.join(place)
        self._put_off(place, best, engines, bookings, now)
        self._ready.add(best.engine)
        self._note_booking(place)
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
        gone, changed, self._ready = not self._ready <= ready, ready != self._ready, ready
        if gone:
            for ticket in [place.ticket for place in self._line.ordered if place.wants not in ready]:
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
        """Goes down the line until every engine is taken or booked, or a free one has had enough offers."""
        free = {engine for engine in self._ready if self._is_open(engine, now)}
        models, ordered, ahead = self._models_served(free), self._line.ordered, dict[Engine, float]()
        idle = {engine for engine in self._changed if not engine.load.generating}
        position, quotes, offers, self._desk.front = 0, _MOST_QUOTES, _MOST_QUOTES * len(self._engines), []
        while position < len(ordered) and models and quotes and offers:
            place, position = ordered[position], position + 1
            if place.ticket.request.model not in models:
                continue
            if now >= place.look_at or self._has_news(place, free, idle):
                best = self._quote_again(place, ahead, now)
                if best is None or not best.starts_in:
                    yield self._leave(place.ticket), best
                    position -= 1
                    if best and self._brings_others_forward(place, best):
                        position, ahead = 0, {}
                    if best and not self._is_open(best.engine, now):
                        free.discard(best.engine)
                        models = self._models_served(free)
                    continue
                quotes -= 1
            offers -= not place.confined
            if place.look_at < self.wake_at:
                self.wake_at = place.look_at
            if add_booking(ahead, place, now):
                self._note_booking(place)
                if place.wants in free:
                    free.remove(place.wants)
                    models = self._models_served(free)
        if not quotes:
            self.wake_at = min(self.wake_at, now + _LOOK_AGAIN_SECONDS / _MOST_QUOTES**2)

    def _has_news(self, place: Place, free: set[Engine], idle: set[Engine]) -> bool:
        """Whether the engine that it wants has changed or is no longer booked, or another has fallen idle."""
        if place.wants in free and (place.second or place.wants in self._changed):
            return True
        return not idle.isdisjoint(free) and any(
            cost.engine in idle and cost.engine in free for cost in place.ticket.costs
        )

    def _quote_again(self, place: Place, ahead: dict[Engine, float], now: float) -> Cost | None:
        ticket = place.ticket
        if not (engines := able(ticket, self._engines)):
            return None
        bookings = self._desk.seen_from(place, ahead)
        best = self._quote(ticket, engines, bookings, place.stage <= Stage.OVERDUE, now)
        if best.starts_in:
            self._put_off(place, best, engines, bookings, now)
        elif place.stage is Stage.ON_TIME:
            self._demand.learn_fate(best.chance)
        return best

    def _brings_others_forward(self, place: Place, best: Cost) -> bool:
        cold = 2 * best.matched < place.ticket.prompt.tokens
        return cold and self._deadlines.owes_turns(place) and self._line.bring_forward(place.group)

    def _note_booking(self, place: Place) -> None:
        if len(self._desk.front) < _MOST_QUOTES * len(self._engines):
            self._desk.front.append(place)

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

    def _quote(
        self, ticket: Ticket, engines: list[Engine], bookings: Bookings, overdue: bool, now: float
    ) -> Cost:
        ticket.costs = self._pricer.costs(ticket, preferred(ticket, engines), bookings, overdue, now)
        return cheapest(ticket.costs)

    def _put_off(
        self, place: Place, best: Cost, engines: list[Engine], bookings: Bookings, now: float
    ) -> None:
        self._desk.book(place, best, now)
        place.confined = place.ticket.only is not None or len(place.ticket.costs) < len(engines)
        place.second = best.engine in bookings.ahead
        place.look_at = math.nextafter(now + min(best.starts_in, _LOOK_AGAIN_SECONDS), math.inf)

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
        self._desk.cancel(place)
        if place.wants:
            self.engine_changed(place.wants)
        if not self._line:
            self.wake_at, self._desk.front = math.inf, []
            self._changed.clear()
            self._ready.clear()
            self._deadlines.clear()
        return ticket
