"""The scheduler on the event loop: its clock, its timer, and a future for each waiting request."""

import asyncio
import math
from time import monotonic

from router.events import Event, Events
from router.http.memory import Body
from router.refusals import Refusal
from scorer.classes import Tenant
from scorer.engine import Engine
from scorer.events import Outcome, Scrape, Usage
from scorer.scheduler import Scheduler
from scorer.tickets import Ticket


class TicketPlaced(Event, frozen=True):
    ticket: Ticket


class TicketStarted(Event, frozen=True):
    ticket: Ticket


class TicketFinished(Event, frozen=True):
    ticket: Ticket
    outcome: Outcome
    usage: Usage


class Dispatcher:
    def __init__(self, scheduler: Scheduler, events: Events) -> None:
        self.scheduler, self._publish = scheduler, events.publish
        self._waiters: dict[Ticket, tuple[asyncio.Future[Refusal | None], Body]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    def submit(self, ticket: Ticket) -> bool:
        """True if the ticket has its engine. If not, `wait` for it."""
        placed = self.scheduler.submit(ticket, monotonic())
        if placed:
            self._publish(TicketPlaced(ticket))
        return placed

    def adopt(self, ticket: Ticket, engine: Engine) -> None:
        """Record a placement that a gateway made in place of the scheduler's."""
        self.scheduler.adopt(ticket, engine, monotonic())
        self._publish(TicketPlaced(ticket))

    async def wait(self, ticket: Ticket, body: Body) -> None:
        """The ticket then has its engine, unless it was dropped or none is left that could serve it."""
        waiter: asyncio.Future[Refusal | None] = asyncio.get_running_loop().create_future()
        self._waiters[ticket] = waiter, body
        try:
            self.wake()
            if refusal := await waiter:
                raise refusal
        finally:
            del self._waiters[ticket]

    def displace(self, tenant: Tenant, body_bytes: int, refusal: Refusal) -> Body | None:
        """Refuse a request that waits for a heavier tenant, if one does."""
        if not (ticket := self.scheduler.displace(tenant, body_bytes)):
            return None
        self._end_wait(ticket, refusal)
        self.wake()
        return self._waiters[ticket][1]

    def turn_away(self, refusal: Refusal) -> None:
        """Refuse all that wait."""
        for ticket in self._waiters:
            self._end_wait(ticket, refusal)

    def first_token(self, ticket: Ticket) -> None:
        self.scheduler.first_token(ticket, monotonic())
        self._publish(TicketStarted(ticket))
        self.wake()

    def finish(self, ticket: Ticket, outcome: Outcome, usage: Usage) -> None:
        self.scheduler.finish(ticket, monotonic(), outcome, usage)
        if ticket.engine:
            self._publish(TicketFinished(ticket, outcome, usage))
        self.wake()

    def scraped(self, engine: Engine, scrape: Scrape) -> None:
        self.scheduler.scraped(engine, scrape, monotonic())
        self.wake()

    def wake(self) -> None:
        """Let go whatever can stop waiting. Call it after any change to the engines."""
        if self.scheduler.settled:
            return
        now = monotonic()
        for ticket in self.scheduler.due(now):
            if ticket.engine:
                self._publish(TicketPlaced(ticket))
            self._end_wait(ticket)
        if self.scheduler.wake_at < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = self.scheduler.wake_at
            # The loop's timers have a millisecond's resolution, and must not fire early.
            self._timer = asyncio.get_running_loop().call_later(self._timer_at - now + 1e-3, self._ring)

    def _end_wait(self, ticket: Ticket, refusal: Refusal | None = None) -> None:
        if ticket in self._waiters and not (waiter := self._waiters[ticket][0]).done():
            waiter.set_result(refusal)

    def _ring(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self.wake()
