"""Recent routing decisions. A request leaves only references here, which are described when asked for."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import islice
from time import monotonic, time
from typing import Any, Final

from msgspec import Struct
from msgspec.structs import asdict

from router.config import MIB
from router.observe.metrics import COST_PARTS
from router.request.core import Core
from router.request.exchange import COST_BYTES, Exchange, RequestArrived, RequestEnded
from scorer.events import Request, Usage
from scorer.tickets import Cost, Ticket

MOST_BYTES: Final = 16 * MIB
_ATTEMPT_BYTES: Final = 2500
# An engine makes a reply's id from the request's.
_REPLY_ID_PREFIXES: Final = ("", "chatcmpl-", "cmpl-", "resp_")


class _Decision(Struct, gc=False):
    id: str
    arrived_at: float
    ended_at: float
    api: str
    service_class: str
    tenant: str
    outcome: str
    status: int
    usage: Usage
    tickets: list[Ticket]
    size: int = 0


class Decisions:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._ended: deque[_Decision] = deque()
        self._bytes = 0
        self.open: set[Exchange] = set()
        core.events.subscribe(RequestArrived, lambda event: self.open.add(event.exchange))
        core.events.subscribe(RequestEnded, self._record)

    def __len__(self) -> int:
        return len(self._ended)

    def _record(self, event: RequestEnded) -> None:
        self.open.remove(exchange := event.exchange)
        tickets, size = exchange.tickets, _ATTEMPT_BYTES
        if tickets:
            chain = tickets[0].request.chain
            size = len(tickets) * (size + COST_BYTES * len(self._core.scheduler.engines))
            size += (8 * len(chain.hashes) if chain else 0) + 4 * len(tickets[0].request.model or "")
        self._ended.append(_decision(exchange, exchange.outcome, size))
        self._bytes += size
        while self._bytes > MOST_BYTES:
            self._bytes -= self._ended.popleft().size

    def recent(self, count: int) -> list[dict[str, Any]]:
        """Summaries of the requests that ended last, newest first."""
        return [_summary(decision) for decision in islice(reversed(self._ended), count)]

    def explain(self, request_id: str) -> dict[str, Any] | None:
        """A client may reuse an id, and then its latest request is meant."""
        for name in dict.fromkeys(request_id.removeprefix(prefix) for prefix in _REPLY_ID_PREFIXES):
            if decision := next(self._named(name), None):
                return _summary(decision) | {"attempts": _attempts(decision)}
        return None

    def _named(self, name: str) -> Iterator[_Decision]:
        yield from (_decision(e, "open", 0) for e in self.open if e.id == name)
        yield from (decision for decision in reversed(self._ended) if decision.id == name)


def _decision(e: Exchange, outcome: str, size: int) -> _Decision:
    asked = e.arrival.route.api, e.service_class.name, e.tenant_label
    return _Decision(e.id, e.arrived_at, monotonic(), *asked, outcome, e.status, e.usage, e.tickets, size)


def _summary(decision: _Decision) -> dict[str, Any]:
    last = decision.tickets[-1] if decision.tickets else Ticket(Request(None))
    first_token = last.first_token_at - decision.arrived_at
    return {
        "id": decision.id,
        "arrived_at": time() - monotonic() + decision.arrived_at,
        "api": decision.api,
        "class": decision.service_class,
        "tenant": decision.tenant,
        "outcome": decision.outcome,
        "status": decision.status or None,
        "pod": last.engine.name if last.engine else None,
        "retries": max(0, len(decision.tickets) - 1),
        "waited_seconds": _waited(decision.tickets[0], decision) if decision.tickets else 0.0,
        "first_token_seconds": first_token if first_token < math.inf else None,
        "seconds": decision.ended_at - decision.arrived_at,
        "estimated_prompt_tokens": round(last.prompt.tokens),
        "seen_tokens": round(last.prompt.seen_tokens),
        "predicted_tokens": last.predicted_tokens,
        "reported": asdict(decision.usage),
    }


def _waited(ticket: Ticket, decision: _Decision) -> float:
    return max(0.0, min(ticket.placed_at, decision.ended_at) - ticket.submitted_at)


def _attempts(decision: _Decision) -> list[dict[str, Any]]:
    return [
        {
            "pod": ticket.engine.name if ticket.engine else None,
            "placed_after_seconds": _waited(ticket, decision) if ticket.engine else None,
            "predicted_tokens": ticket.predicted_tokens,
            "candidates": [_candidate(cost) for cost in sorted(ticket.costs, key=lambda cost: cost.total)],
            "excluded": [{"pod": engine.name, "reason": reason} for engine, reason in ticket.excluded],
        }
        for ticket in decision.tickets
    ]


def _candidate(cost: Cost) -> dict[str, Any]:
    return {
        "pod": cost.engine.name,
        "matched_tokens": round(cost.matched),
        "requests": cost.requests,
        "starts_in_seconds": cost.starts_in,
        "cost_seconds": cost.total,
        "cost_parts": {part: getattr(cost, part) for part in COST_PARTS},
    }
