"""The forecast for one engine: when it will have prefilled what it was sent, and how fast it decodes.

Load comes from the router's own counts, so it is exact at every pick. The engine prefills in the order
of arrival, and meanwhile its other requests all but stand still. A stream's first token says where it has
got to; otherwise the model's time stands in. Every running request gains a token a step, so one count of
steps says how far each has come.
"""

import math
from dataclasses import dataclass
from operator import sub
from typing import Final

from scorer.cache.view import PromptView
from scorer.calibrate.speed import STEP_TOKENS, Speed, Work, experts_woken
from scorer.calibrate.timing import Timing
from scorer.promise import Promise
from scorer.units import Seconds

# An engine takes the next request this many tokens before it runs out, so that small ones batch.
_LOOKAHEAD_TOKENS: Final = 4096
# A prefill may take this share longer than forecast, since its tokens are an estimate.
OVERRUN: Final = 0.3
_NO_WORK: Final = Work(0, 0, 0, 0, 0, 0)


@dataclass(slots=True, eq=False)
class LoadEntry:
    """One request's part in an engine's load."""

    prompt: PromptView
    promise: Promise
    cached: float
    own_tokens: float  # Of its prompt, those that no other running request had pinned.
    crowded: bool  # Whether the engine had no room for it when it was sent.
    placed_at: float
    first_token_at: float = math.inf
    prefill_seconds: float = 0.0
    first_step: float = 0.0  # The engine's count of steps at its first token.
    paced_from: float = 0.0  # When its objective for later tokens starts to run.
    work_before: Work = _NO_WORK  # All that the engine had done at its last event, to learn speed from.


