"""What the router has learned of its traffic, over the last quarter of an hour and since it started."""

import asyncio
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from time import monotonic
from typing import Final, NamedTuple
from weakref import WeakKeyDictionary

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from router.observe.decisions import Decisions
from router.observe.metrics.attainment import Attainment
from router.pool.pod import Pod
from router.refusals import Outcome
from router.request.core import Core
from router.request.exchange import RequestEnded
from router.series import family, single
from scorer.calibrate.audit import Totals
from scorer.engine import Engine
from scorer.explain.advice import ACTIONS, Advice, advise
from scorer.explain.breakdown import Breakdown, Tally
from scorer.prompt.formats import Api
from scorer.tickets import Ticket

WINDOW_MINUTES: Final = 15
_MARK_SECONDS: Final = 60
# Requests are counted in batches, so that the code runs from the processor's cache.
_BATCH: Final = 64


class Mark(NamedTuple):
    """An engine's counts at one time, or their growth since then."""

    sent: int
    """Requests that the router knows it was sent."""
    served: float
    """Requests that it says it has answered."""
    audit: Totals


class Insight(Collector):
    def __init__(self, core: Core) -> None:
        self.core = core
        self.started_at = monotonic()
        self.decisions = Decisions(core)
        self.attainment = Attainment(core, self.decisions.open, WINDOW_MINUTES)
        self.reports_cached: dict[Pod, bool] = {}
        """Whether a pod's usage has cached tokens, once one of its replies has shown."""
        self.probes: WeakKeyDictionary[Pod, int] = WeakKeyDictionary()
        """The requests that the doctor itself has sent."""
        self.outdated: WeakKeyDictionary[Pod, str | None] = WeakKeyDictionary()
        self._breakdown = Breakdown(core.scheduler.engines)
        self._uncounted: list[Ticket] = []
        self._tallies = deque([Tally()], maxlen=WINDOW_MINUTES)
        self._marks: dict[Engine, deque[Mark]] = {}
        core.events.subscribe(RequestEnded, self._record)
        core.registry.register(self)

    def total(self) -> Tally:
        self._count()
        return self._breakdown.read(monotonic())

    def recent(self) -> Tally:
        """Minutes without traffic do not count, so this outlasts a lull."""
        return self.total().since(self._tallies[0])

    def advice(self) -> Advice:
        for engine, pod in self.core.pool.owners.items():
            if engine.scrape and not engine.scrape.caching:
                return Advice(
                    "more_cache", f"Prefix caching is off on a pod. {pod.kind.fixes['prefix_caching_off']}"
                )
        recent = self.recent()
        return advise(recent.tokens, recent.unpredicted, recent.predictions)

    def lately(self, engine: Engine) -> Mark:
        now = _mark(engine)
        then = self._marks[engine][0] if engine in self._marks else Mark(0, now.served, Totals())
        audit = {name: getattr(now.audit, name) - getattr(then.audit, name) for name in Totals.__slots__}
        return Mark(now.sent - then.sent, now.served - then.served, Totals(**audit))

    async def keep_marks(self) -> None:
        """Note the counts once a minute, and a new engine's as soon as it has been scraped."""
        due_at = monotonic() + _MARK_SECONDS
        while True:
            await asyncio.sleep(min(1.0, self.core.config.probe_interval) / 2)
            self._count()
            self._marks = {
                engine: self._marks.get(engine)
                or deque([Mark(0, _mark(engine).served, Totals())], maxlen=WINDOW_MINUTES)
                for engine in self.core.scheduler.engines
                if engine.scrape
            }
            # A pod that has left the pool has no engines.
            self.reports_cached = {pod: does for pod, does in self.reports_cached.items() if pod.engines}
            if monotonic() >= due_at:
                due_at = monotonic() + _MARK_SECONDS
                self.attainment.mark()
                for engine, marks in self._marks.items():
                    marks.append(_mark(engine))
                if (tally := self.total()) != self._tallies[-1]:
                    self._tallies.append(tally)

    def collect(self) -> Iterator[Metric]:
        total = self.total()
        tokens = family("prompt_tokens_total", "Prompt tokens, by where they went.", "fate")
        for fate, count in total.tokens._asdict().items():
            tokens.add_metric([fate], count)
        yield tokens
        yield single(
            "blind_cached_tokens_total",
            "Prompt tokens that cache-blind routing would have served from cache, estimated.",
            total.blind,
        )
        advice, chosen = family("advice", "1 for what would help most now.", "action"), self.advice().action
        for action in ACTIONS:
            advice.add_metric([action], action == chosen)
        yield advice

    def _record(self, event: RequestEnded) -> None:
        exchange = event.exchange
        api, reply, pod = exchange.arrival.route.api, exchange.reply, exchange.pod
        if not (pod and reply and reply.started) or reply.error_status or api is Api.OTHER:
            return
        self._uncounted.append(exchange.tickets[-1])
        if len(self._uncounted) == _BATCH:
            self._count()
        # Responses has the count whatever the pod's flags, and a stream cut short may lack it.
        if exchange.usage.prompt_tokens and api is not Api.RESPONSES and exchange.outcome is Outcome.OK:
            self.reports_cached[pod] = exchange.usage.cached_tokens is not None

    def _count(self) -> None:
        tickets, self._uncounted, now = self._uncounted, [], monotonic()
        for ticket in tickets:
            self._breakdown.record(ticket, now)


def _mark(engine: Engine) -> Mark:
    served = engine.scrape.first_tokens if engine.scrape else None
    return Mark(engine.requests, served or 0.0, replace(engine.audit.totals))
