"""What the status page shows, as JSON. It holds counts, names and request ids, and no prompt."""

import math
from dataclasses import asdict
from time import monotonic
from typing import Any, Final

from router.observe.doctor import examine
from router.observe.insight import WINDOW_MINUTES, Insight
from router.observe.metrics.attainment import Counts
from router.observe.metrics.verdicts import Verdict
from router.pool.pod import Pod
from scorer.engine import Engine
from scorer.explain.breakdown import MEANINGS, Tally

_DECISIONS_SHOWN: Final = 25


def status_of(insight: Insight, requests: int) -> dict[str, Any]:
    core, judged = insight.core, insight.attainment.recent()
    return {
        "unready": core.unready() or (None if core.pool.ready else "no pod is ready"),
        "uptime_seconds": monotonic() - insight.started_at,
        "policy": core.config.scheduler.policy,
        "requests": requests,
        "open_requests": core.open_requests,
        "waiting_requests": core.waiting_requests,
        "window_minutes": WINDOW_MINUTES,
        "attainment": _attainment(sum(judged.values(), Counts())),
        "tenants": [
            {"class": group.service_class, "tenant": group.tenant, **_attainment(judged[group])}
            for group in sorted(judged)
        ],
        "waiting": [
            {"class": name, **asdict(waiting)}
            for name, waiting in sorted(insight.attainment.waiting().items())
            if waiting.requests
        ],
        "recent": _tally(insight.recent()),
        "total": _tally(insight.total()),
        "meanings": MEANINGS,
        "advice": insight.advice()._asdict(),
        "findings": examine(insight)["findings"],
        "pods": [_pod(insight, pod, engine) for engine, pod in core.pool.owners.items()],
        "decisions": insight.decisions.recent(_DECISIONS_SHOWN),
    }


def _attainment(counts: Counts) -> dict[str, Any]:
    requests, tokens = counts.requests.total(), counts.tokens.total()
    return {
        "requests": requests,
        "of_requests": counts.requests[Verdict.MET] / requests if requests else None,
        "of_tokens": counts.tokens[Verdict.MET] / tokens if tokens else None,
        "missed": {
            verdict.value: counts.requests[verdict] for verdict in Verdict if verdict is not Verdict.MET
        },
    }


def _tally(tally: Tally) -> dict[str, Any]:
    tokens = sum(tally.tokens)
    return {
        "prompt_tokens": tokens,
        "breakdown": tally.tokens._asdict(),
        "hit_rate": tally.tokens.cached / tokens if tokens else None,
        "blind_hit_rate": min(1.0, tally.blind / tokens) if tokens else None,
        "saved_tokens": round(tally.tokens.cached - tally.blind),
    }


def _pod(insight: Insight, pod: Pod, engine: Engine) -> dict[str, Any]:
    audit = insight.lately(engine).audit
    state = "asleep" if pod.asleep else "ejected" if pod.ejected else "ready" if pod.ready else "not ready"
    return {
        "name": engine.name,
        "state": state if pod.healthy else "unreachable",
        "requests": engine.requests,
        "in_flight": engine.load.in_flight,
        "seats": round(engine.load.seats) if engine.load.seats < math.inf else None,
        "foreign": engine.foreign,
        "backlog_seconds": engine.load.prefill_backlog(monotonic()),
        "ledger_tokens": round(engine.ledger.capacity),
        "ledger_fill": engine.ledger.fill,
        **{
            name: tokens / audit.prompt if audit.prompt else None
            for name, tokens in (
                ("hit_rate", audit.reported),
                ("false_hit_rate", audit.false_hits),
                ("false_miss_rate", audit.false_misses),
            )
        },
    }
