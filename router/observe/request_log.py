"""One log line for each request, with --log-requests."""

from time import monotonic

from router.logs import log
from router.request.exchange import RequestEnded


def log_request(event: RequestEnded) -> None:
    exchange = event.exchange
    ticket = exchange.tickets[-1] if exchange.tickets else None
    log(
        "request",
        id=exchange.id,
        api=exchange.arrival.route.api,
        service_class=exchange.service_class.name,
        tenant=exchange.tenant_label,
        outcome=exchange.outcome,
        pod=ticket and ticket.engine and ticket.engine.name,
        attempts=len(exchange.tickets),
        seconds=round(monotonic() - exchange.arrived_at, 4),
        decision_seconds=round(exchange.decision_seconds, 6),
        reading_seconds=round(exchange.arrival.reading_seconds, 6),
        prompt_tokens=exchange.usage.prompt_tokens,
        predicted_tokens=ticket and ticket.predicted_tokens,
        cached_tokens=exchange.usage.cached_tokens,
    )
