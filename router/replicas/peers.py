"""The other replicas' requests, applied to this replica's scheduler as its own are."""

import time
from dataclasses import dataclass, field
from typing import Final

from cachetools import FIFOCache

from router.logs import log, warn
from router.replicas.codebook import Codebook
from router.replicas.events import Finished, FirstToken, Goodbye, Holds, Placed, Running
from scorer import snapshot
from scorer.classes import DEFAULT_CLASS
from scorer.engine import Engine
from scorer.events import Outcome, Request, Usage
from scorer.scheduler import Scheduler
from scorer.tickets import Ticket

SILENCE_SECONDS: Final = 5.0
"""A replica that has written nothing for this long is taken for dead."""
_MOST_MISSED: Final = 4096


@dataclass(slots=True)
class _Peer:
    heard_at: float
    tickets: dict[int, Ticket] = field(default_factory=dict)


class Peers:
    def __init__(self, scheduler: Scheduler, codebook: Codebook) -> None:
        self.alive: dict[bytes, _Peer] = {}
        self.catching_up = False
        self.lost_track = False
        """Set when a chain referred to one that this replica never saw."""
        self._scheduler, self._codebook = scheduler, codebook
        self._engines: dict[str, Engine] = {}
        self._missed: FIFOCache[str, bool] = FIFOCache(_MOST_MISSED)

    @property
    def in_flight(self) -> int:
        return sum(len(peer.tickets) for peer in self.alive.values())

    def heard(self, sender: bytes, at: float) -> None:
        if sender in self.alive:
            self.alive[sender].heard_at = at
            return
        self.alive[sender] = _Peer(at)
        if not self.catching_up:
            log("replica joined", replica=sender.decode(errors="replace"))

    def apply(
        self, sender: bytes, event: Placed | FirstToken | Finished | Running | Goodbye, now: float
    ) -> None:
        tickets = self.alive[sender].tickets
        match event:
            case Placed():
                self._adopt(tickets, event, now)
            case FirstToken():
                if ticket := tickets.get(event.request):
                    self._scheduler.first_token(ticket, now)
            case Finished():
                if ticket := tickets.pop(event.request, None):
                    usage = Usage(event.prompt_tokens, event.cached_tokens, event.output_tokens)
                    self._scheduler.finish(ticket, now, event.outcome, usage)
            case Running():
                for ended in tickets.keys() - {placed.request for placed in event.requests}:
                    self._scheduler.finish(tickets.pop(ended), now, Outcome.DONE)
                for placed in event.requests:
                    self._adopt(tickets, placed, now)
            case Goodbye():
                self._drop(sender, Outcome.ABORTED, now)

    def merge(self, event: Holds, at: float) -> None:
        engine = self._engine(event.engine)
        if engine and (self.catching_up or not event.routine):
            if self.catching_up:
                snapshot.calibrate(engine, event.snapshot)
            snapshot.merge(self._scheduler, engine, event.snapshot, at)
            _forget_last_life(engine)

    def found_missed_engines(self) -> bool:
        """True, once, for engines that were sent requests before this replica discovered them."""
        return sum(self._missed.pop(engine.name, False) for engine in self._scheduler.engines) > 0

    def caught_up(self) -> None:
        self.catching_up = self.lost_track = False
        for engine in self._scheduler.engines:
            _forget_last_life(engine)
            # Its counters had passed the replayed requests before this replica first read them.
            engine.audit.restart()

    def expire(self, at: float, now: float) -> None:
        """`at` is how far the log has been read, so a reader that is behind buries nobody."""
        for sender in [name for name, peer in self.alive.items() if at - peer.heard_at > SILENCE_SECONDS]:
            if not self.catching_up:
                requests = len(self.alive[sender].tickets)
                warn("replica went silent", replica=sender.decode(errors="replace"), open_requests=requests)
            self._drop(sender, Outcome.ABORTED, now)

    def lose_sight(self, now: float) -> None:
        """Their requests probably go on, and scrapes will count them as foreign."""
        for sender in list(self.alive):
            self._drop(sender, Outcome.DONE, now)

    def _adopt(self, tickets: dict[int, Ticket], placed: Placed, now: float) -> None:
        chain = self._codebook.unpack(placed.chain) if placed.chain else None
        if placed.request in tickets:
            return
        self.lost_track |= chain is None and placed.chain is not None
        if engine := self._engine(placed.engine):
            facts = placed.model, placed.stream, placed.max_tokens, placed.body_bytes, placed.plain_usage
            whose = placed.service_class or DEFAULT_CLASS, placed.tenant
            ticket = tickets[placed.request] = Ticket(Request(chain, *facts, placed.generates, *whose))
            self._scheduler.adopt(ticket, engine, now)
        else:
            self._missed[placed.engine] = True

    def _drop(self, sender: bytes, outcome: Outcome, now: float) -> None:
        for ticket in self.alive.pop(sender).tickets.values():
            self._scheduler.finish(ticket, now, outcome)

    def _engine(self, name: str) -> Engine | None:
        engine = self._engines.get(name)
        # An engine that has left the pool is never ready, and another may have its name by now.
        if engine is None or not engine.ready:
            self._engines = {engine.name: engine for engine in self._scheduler.engines}
            engine = self._engines.get(name)
        return engine


def _forget_last_life(engine: Engine) -> None:
    """The log may tell of requests from before the engine's process started."""
    if engine.scrape and engine.scrape.started_at:
        engine.ledger.forget(before=time.monotonic() - max(0.0, time.time() - engine.scrape.started_at))
