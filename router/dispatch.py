"""The scheduler on the event loop: its clock, its timer, and a future for each waiting request."""

import asyncio
import math
from time import monotonic

from router.events import Event, Events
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
        self._waiters: dict[Ticket, asyncio.Future[None]] = {}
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

    async def wait(self, ticket: Ticket) -> None:
        """The ticket then has its engine, unless it was dropped or none is left that could serve it."""
        waiter = self._waiters[ticket] = asyncio.get_running_loop().create_future()
        try:
            self.wake()
            await waiter
        finally:
            del self._waiters[ticket]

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
            waiter = self._waiters.get(ticket)
            if waiter and not waiter.done():
                waiter.set_result(None)
        if self.scheduler.wake_at < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = self.scheduler.wake_at
            # The loop's timers have a millisecond's resolution, and must not fire early.
            self._timer = asyncio.get_running_loop().call_later(self._timer_at - now + 1e-3, self._ring)

    def _ring(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self.wake()
