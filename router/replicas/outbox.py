"""Turns this replica's requests into events. Adding one is all that a request does for its peers."""

import asyncio
import itertools
import math
from typing import Final

from msgspec.structs import replace

from router.replicas.codebook import Codebook
from router.replicas.events import Event, Finished, FirstToken, Placed, Running
from scorer.events import Outcome, Ticket, Usage

# Where pods do not list their models, a client's choice of name may be of any size.
_LONGEST_MODEL: Final = 256


class Outbox:
    def __init__(self, codebook: Codebook) -> None:
        self.connected = False
        """Events are dropped while this is false. Snapshots make up for them afterwards."""
        self.filled = asyncio.Event()
        self._codebook = codebook
        self._events: list[Event] = []
        self._open: dict[Ticket, int] = {}
        self._numbers = itertools.count()

    def add(self, event: Event) -> None:
        if self.connected:
            self._events.append(event)
            self.filled.set()

    def take(self) -> list[Event]:
        events, self._events = self._events, []
        self.filled.clear()
        return events

    def placed(self, ticket: Ticket) -> None:
        self._open[ticket] = next(self._numbers)
        if self.connected:
            self.add(self._describe(ticket))

    def first_token(self, ticket: Ticket) -> None:
        if ticket in self._open:
            self.add(FirstToken(self._open[ticket]))

    def finished(self, ticket: Ticket, outcome: Outcome, usage: Usage) -> None:
        if (number := self._open.pop(ticket, None)) is not None:
            self.add(Finished(number, outcome, usage.prompt_tokens, usage.cached_tokens, usage.output_tokens))

    def tell_running(self) -> None:
        """Whoever learns of a request this late must take neither its timing nor its hits as evidence."""
        self._codebook.start_over()
        requests = [
            replace(self._describe(t), stream=t.stream and t.first_token_at == math.inf, plain_usage=False)
            for t in self._open
        ]
        self.add(Running(requests))

    def _describe(self, ticket: Ticket) -> Placed:
        assert ticket.engine is not None
        return Placed(
            self._open[ticket],
            ticket.engine.name,
            self._codebook.pack(ticket.chain) if ticket.chain else None,
            ticket.model and ticket.model[:_LONGEST_MODEL],
            ticket.stream,
            ticket.max_tokens,
            ticket.body_bytes,
            ticket.plain_usage,
            ticket.engine.last_overdue is ticket,
        )
