"""Which engines a request may go to. Filtering comes before any cost is worked out."""

from collections.abc import Sequence

from scorer.engine import Engine
from scorer.tickets import Ticket


def serves(engine: Engine, model: str | None) -> bool:
    return model is None or engine.models is None or model in engine.models


def able(ticket: Ticket, engines: Sequence[Engine]) -> list[Engine]:
    model, tried = ticket.request.model, ticket.tried
    among = engines if ticket.only is None else ticket.only
    ready = [engine for engine in among if engine.ready and serves(engine, model)]
    return [engine for engine in ready if engine not in tried] if tried else ready


def preferred(ticket: Ticket, engines: list[Engine]) -> list[Engine]:
    """Those that are not failing, and whose context surely holds the request or else is the longest."""
    prompt, output = ticket.prompt, ticket.request.max_tokens or 1
    most = (prompt.ratio.most_tokens(prompt.size, prompt.tokens) if prompt.ratio else prompt.size) + output
    best = [engine for engine in engines if not engine.avoided and engine.context_limit >= most]
    if best or not engines:
        return best
    # The count is an estimate, so the pod has the last word.
    likely = min(prompt.tokens + output, max(engine.context_limit for engine in engines))
    best = [engine for engine in engines if engine.context_limit >= likely]
    best = [engine for engine in best if not engine.avoided] or best
    enough = min(most, max(engine.context_limit for engine in best))
    return [engine for engine in best if engine.context_limit >= enough]


def exclusions(ticket: Ticket, engines: Sequence[Engine]) -> list[tuple[Engine, str]]:
    priced = {cost.engine for cost in ticket.costs}
    return [(engine, _why_not(engine, ticket)) for engine in engines if engine not in priced]


def _why_not(engine: Engine, ticket: Ticket) -> str:
    if not engine.ready:
        return "not ready"
    if ticket.only is not None and engine not in ticket.only:
        return "the request is bound to other pods"
    if not serves(engine, ticket.request.model):
        return "does not serve the model"
    if engine in ticket.tried:
        return "already tried"
    return "failing or refusing requests" if engine.avoided else "its context may be too short"
