"""The event loop. At one instant, engines act first, then scrapes, then the waiting line, then arrivals."""

import math
from random import Random

from sim.engine.request import EngineRequest, EventKind
from sim.engine.scheduler import Engine
from sim.replay.arrivals import Arrivals
from sim.replay.job import Job, Router
from sim.replay.setup import Setup
from sim.traces.trace import Trace


class Loop:
    def __init__(self, trace: Trace, setup: Setup, engines: list[Engine], router: Router) -> None:
        self.jobs: list[Job] = []  # those that reached the router, in order
        self.too_long = 0  # for a pod's whole cache
        self.arrivals = Arrivals(trace, setup)
        self._trace, self._setup, self._engines, self._router = trace, setup, engines, router
        self._engine_times = [math.inf] * len(engines)
        self._unfinished = 0
        self._random = Random(f"traffic {setup.seed}")

    def run(self) -> None:
        router, arrivals, engine_times = self._router, self.arrivals, self._engine_times
        interval = router.scrape_interval
        scrape_at = 0.0 if interval < math.inf else math.inf
        now = 0.0
        while self._unfinished or arrivals.next_at < math.inf:
            engine_at, arrival_at = min(engine_times), arrivals.next_at
            now = max(now, min(engine_at, scrape_at, router.wake_at, arrival_at))
            if now == math.inf:
                raise RuntimeError("the router holds requests that it will never place")
            if engine_at <= now:
                if not self._advance(engine_times.index(engine_at), now):
                    continue
            elif scrape_at <= now:
                router.scrape(now)
                scrape_at += interval
                if not self._unfinished:
                    # Nothing changes in a lull, however long.
                    scrape_at += max(0, (arrival_at - now) // interval - 3) * interval
            elif arrival_at <= now < router.wake_at:
                self._arrive(arrivals.pop(), now)
            for job in router.due(now):
                self._place(job, now)

    def _arrive(self, number: int, now: float) -> None:
        request, setup, engine = self._trace.requests[number], self._setup, self._engines[0]
        if not engine.fits(request.prompt_tokens, request.output_tokens):
            self.too_long += 1
            self.arrivals.ended(number, now)
            return
        stream = self._random.random() >= setup.unstreamed_share
        job = Job(number, request, now, stream, self._trace.reusable_ids(request, engine.block_size))
        self._unfinished += 1
        if self._random.random() < setup.bypass_share:
            self._send(job, self._random.randrange(setup.pods), now)
            return
        self.jobs.append(job)
        if self._router.submit(job, now):
            self._place(job, now)
        elif job.refused:
            self._end(job, now)

    def _place(self, job: Job, now: float) -> None:
        held = [engine.peek(job.block_ids, job.request.prompt_tokens, now) for engine in self._engines]
        job.placed_at, job.overlooked_tokens = now, max(held) - held[job.pod]
        self._send(job, job.pod, now)

    def _send(self, job: Job, pod: int, now: float) -> None:
        engine, request = self._engines[pod], job.request
        job.running = EngineRequest(job.block_ids, request.prompt_tokens, request.output_tokens, job)
        engine.add(job.running, now)
        self._engine_times[pod] = engine.next_event_at

    def _advance(self, pod: int, now: float) -> bool:
        """Returns whether anything happened that shows outside the engine."""
        engine = self._engines[pod]
        events = engine.advance(now)
        self._engine_times[pod] = engine.next_event_at
        for _, kind, running in events:
            job: Job = running.tag
            routed = job.pod >= 0
            if kind is EventKind.FIRST_TOKEN:
                job.first_token_at, job.cached_tokens = now, running.cached_tokens
                if routed and job.stream:
                    self._router.first_token(job, now)
            else:
                job.finished_at, job.preemptions = now, running.preemptions
                if routed:
                    self._router.finish(job, now)
                self._end(job, now)
        return bool(events)

    def _end(self, job: Job, now: float) -> None:
        job.block_ids, job.running = (), None
        self._unfinished -= 1
        self.arrivals.ended(job.number, now)