class Load:
    def __init__(self, pool: Speed) -> None:
        self.timing = Timing(pool)
        self.room = math.inf
        """The tokens that running requests can pin. An offload tier adds to the ledger, not to this."""
        self.seats = math.inf
        self.in_flight = self.first_tokens = 0
        self.generating: dict[LoadEntry, None] = {}
        self.hopeful: dict[LoadEntry, None] = {}  # Those that can still meet an objective.
        self.prefilling: dict[LoadEntry, None] = {}
        self.prefill_ends_at = self.opens_at = -math.inf
        self.batch = self.context = 0.0  # The requests in a step, and the tokens that they read.
        self.step = pool.step_seconds(0, 0)
        self.context_tokens = 0.0  # In memory, where a shared prefix counts once.

        self._queued_tokens = self._queued_seconds = self._prompt_tokens = self._first_steps = 0.0
        self._steps = self._experts = self._sequences = self._read = self._tokens = self._attention = 0.0
        self._counted_at = self._head_began_at = self._last_first_token_at = -math.inf

    def set_limits(self, room: float, seats: float) -> None:
        self.room, self.seats = room, seats

    def prefill_backlog(self, now: float) -> float:
        """Seconds until it has prefilled all that it was sent."""
        return max(0.0, self.prefill_ends_at - now)

    def steps_at(self, time: float) -> float:
        """The count of steps at a time when it will have no prefill left."""
        since = self._counted_at if self._counted_at > self.prefill_ends_at else self.prefill_ends_at
        return self._steps + (time - since) / self.step if self.generating else self._steps

    def generated(self, entry: LoadEntry) -> float:
        """Its tokens so far, as of the last event."""
        return self._steps - entry.first_step

    def engine_seconds(self, prompt: float, cached: float, output: float) -> float:
        """One request's share of the engine's time, when the engine is as full as it can be."""
        context = prompt + output / 2
        batch = max(1.0, min(self.seats, self.room / (context + 1), STEP_TOKENS))
        step = self.timing.speed.step_seconds(batch, batch * context)
        return self.timing.speed.prefill_seconds(cached, prompt) + output * step / batch

    def catch_up(self, now: float) -> None:
        """Presume the first tokens of replies that are not streamed, as far as there is room for them."""
        while self.prefilling and not (head := next(iter(self.prefilling))).prompt.request.stream:
            running = len(self.generating) - len(self.prefilling)
            memory = self.context_tokens - self._queued_tokens + head.own_tokens
            if running and (memory > self.room or running >= self.seats):
                self._count_steps(now, stalled_until=-math.inf)
                return self._plan(now)
            ends_at = self._head_began_at + head.prefill_seconds
            if ends_at > now:
                break
            self._prefilled(head)
            self._last_first_token_at = ends_at
            self._counted_at = max(self._counted_at, ends_at)
            self._plan(ends_at)
        # A first token that is late by more than a step shows a longer prefill, and not more steps.
        overrun = max(0.0, OVERRUN * self._queued_seconds - self.step)
        return self._count_steps(now, self.prefill_ends_at + overrun if self.prefilling else -math.inf)

    def first_token(self, entry: LoadEntry, now: float) -> None:
        self.catch_up(now)
        entry.first_token_at = now
        if entry in self.prefilling:
            self.first_tokens += 1
            placed_at = next(iter(self.prefilling)).placed_at
            tokens, attention = self._tokens, self._attention
            # Whatever was sent before this one has been prefilled too.
            while entry in self.prefilling:
                self._prefilled(next(iter(self.prefilling)))
            if not entry.crowded:
                self._learn_from_prefill(entry, placed_at, self._tokens - tokens, self._attention - attention)
            self._last_first_token_at = now
            self._plan(now)
        if entry in self.generating:
            self._start_pacing(entry, now)
            entry.work_before = self._work_done(now)

    def add(self, entry: LoadEntry, now: float) -> None:
        self.in_flight += 1
        if not entry.prompt.request.generates:
            return
        self.catch_up(now)
        entry.work_before = self._work_done(now)
        seconds = self.timing.speed.prefill_seconds(entry.cached, entry.prompt.tokens)
        entry.prefill_seconds = self.timing.serial_share * seconds
        # If the model's time for the head has passed, it says nothing about this request's.
        began_at = max(self._head_began_at, now - self._queued_seconds)
        self.generating[entry] = self.prefilling[entry] = None
        self._queued_seconds += entry.prefill_seconds
        self._queued_tokens += entry.own_tokens
        self._plan(began_at)
        self._start_pacing(entry, self.prefill_ends_at)
        self._count(entry, 1)

    def remove(self, entry: LoadEntry, ran: bool, output: int, now: float) -> None:
        """`output` is 0 unless the reply's timing is worth learning from."""
        self.in_flight -= 1
        if entry not in self.generating:
            return
        if entry in self.prefilling:
            head = next(iter(self.prefilling)) is entry
            self._prefilled(entry) if ran else self._dequeue(entry)
            self._plan(now if head else self._head_began_at)
        if output and not entry.crowded:
            self._learn_from_reply(entry, output, now)
        del self.generating[entry]
        self.hopeful.pop(entry, None)
        self._first_steps -= entry.first_step
        self._count(entry, -1)

    def review_speed(self, queued: bool, idle: bool) -> None:
        """At each scrape. `queued` is whether the engine says that requests are waiting."""
        if queued:
            self.timing.saw_queue()
        # An engine that is passed over for being slow must be tried again some time.
        if idle:
            self.timing.own.fade()
        self.timing.choose_speed(self.batch, self.context)

    def _start_pacing(self, entry: LoadEntry, first_token_at: float) -> None:
        self._first_steps += self._steps - entry.first_step
        entry.first_step, due_at = self._steps, entry.promise.first_token_by
        streamed = entry.prompt.request.stream
        entry.paced_from = first_token_at if streamed else due_at
        if entry.promise.value and (first_token_at <= due_at or not streamed):
            self.hopeful[entry] = None
        else:
            self.hopeful.pop(entry, None)

    def _count(self, entry: LoadEntry, change: int) -> None:
        self.context_tokens += change * entry.own_tokens
        self._prompt_tokens += change * entry.prompt.tokens
        if not self.generating:
            self.context_tokens = self._prompt_tokens = self._first_steps = 0.0  # Sheds rounding errors.
        self._measure_step()

    def _measure_step(self) -> None:
        requests = len(self.generating)
        # Requests for which there is no room are queued, and take no part in a step.
        running = min(1.0, self.room / max(1.0, self.context_tokens), self.seats / max(1, requests))
        generated = min(self.room, max(0.0, requests * self._steps - self._first_steps))
        self.batch, self.context = running * requests, running * (self._prompt_tokens + generated)
        self.step = self.timing.speed.step_seconds(self.batch, self.context)

    def _count_steps(self, now: float, stalled_until: float) -> None:
        since, self._counted_at = max(self._counted_at, stalled_until), now
        if self.generating and since < now:
            steps = (now - since) / self.step
            self._steps += steps
            self._experts += steps * experts_woken(self.batch)
            self._sequences += steps * self.batch
            self._read += steps * self.context
            self._measure_step()

    def _work_done(self, now: float) -> Work:
        """The part done of the current prompt is included."""
        tokens = attention = 0.0
        if self.prefilling:
            head = next(iter(self.prefilling))
            share = min(1.0, (now - self._head_began_at) / (head.prefill_seconds or math.inf))
            tokens = share * (head.prompt.tokens - head.cached)
            attention = tokens * (head.prompt.tokens + head.cached) / 2
        return Work(
            self._steps, self._experts, self._sequences, self._read,
            self._tokens + tokens, self._attention + attention,
        )  # fmt: skip

    def _plan(self, head_began_at: float) -> None:
        self._head_began_at = head_began_at
        self.prefill_ends_at = head_began_at + self._queued_seconds
        self.opens_at = self.prefill_ends_at - self.timing.speed.prefill_seconds(0, _LOOKAHEAD_TOKENS)

    def _dequeue(self, entry: LoadEntry) -> None:
        del self.prefilling[entry]
        self._queued_seconds -= entry.prefill_seconds
        self._queued_tokens -= entry.own_tokens
        if not self.prefilling:
            self._queued_seconds = self._queued_tokens = 0.0

    def _prefilled(self, entry: LoadEntry) -> None:
        self._dequeue(entry)
        tokens = entry.prompt.tokens - entry.cached
        self._tokens += tokens
        self._attention += tokens * (entry.prompt.tokens + entry.cached) / 2
        entry.prompt.prefilled()

    def _learn_from_prefill(self, entry: LoadEntry, began_at: float, tokens: float, attention: float) -> None:
        now, overlapped = entry.first_token_at, began_at < self._last_first_token_at
        batch, context = max(0.0, self.batch - 1), max(0.0, self.context - entry.prompt.tokens)
        # On a running engine it first waits for the step under way to end.
        steps = 1 + tokens / STEP_TOKENS + (batch > 0 and not overlapped) / 2
        work = Work(steps, steps * experts_woken(batch), steps * batch, steps * context, tokens, attention)
        self._learn(Seconds(now - max(began_at, self._last_first_token_at)), work, now)
        self.timing.learn_first_token(now - entry.placed_at, overlapped)

    def _learn_from_reply(self, entry: LoadEntry, output: int, now: float) -> None:
        counted, experts, sequences, read, tokens, attention = map(
            sub, self._work_done(now), entry.work_before
        )
        streamed = entry.first_token_at <= now
        steps = output - streamed
        if counted < 1:
            counted, experts, sequences, read = 1, experts_woken(self.batch), self.batch, self.context
        scale = steps / counted
        work = Work(
            steps, experts * scale, sequences * scale, read * scale, max(0, tokens), max(0, attention)
        )
        if steps:
            self._learn(Seconds(now - (entry.first_token_at if streamed else entry.placed_at)), work, now)

    def _learn(self, seconds: Seconds, work: Work, now: float) -> None:
        if self.timing.learn(seconds, work, now):
            self.timing.choose_speed(self.batch, self.context)
