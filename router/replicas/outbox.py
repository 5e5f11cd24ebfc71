"""Turns this replica's requests into events. Adding one is all that a request does for its peers."""

import asyncio
import itertools

from msgspec.structs import astuple, replace

from router.dispatch import TicketFinished, TicketPlaced, TicketStarted
from router.events import Events
from router.replicas.codebook import Codebook
from router.replicas.events import Event, Finished, FirstToken, Placed, Running, Spent, Stored
from router.request.stored import ResponseStored
from router.tenants.limits import Charged
from scorer.classes import DEFAULT_CLASS
from scorer.tickets import State, Ticket


class Outbox:
    def __init__(self, codebook: Codebook) -> None:
        self.connected = False
        """Events are dropped while this is false. Snapshots make up for them afterwards."""
        self.filled = asyncio.Event()
        self._codebook = codebook
        self._events: list[Event] = []
        self._open: dict[Ticket, int] = {}
        self._numbers = itertools.count()

    def connect(self) -> None:
        self._events.clear()
        self.connected = True

    def add(self, event: Event) -> None:
        if self.connected:
            self._events.append(event)
            self.filled.set()

    def take(self) -> list[Event]:
        events, self._events = self._events, []
        self.filled.clear()
        return events

    def listen(self, events: Events) -> None:
        events.subscribe(TicketPlaced, self._placed)
        events.subscribe(TicketStarted, lambda event: self.add(FirstToken(self._open[event.ticket])))
        events.subscribe(TicketFinished, self._finished)
        events.subscribe(ResponseStored, lambda event: self.add(Stored({event.digest: event.origin})))
        events.subscribe(Charged, lambda event: self.add(Spent(*astuple(event))))

    def tell_running(self) -> None:
        """Whoever learns of a request this late must take neither its timing nor its hits as evidence."""
        self._codebook.start_over()
        unstarted = {ticket: ticket.request.stream and ticket.state is State.PLACED for ticket in self._open}
        self.add(
            Running([replace(self._describe(t), stream=s, plain_usage=False) for t, s in unstarted.items()])
        )

    def _placed(self, event: TicketPlaced) -> None:
        self._open[event.ticket] = next(self._numbers)
        if self.connected:
            self.add(self._describe(event.ticket))

    def _finished(self, event: TicketFinished) -> None:
        self.add(Finished(self._open.pop(event.ticket), event.outcome, *astuple(event.usage)))

    def _describe(self, ticket: Ticket) -> Placed:
        assert ticket.engine is not None
        request = ticket.request
        return Placed(
            self._open[ticket],
            ticket.engine.name,
            self._codebook.pack(request.chain) if request.chain else None,
            request.model,
            request.stream,
            request.max_tokens,
            request.body_bytes,
            request.plain_usage,
            request.generates,
            None if request.service_class == DEFAULT_CLASS else request.service_class,
            request.tenant,
        )
