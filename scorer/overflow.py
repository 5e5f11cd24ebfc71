"""Where overdue requests go, and how they come back.

Spread over the pool they would put a long queue in every engine, and nothing would be answered soon.
So they are queued on a few engines, and the rest stay quick. When the overload passes, engines with
nothing to do recall requests from those queues, so the backlog drains as fast as if it had been spread.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, takewhile
from typing import Final

from scorer.cost import Cost, cheapest
from scorer.engine import Engine
from scorer.events import Ticket
from scorer.speed import CONTEXT_SECONDS

# An overflow queue may be this many times the part of the fair wait that is over the threshold.
_CONCENTRATION: Final = 3.0
_THRESHOLD_SECONDS: Final = 7.0
_MOST_WASTED_SHARE: Final = 0.5
_QUEUE_WEIGHT: Final = 0.1
# A decode's share of an engine's time, with the steps' fixed cost, over that of reading its context.
_DECODE_OVERHEAD: Final = 1.4
_WORTH_RECALLING_SECONDS: Final = 5.0
# A scrape is a moment old, so the first few requests that it shows waiting may have started since.
_MAY_HAVE_STARTED: Final = 2
_QUEUES_TRIED: Final = 2
_TICKETS_TRIED: Final = 2


def service_seconds(cost: Cost, tokens: float, output: float) -> float:
    return cost.work + _decode_seconds(cost.engine, tokens, output)


def backlog(engine: Engine, output: float, now: float) -> float:
    """Seconds until a request sent now would start. Where memory is full, decodes must end first."""
    return engine.backlog(now) + _decode_seconds(engine, max(0.0, engine.ledger.pinned - engine.room), output)


def _decode_seconds(engine: Engine, tokens: float, output: float) -> float:
    return _DECODE_OVERHEAD * CONTEXT_SECONDS * tokens * output * engine.speed.decode


def overflow_engine(
    ticket: Ticket, costs: Sequence[Cost], best: Cost, fair_wait: float, output: float, now: float
) -> Cost:
    """An engine that already queues overdue requests, if one is not too far behind. Otherwise `best`."""
    if fair_wait <= _THRESHOLD_SECONDS:
        return best
    longest = _THRESHOLD_SECONDS + _CONCENTRATION * (fair_wait - _THRESHOLD_SECONDS)
    queues = [
        cost for cost in costs if overflows(cost.engine) and backlog(cost.engine, output, now) <= longest
    ]
    chosen = min(
        queues, key=lambda cost: cost.prefill + _QUEUE_WEIGHT * cost.engine.backlog(now), default=best
    )
    # Overload is no time to throw a cached prompt away.
    if best.matched - chosen.matched > _MOST_WASTED_SHARE * ticket.prompt_tokens:
        return best
    chosen.engine.last_overdue = ticket
    return chosen


def overflows(engine: Engine) -> bool:
    return engine.last_overdue in engine.prefilling


class Recaller:
    def __init__(self, price: Callable[[Ticket, float], list[Cost]]) -> None:
        self.queues: dict[Engine, None] = {}
        """The engines that were sent overdue requests and may still have them queued."""
        self.wake_at = math.inf
        self._price = price

    def drop(self, engine: Engine) -> None:
        self.queues.pop(engine, None)
        self.wake_at = math.inf

    def recall(self, engines: Sequence[Engine], now: float) -> tuple[Ticket, Engine] | None:
        self.wake_at = math.inf
        if not self.queues:
            return None
        self.queues = {
            engine: None for engine in self.queues if engine.backlog(now) > _WORTH_RECALLING_SECONDS
        }
        if not self.queues or not any(engine.opens_at <= now for engine in engines):
            return None
        for queue in sorted(self.queues, key=lambda engine: -engine.prefill_ends_at)[:_QUEUES_TRIED]:
            for ticket, ahead in islice(_unstarted(queue), _TICKETS_TRIED):
                costs = [cost for cost in self._price(ticket, now) if cost.engine is not queue]
                sooner = [cost for cost in costs if cost.work + cost.starts_in < ahead + ticket.prefill_work]
                if ready := [cost for cost in sooner if not cost.starts_in]:
                    return ticket, cheapest(ready).engine
                self.wake_at = min([self.wake_at, *(now + cost.starts_in + 1e-6 for cost in sooner)])
        return None


def _unstarted(engine: Engine) -> Iterator[tuple[Ticket, float]]:
    """Oldest first, the requests that both the model and the engine's own gauge show far from starting,
    each with the seconds of prefill ahead of it."""
    scrape = engine.scrape
    if scrape is None or scrape.waiting is None:
        return
    unseen = sum(1 for _ in takewhile(lambda t: t.placed_at >= scrape.taken_at, reversed(engine.prefilling)))
    seen = len(engine.prefilling) - unseen
    safe_from = seen - (scrape.waiting - engine.foreign - _MAY_HAVE_STARTED)
    ahead = 0.0
    for position, ticket in enumerate(islice(engine.prefilling, seen)):
        if ticket.movable and position >= safe_from and ahead > _WORTH_RECALLING_SECONDS:
            yield ticket, ahead
        ahead += ticket.prefill_work * engine.speed.prefill
