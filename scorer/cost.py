"""What a request would cost on each engine, in seconds. The cheapest wins."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from msgspec import Struct

from scorer.engine import Engine
from scorer.events import Ticket
from scorer.ledger import matches
from scorer.speed import CONTEXT_SECONDS, TOKEN_SECONDS, prefill_work
from scorer.tree import Run

_PREFILL_WEIGHT: Final = 4.0
_DECODE_STEPS: Final = 128
_BRANCHES_PER_COPY: Final = 4
_REQUESTS_PER_ENGINE: Final = 16


class Cost(Struct, frozen=True, gc=False):
    total: float
    engine: Engine
    matched: float
    """Tokens of the prompt that the engine's ledger holds."""
    queue: float
    prefill: float
    decode: float
    eviction: float


def costs(
    ticket: Ticket, path: list[Run], engines: Sequence[Engine], requests: int, now: float
) -> list[Cost]:
    held, _ = matches(path)
    tokens = ticket.prompt_tokens
    common = common_tokens(path, len(engines), requests)
    own_step = TOKEN_SECONDS + CONTEXT_SECONDS * tokens
    newcomer = not any(run.copies and run.end > common for run in path)
    result = []
    for engine in engines:
        matched = held.get(engine.ledger, 0.0)
        queue = max(0.0, engine.prefill_ends_at - now)
        prefill = (
            _PREFILL_WEIGHT
            * prefill_work(min(tokens, max(matched, common)), tokens)
            * engine.slowness.prefill
        )
        others = engine.in_flight + engine.foreign
        decode = (
            _DECODE_STEPS * engine.slowness.decode * (engine.step_work + (others + engine.foreign) * own_step)
        )
        eviction = 0.05 * engine.taken if newcomer else 0.0
        result.append(
            Cost(queue + prefill + decode + eviction, engine, matched, queue, prefill, decode, eviction)
        )
    return result


def common_tokens(path: list[Run], engines: int, requests: int) -> float:
    for run in path:
        copies = len(run.copies)
        if run.computed and run.branches > _BRANCHES_PER_COPY * min(copies, engines - 1):
            window = max(requests - run.born + 1, min(requests, _REQUESTS_PER_ENGINE * engines))
            if run.uses * engines > min(copies, engines / 2) * window:
                return run.end + run.doubt
    return 0.0
