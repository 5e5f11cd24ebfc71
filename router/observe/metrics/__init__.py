"""Prometheus metrics. Per-pod series are read from the live pool at each scrape, so none outlives its
pod, and no label holds anything that a client chose."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate
from time import monotonic
from typing import Final

from prometheus_client import ProcessCollector
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from router.logs import dropped_lines
from router.pool.pod import Pod
from router.refusals import Outcome
from router.request.core import Core
from router.request.exchange import RequestEnded
from router.series import PREFIX, family, single
from scorer.engine import Engine

COST_PARTS: Final = ("queue", "prefill", "decode", "eviction", "affinity", "misses")
_LATENCIES: Final = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 45, 90, 180, 600, 1800, 3600)
_MOMENTS: Final = (5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 0.01, 0.025, 0.1, 0.25, 1, 5)

_POD_SERIES: Final[dict[str, tuple[str, Callable[[Pod, Engine], float]]]] = {
    "up": ("1 if the pod is ready for requests.", lambda p, _: p.ready),
    "ejected": ("1 while the pod is avoided for failing requests.", lambda p, _: p.ejected),
    "ejections_total": ("Times the pod was ejected.", lambda p, _: p.ejections),
    "scrape_age_seconds": ("Since its metrics were read.", lambda p, _: monotonic() - p.scraped_at),
    "requests_total": ("Requests sent to the pod.", lambda _, e: e.requests),
    "requests_in_flight": ("Requests open on the pod.", lambda _, e: e.load.in_flight),
    "seats": ("The most requests that it runs at once, as learned.", lambda _, e: e.load.seats),
    "foreign_requests": ("Requests on the pod that bypassed the router.", lambda _, e: e.foreign),
    "prefill_backlog_seconds": ("Prefill yet to do.", lambda _, e: e.load.prefill_backlog(monotonic())),
    "prefill_slowness_ratio": ("Prefill time over the reference's.", lambda _, e: e.load.timing.own.prefill),
    "decode_slowness_ratio": ("Decode time over the reference's.", lambda _, e: e.load.timing.own.decode),
    "ledger_capacity_tokens": ("The ledger's size.", lambda _, e: e.ledger.capacity),
    "ledger_fill_ratio": ("The share of the ledger in use.", lambda _, e: e.ledger.fill),
    "ledger_pinned_tokens": ("Tokens held by running requests.", lambda _, e: e.ledger.pinned),
    "cache_wipes_total": ("Times the pod's cache was found wiped.", lambda _, e: e.audit.totals.wipes),
    "checked_prompt_tokens_total": ("Prompt tokens that were checked.", lambda _, e: e.audit.totals.prompt),
    "predicted_cached_tokens_total": ("Of those, predicted cached.", lambda _, e: e.audit.totals.predicted),
    "reported_cached_tokens_total": ("Of those, reported cached.", lambda _, e: e.audit.totals.reported),
    "false_hit_tokens_total": ("Tokens wrongly predicted cached.", lambda _, e: e.audit.totals.false_hits),
    "false_miss_tokens_total": ("Tokens cached but not predicted.", lambda _, e: e.audit.totals.false_misses),
}


class Histogram(Collector):
    """The library's takes two locks and scans its buckets for each value, and a request has four."""

    def __init__(self, name: str, description: str, bounds: tuple[float, ...]) -> None:
        self._name, self._description, self._bounds = PREFIX + name, description, bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def collect(self) -> Iterator[Metric]:
        labels = map(floatToGoString, (*self._bounds, math.inf))
        buckets = list(zip(labels, accumulate(self._counts), strict=True))
        yield HistogramMetricFamily(self._name, self._description, buckets, self._sum)


class Metrics(Collector):
    def __init__(self, core: Core) -> None:
        self._core = core
        self.outcomes = Counter(dict.fromkeys(Outcome, 0))
        self._retries = self._unreadable = 0
        self._first_token = Histogram("time_to_first_token_seconds", "From arrival, for streams.", _LATENCIES)
        self._duration = Histogram("request_duration_seconds", "From arrival to a whole reply.", _LATENCIES)
        self._wait = Histogram("wait_seconds", "Time spent waiting in the router.", (0, *_LATENCIES))
        self._decision = Histogram("decision_seconds", "Time to read, hash and score a request.", _MOMENTS)
        self.loop_lag = Histogram("event_loop_lag_seconds", "How late the event loop ran a timer.", _MOMENTS)
        ProcessCollector(registry=core.registry)
        for collector in (self, self._first_token, self._duration, self._wait, self._decision, self.loop_lag):
            core.registry.register(collector)
        core.events.subscribe(RequestEnded, self._record)

    def _record(self, event: RequestEnded) -> None:
        exchange = event.exchange
        self.outcomes[exchange.outcome] += 1
        self._unreadable += not exchange.arrival.prompt.readable
        if not exchange.tickets:
            return
        last, now = exchange.tickets[-1], monotonic()
        self._retries += len(exchange.tickets) - 1
        self._decision.observe(exchange.decision_seconds)
        self._wait.observe(exchange.waited_seconds)
        if last.first_token_at <= now:
            self._first_token.observe(last.first_token_at - exchange.arrived_at)
        if exchange.outcome is Outcome.OK:
            self._duration.observe(now - exchange.arrived_at)

    def collect(self) -> Iterator[Metric]:
        core = self._core
        requests = family("requests_total", "Requests ended, by outcome.", "outcome")
        for outcome, count in self.outcomes.items():
            requests.add_metric([outcome], count)
        yield requests
        yield single("retries_total", "Attempts after a request's first.", self._retries)
        yield single("unreadable_requests_total", "Bodies routed by load alone.", self._unreadable)
        yield single("requests_in_flight", "Requests open in the router, waiting or not.", core.open_requests)
        yield single("waiting_requests", "Requests that wait for room or for a pod.", core.waiting_requests)
        yield single("waiting_bytes", "The bodies of waiting requests.", core.waiting_bytes)
        yield single("buffered_bytes", "Headers, bodies and unread replies held in memory.", core.memory.held)
        yield single("log_lines_dropped_total", "Lines that standard error did not take.", dropped_lines())
        yield single("ready_pods", "Pods that are ready for requests.", len(core.pool.ready))

        for name, (description, read) in _POD_SERIES.items():
            series = family(f"pod_{name}", description, "endpoint")
            for engine, pod in core.pool.owners.items():
                series.add_metric([engine.name], read(pod, engine))
            yield series
        scores = family("pod_score_seconds", "What the latest request would have cost there.", "endpoint")
        parts = family("pod_score_part_seconds", "The terms that add up to the score.", "endpoint", "part")
        for engine, cost in core.scheduler.last_costs.items():
            scores.add_metric([engine.name], cost.total)
            for part in COST_PARTS:
                parts.add_metric([engine.name, part], getattr(cost, part))
        yield scores
        yield parts
