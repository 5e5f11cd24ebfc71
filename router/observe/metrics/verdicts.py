"""Whether a request that has ended met its objective, and if not, which part it missed.

A request is judged if it asked for generation in a class with an objective, and was not itself at fault.
"""

import math
from enum import StrEnum, auto
from typing import Final

from router.pool.visits import Fault
from router.refusals import Outcome
from router.request.exchange import Exchange
from scorer.objectives import Objective
from scorer.prompt.formats import Api

_BYTES_PER_TOKEN: Final = 4
_OWN_FAULT: Final = frozenset(
    {Outcome.UNKNOWN_MODEL, Outcome.TOO_LARGE, Outcome.RATE_LIMITED, Outcome.UNAUTHORIZED}
)
_UNBROKEN: Final = frozenset({Outcome.OK, Outcome.CLIENT_LEFT})


class Verdict(StrEnum):
    """The `result` label. docs/metrics.md explains each."""

    MET = auto()
    FIRST_TOKEN = auto()
    LATER_TOKENS = auto()
    WHOLE_REPLY = auto()
    NOT_SERVED = auto()


def objective_of(exchange: Exchange) -> Objective | None:
    own = exchange.service_class
    return None if own.background else own.objective or exchange.core.config.scheduler.objective


def judge(exchange: Exchange, now: float) -> tuple[Verdict, float] | None:
    """With its prompt and output tokens. None if it is not judged."""
    objective, outcome, usage = objective_of(exchange), exchange.outcome, exchange.usage
    if objective is None or not _is_owed(exchange, outcome):
        return None
    prompt, output = usage.prompt_tokens or _estimated_prompt(exchange), usage.output_tokens or 0
    first_token_at = exchange.tickets[-1].first_token_at if exchange.tickets else math.inf
    ttft = first_token_at - exchange.arrived_at if first_token_at <= now else None
    # A client may stop a stream once it has read enough, so that is judged as far as it went.
    if outcome not in _UNBROKEN or (outcome is Outcome.CLIENT_LEFT and ttft is None):
        verdict = Verdict.NOT_SERVED
    elif ttft is None and usage.prompt_tokens is None:
        # How long it was allowed to take depends on a length that it did not state.
        return None
    elif objective.met(prompt, output, ttft, now - exchange.arrived_at):
        verdict = Verdict.MET
    elif ttft is None:
        verdict = Verdict.WHOLE_REPLY
    else:
        late = ttft > objective.first_token_seconds(prompt)
        verdict = Verdict.FIRST_TOKEN if late else Verdict.LATER_TOKENS
    return verdict, prompt + output


def _is_owed(exchange: Exchange, outcome: Outcome) -> bool:
    if exchange.arrival.route.api is Api.OTHER:
        # One that there was no room to read most likely asked for generation.
        return outcome is Outcome.BUFFER_FULL and not exchange.arrival.body_bytes
    match outcome:
        case Outcome.OK:
            return True
        case Outcome.REJECTED:
            return exchange.fault is Fault.BUSY
        case Outcome.TIMEOUT:
            # With no fault of a pod's, it was the client that stopped reading.
            return exchange.fault is not None
        case Outcome.QUARANTINED:
            return bool(exchange.tickets)
        case Outcome.NO_POD:
            # A gateway may send it to a pod outside the pool, whose reply is not watched.
            return exchange.pod is None or exchange.fault is not None
    return outcome not in _OWN_FAULT


def _estimated_prompt(exchange: Exchange) -> float:
    if exchange.tickets:
        return exchange.tickets[-1].prompt.tokens
    chain = exchange.arrival.prompt.chain
    return (chain.size if chain else exchange.arrival.body_bytes) / _BYTES_PER_TOKEN
