"""Runs an engine model against the wall clock."""

import asyncio
import math
import time
from bisect import bisect_left
from collections.abc import AsyncIterator
from dataclasses import dataclass

from sim.engine import Engine, EngineRequest, EventKind, Stats
from sim.pod.tokenizer import Tokens, spell

# fmt: off
FIRST_TOKEN_BUCKETS = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75,
    1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0, 2560.0, math.inf,
)
# fmt: on
# Tokens after the first are written at most this often, which bounds a fast pod's CPU.
_FLUSH_SECONDS = 0.01


@dataclass(eq=False)
class Sequence:
    """One prompt and its output."""

    request: EngineRequest
    prompt: Tokens
    output: list[int]
    finish_reason: str
    ready: int = 0  # output tokens generated so far

    @property
    def text(self) -> str:
        return "".join(spell(self.output))


class Job:
    """The sequences of one HTTP request. They run inside `with`; leaving it early aborts them."""

    def __init__(self, engine: "LiveEngine", model: str, sequences: list[Sequence], streamed: bool) -> None:
        self.engine = engine
        self.model = model
        self.sequences = sequences
        self.streamed = streamed
        self.arrived_at = time.monotonic()
        self.progressed = asyncio.Event()

    def __enter__(self) -> "Job":
        self.engine.submit(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.engine.withdraw(self)

    async def finish(self) -> None:
        while any(sequence.ready < len(sequence.output) for sequence in self.sequences):
            await self.progressed.wait()
            self.progressed.clear()

    async def progress(self) -> AsyncIterator[tuple[int, range]]:
        """Yields a sequence's index and the positions of its new tokens, until all have ended."""
        sent = [0] * len(self.sequences)
        while sum(sent) < self.output_tokens:
            await self.progressed.wait()
            self.progressed.clear()
            for index, sequence in enumerate(self.sequences):
                if new := range(sent[index], sequence.ready):
                    sent[index] = new.stop
                    yield index, new

    @property
    def output_tokens(self) -> int:
        return sum(len(sequence.output) for sequence in self.sequences)

    @property
    def cached_tokens(self) -> int:
        """Like vLLM's, the last sequence's alone."""
        return self.sequences[-1].request.cached_tokens

    @property
    def newly_cached_tokens(self) -> int:
        prompt_tokens = len(self.sequences[-1].prompt)
        return prompt_tokens - prompt_tokens % self.engine.model.block_size - self.cached_tokens


class LiveEngine:
    def __init__(self, model: Engine, time_scale: float) -> None:
        self.model = model
        self._time_scale = time_scale
        self.jobs: set[Job] = set()
        self.aborted = 0
        self.finished = {"stop": 0, "length": 0}
        # These move at a first token.
        self.prompt_tokens = self.cached_tokens = self.external_tokens = 0
        self.first_token_counts = [0] * len(FIRST_TOKEN_BUCKETS)
        self.first_token_seconds = 0.0

        self._ended_tokens = 0
        self._active: dict[EngineRequest, tuple[Job, Sequence]] = {}
        self._streaming: set[EngineRequest] = set()  # past their first token
        self._now = 0.0  # the model's time
        self._synced_at = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def time_scale(self) -> float:
        return self._time_scale

    @time_scale.setter
    def time_scale(self, value: float) -> None:
        """Takes effect at once, so a test can hold requests and then let them go."""
        self._sync()
        self._time_scale = value
        self._tick()

    def submit(self, job: Job) -> None:
        self._sync()
        self.jobs.add(job)
        for sequence in job.sequences:
            self._active[sequence.request] = (job, sequence)
            self.model.add(sequence.request, self._now)
        self._tick()

    def withdraw(self, job: Job) -> None:
        self.jobs.discard(job)
        if any(sequence.request in self._active for sequence in job.sequences):
            self._sync()
            for sequence in job.sequences:
                if sequence.request in self._active:
                    self.model.abort(sequence.request, self._now)
                    self._forget(sequence.request)
                    self.aborted += 1
            self._tick()

    def stats(self) -> Stats:
        self._sync()
        return self.model.stats(self._now)

    def generated_tokens(self) -> int:
        return self._ended_tokens + sum(map(self.model.generated, self._active))

    def reset_cache(self) -> bool:
        self._sync()
        return self.model.reset_cache(self._now)

    def _sync(self) -> None:
        """Bring the model up to the wall clock, and pass on its events."""
        wall = time.monotonic()
        if self._time_scale:
            self._now += (wall - self._synced_at) / self._time_scale
        self._synced_at = wall
        events = self.model.advance(self._now)
        while not self._time_scale and self.model.next_event_at < math.inf:
            self._now = self.model.next_event_at
            events += self.model.advance(self._now)
        for _, kind, request in events:
            job, sequence = self._active[request]
            if kind is EventKind.FIRST_TOKEN:
                self._count_first_token(request, wall - job.arrived_at)
                sequence.ready = 1
                if job.streamed:
                    self._streaming.add(request)
            else:
                sequence.ready = request.output_tokens
                self.finished[sequence.finish_reason] += 1
                self._forget(request)
            job.progressed.set()

    def _tick(self, flush: bool = False) -> None:
        self._sync()
        if flush:
            self._timer = None
            for request in self._streaming:
                job, sequence = self._active[request]
                if (ready := self.model.generated(request)) > sequence.ready:
                    sequence.ready = ready
                    job.progressed.set()
        delay = self._seconds_until(self.model.next_event_at)
        if self._streaming:
            delay = min(delay, max(_FLUSH_SECONDS, self._seconds_until(self.model.step_ends_at())))
        loop = asyncio.get_running_loop()
        if delay < math.inf and (self._timer is None or loop.time() + delay < self._timer.when()):
            if self._timer:
                self._timer.cancel()
            # uvloop rounds to milliseconds, and would spin on less.
            self._timer = loop.call_later(max(delay, 0.001), self._tick, True)

    def _seconds_until(self, model_time: float) -> float:
        return (model_time - self._now) * self._time_scale if model_time < math.inf else math.inf

    def _count_first_token(self, request: EngineRequest, seconds: float) -> None:
        self.prompt_tokens += request.prompt_tokens
        self.cached_tokens += request.cached_tokens
        self.external_tokens += request.external_tokens
        self.first_token_counts[bisect_left(FIRST_TOKEN_BUCKETS, seconds)] += 1
        self.first_token_seconds += seconds

    def _forget(self, request: EngineRequest) -> None:
        del self._active[request]
        self._streaming.discard(request)
        self._ended_tokens += request.generated
