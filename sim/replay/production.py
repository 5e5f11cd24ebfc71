"""Drives the production scheduler, telling it only what a live router would know."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Final, NamedTuple

from scorer.classes import ServiceClass, Tenant
from scorer.engine import Engine as View
from scorer.events import LineFull, Outcome, Request, Scrape, Usage
from scorer.scheduler import Scheduler
from scorer.settings import Settings
from scorer.tickets import Ticket
from sim.engine.scheduler import Engine
from sim.replay.prompts import MODEL, prompts_of
from sim.scenario.job import Job, Router
from sim.scenario.setup import Feedback, Setup
from sim.traces.mixing import TrafficClass
from sim.traces.trace import Trace

_SAMPLES_PER_TURNOVER: Final = 10
_LINE_FULL_RETRY_AFTER: Final = 5.0  # as the proxy answers


class LedgerSize(NamedTuple):
    at: float
    pod: int
    turnovers: float  # the tokens that the pod has prefilled, over its cache's size
    tokens: float


@cache
def service_class_of(traffic: TrafficClass) -> ServiceClass:
    """A replay counts priorities as vLLM does, lowest first."""
    return ServiceClass(traffic.name, -(traffic.priority or 0), traffic.objective, traffic.background)


class Production(Router):
    scrape_interval = 1.0

    def __init__(self, trace: Trace, setup: Setup, engines: list[Engine], settings: Settings) -> None:
        self.scheduler = Scheduler(replace(settings, objective=setup.slo))
        self.ledger_sizes: list[LedgerSize] = []
        self._setup, self._engines = setup, engines
        self._prompts = prompts_of(trace, setup.seed)
        self._views: dict[int, View] = {}  # of the pods that are ready
        self._pods: dict[str, int] = {}
        self._tickets: dict[Job, Ticket] = {}
        self._jobs: dict[Ticket, Job] = {}
        self._next_sample = [0.0] * len(engines)
        self._late: dict[int, Scrape] = {}
        for pod in range(setup.pods):
            self.pod_joined(pod, -1.0)

    @property
    def wake_at(self) -> float:
        return self.scheduler.wake_at

    def request_of(self, job: Job) -> Request:
        """A class's priority is the operator's word, and a record's own is its client's."""
        chain, traffic_class = self._prompts.chain(job.number), job.traffic_class
        return Request(
            chain,
            MODEL,
            job.stream,
            body_bytes=chain.size,
            service_class=service_class_of(traffic_class),
            tenant=Tenant(job.request.tenant or ""),
            urgency=-job.request.priority if traffic_class.priority is None else 0,
        )

    def submit(self, job: Job, now: float) -> bool:
        ticket = Ticket(self.request_of(job))
        try:
            placed = self.scheduler.submit(ticket, now)
        except LineFull:
            job.refused, job.retry_after = True, _LINE_FULL_RETRY_AFTER
            return False
        self._tickets[job], self._jobs[ticket] = ticket, job
        if placed:
            self._placed(job, ticket)
        return placed

    def due(self, now: float) -> Sequence[Job]:
        if self.scheduler.settled:
            return ()
        jobs = []
        for ticket in self.scheduler.due(now):
            jobs.append(job := self._jobs[ticket])
            if ticket.engine:
                self._placed(job, ticket)
            else:
                job.refused, job.retry_after = True, _LINE_FULL_RETRY_AFTER
                self._end(job, now, Outcome.REFUSED, Usage())
        return jobs

    def scrape(self, now: float) -> None:
        for pod in self._views:
            self._scrape(pod, now)

    def pod_joined(self, pod: int, now: float) -> None:
        view = self._views[pod] = self.scheduler.add_engine(f"pod-{pod}")
        self._pods[view.name] = pod
        self._late[pod] = self._read(pod, now - self.scrape_interval)
        self._scrape(pod, now)

    def pod_left(self, pod: int, now: float) -> None:
        self.scheduler.remove_engine(self._views.pop(pod))

    def first_token(self, job: Job, now: float) -> None:
        self.scheduler.first_token(self._tickets[job], now)

    def finish(self, job: Job, now: float) -> None:
        feedback = self._setup.feedback
        usage = Usage(
            prompt_tokens=None if feedback is Feedback.COUNTERS else job.request.prompt_tokens,
            cached_tokens=job.cached_tokens if feedback is Feedback.CACHED else None,
            output_tokens=job.request.output_tokens,
        )
        self._end(job, now, Outcome.DONE, usage)

    def abort(self, job: Job, now: float) -> None:
        self._end(job, now, Outcome.ABORTED, Usage())

    def _end(self, job: Job, now: float, outcome: Outcome, usage: Usage) -> None:
        ticket = self._tickets.pop(job)
        self._jobs.pop(ticket, None)
        self.scheduler.finish(ticket, now, outcome, usage)

    def _scrape(self, pod: int, now: float) -> None:
        self.scheduler.scraped(self._views[pod], self._late[pod], now)
        self._late[pod] = self._read(pod, now)

    def _placed(self, job: Job, ticket: Ticket) -> None:
        assert ticket.engine
        job.pod, job.predicted_tokens = self._pods[ticket.engine.name], ticket.predicted_tokens

    def _read(self, pod: int, now: float) -> Scrape:
        engine = self._engines[pod]
        stats = engine.stats(now)
        turnovers = (stats.queries - stats.hits) / engine.capacity_tokens
        if now >= 0 and turnovers >= self._next_sample[pod]:
            self._next_sample[pod] = (int(turnovers * _SAMPLES_PER_TURNOVER) + 1) / _SAMPLES_PER_TURNOVER
            self.ledger_sizes.append(LedgerSize(now, pod, turnovers, self._views[pod].ledger.capacity))
        return Scrape(
            taken_at=now,
            running=stats.running,
            waiting=stats.waiting,
            pinned_share=stats.pinned_share,
            queries=stats.queries,
            hits=stats.hits + stats.external_hits,
            first_tokens=stats.first_tokens,
            cache_tokens=round(engine.capacity_tokens * self._setup.advertised_ratio),
            block_tokens=engine.block_size,
        )
