"""What the router knows of one engine: its ledger, the work it was sent, and how fast it is.

A pod with data-parallel ranks is several engines. Load comes from the router's own counts, so it is
exact at every pick; scrapes only add the requests that reached the engine some other way.
"""

from __future__ import annotations

import math
from collections.abc import Container
from typing import TYPE_CHECKING, Final

from scorer.audit import Audit, Claim
from scorer.events import Outcome, Scrape, Ticket, Usage
from scorer.ledger import Ledger
from scorer.settings import Settings
from scorer.sizing import Sizer
from scorer.speed import CONTEXT_SECONDS, STEP_SECONDS, STEP_TOKENS, TOKEN_SECONDS, Slowness, prefill_work
from scorer.tree import Run
from scorer.weights import Weights

if TYPE_CHECKING:
    from scorer.cost import Cost

# Used until a pod says otherwise.
UNKNOWN_CACHE_TOKENS: Final = 262_144
UNKNOWN_BLOCK_TOKENS: Final = 16
SCRAPE_STALE_SECONDS: Final = 10.0


class Engine:
    def __init__(self, name: str, settings: Settings, weights: Weights, slowness: Slowness) -> None:
        self.name = name
        self.models: Container[str | None] | None = None
        """The models and adapters it serves, if known."""
        self.ready = True
        self.avoided = False
        """It has been failing, so it is used only where nothing else will do."""

        self.ledger = Ledger(settings.ledger_tokens or UNKNOWN_CACHE_TOKENS, UNKNOWN_BLOCK_TOKENS)
        self.audit = Audit(self.ledger, weights)
        self.slowness = slowness
        self.scrape: Scrape | None = None
        self.room = math.inf
        """The tokens that running requests can pin. An offload tier adds to the ledger, not to this."""

        self.requests = 0
        self.in_flight = 0
        self.foreign = 0.0
        """Requests that the engine has and the router did not send."""
        self.context_tokens = 0.0
        self.prefilling: dict[Ticket, None] = {}
        self.prefill_ends_at = -math.inf
        self.taken = 0.0
        """A fading count of the new conversations that it was given."""
        self.last_cost: Cost | None = None

        self._settings = settings
        self._work_done = 0.0
        self._last_started_at = -math.inf
        self._ended = 0
        """Requests ended since the last scrape, which that scrape's successor may still show."""
        if settings.ledger_tokens is None or settings.ledger_adapts:
            self.audit.sizer = Sizer(self.ledger.capacity)

    @property
    def active(self) -> bool:
        """Whether its next scrape is likely to differ from its last."""
        return bool(self.in_flight or self.foreign or self._ended)

    @property
    def step_work(self) -> float:
        """Reference seconds for a step that only decodes."""
        return STEP_SECONDS + TOKEN_SECONDS * self.in_flight + CONTEXT_SECONDS * self.context_tokens

    def backlog(self, now: float) -> float:
        """Seconds until it has prefilled all that it was sent."""
        return max(0.0, self.prefill_ends_at - now)

    def cached_tokens(self, matched: float, tokens: float) -> int:
        """vLLM serves whole blocks, and always computes a prompt's last token."""
        if self.scrape and not self.scrape.caching:
            return 0
        block = self.ledger.block_tokens
        return max(0, int(min(matched + 0.5, tokens - 0.5) // block) * block)

    def observe(self, scrape: Scrape, now: float) -> None:
        last, self.scrape = self.scrape, scrape
        if last and _restarted(last, scrape):
            self.reset(before=last.taken_at)
        if scrape.block_tokens:
            self.ledger.block_tokens = scrape.block_tokens
        if scrape.cache_tokens and scrape.cache_tokens != self.room:
            self.room = scrape.cache_tokens
            if self._settings.ledger_tokens is None:
                self.audit.sizer = Sizer(self.room)
                self.ledger.resize(self.room)
        if scrape.running is not None:
            self.foreign = max(0.0, scrape.running + (scrape.waiting or 0) - self.in_flight - self._ended)
        self._ended = 0
        self.audit.count(scrape, now)

    def reset(self, before: float = math.inf) -> None:
        """The engine restarted, so it holds nothing that was released before that time."""
        self.ledger.forget(before)
        self.audit.restart()

    def start(self, ticket: Ticket, path: list[Run], matched: float, output: float, now: float) -> None:
        ledger, tokens = self.ledger, ticket.prompt_tokens
        ticket.engine, ticket.placed_at = self, now
        ticket.predicted_tokens = predicted = self.cached_tokens(matched, tokens)
        claim = ticket.claim = Claim(
            ticket.model, ticket.chain if ticket.plain_usage else None, tokens, predicted, now
        )
        for run in path:
            if copy := run.copies.get(ledger):
                claim.steps, claim.doubt = ledger.depths(path), run.doubt + 0.02 * matched
                claim.oldest_at = now if copy.pins else copy.released_at
                break
        self.audit.open(claim)
        ticket.reserved_tokens = output + ledger.block_tokens / 2 + (0 if path else tokens)
        ledger.pin(path, ticket.reserved_tokens)

        self.presume_first_tokens(now)
        ticket.prefill_work = prefill_work(predicted, tokens)
        ticket.work_mark, ticket.step_mark = self._work_done, self.step_work
        self.requests += 1
        self.in_flight += 1
        self.context_tokens += tokens
        self.prefilling[ticket] = None
        self.prefill_ends_at = ticket.prefill_ends_at = max(now, self.prefill_ends_at) + self._seconds(ticket)

    def first_token(self, ticket: Ticket, now: float) -> None:
        ticket.first_token_at = now
        if ticket.claim:
            ticket.claim.started_at = now
        # The engine serves in order, so whatever was sent before this one has been prefilled too.
        work = 0.0
        began = math.inf
        while ticket in self.prefilling:
            first = next(iter(self.prefilling))
            began = min(began, first.placed_at)
            work += first.prefill_work
            self._end_prefill(first)
        if work:
            steps = 1 + work / TOKEN_SECONDS / STEP_TOKENS
            self.slowness.learn(now - max(began, self._last_started_at), work, steps * self.step_work)
        self._last_started_at = now
        ticket.work_mark, ticket.step_mark = self._work_done, self.step_work
        self._replan(now)

    def presume_first_tokens(self, now: float) -> None:
        """A reply that is not streamed gives no sign of its first token, so the model's time stands in."""
        while self.prefilling:
            first = next(iter(self.prefilling))
            if first.stream or first.prefill_ends_at > now:
                break
            self._end_prefill(first)
            self._last_started_at = max(self._last_started_at, first.prefill_ends_at)

    def finish(self, ticket: Ticket, outcome: Outcome, usage: Usage, output: float, now: float) -> None:
        self.presume_first_tokens(now)
        ran = outcome is Outcome.DONE or (outcome is Outcome.ABORTED and ticket not in self.prefilling)
        if ticket in self.prefilling:
            if ran:
                self._end_prefill(ticket)
            else:
                del self.prefilling[ticket]
            self._replan(now)
        if outcome is Outcome.DONE and usage.output_tokens and ticket.plain_usage:
            self.slowness.learn(
                now - (ticket.first_token_at if ticket.first_token_at <= now else ticket.placed_at),
                self._work_done - ticket.work_mark,
                usage.output_tokens * (ticket.step_mark + self.step_work) / 2,
            )
        self.in_flight -= 1
        self._ended += 1
        self.context_tokens = self.context_tokens - ticket.prompt_tokens if self.in_flight else 0.0

        leaf, block = ticket.leaf, self.ledger.block_tokens
        prompt = leaf.end if leaf else usage.prompt_tokens or ticket.prompt_tokens
        # The last output token is never fed back, and a partial block is not cached.
        kept = (prompt + max(output, 1) - 1) // block * block if ran else None
        self.ledger.release(leaf.path() if leaf else [], ticket.reserved_tokens, kept, now)

        claim = ticket.claim
        assert claim is not None
        if not ran:
            return self.audit.withdraw(claim, now)
        if ticket.plain_usage and usage.prompt_tokens:
            claim.tokens, claim.measured = usage.prompt_tokens, True
            claim.reported = usage.cached_tokens if claim.chain else None
        return self.audit.close(claim, now)

    def _seconds(self, ticket: Ticket) -> float:
        steps = ticket.prefill_work / TOKEN_SECONDS / STEP_TOKENS
        return ticket.prefill_work * self.slowness.prefill + steps * self.step_work * self.slowness.decode

    def _end_prefill(self, ticket: Ticket) -> None:
        del self.prefilling[ticket]
        self._work_done += ticket.prefill_work
        run = ticket.leaf
        while run and not run.computed:
            run.computed = True
            run = run.parent

    def _replan(self, now: float) -> None:
        ends_at = now
        for ticket in self.prefilling:
            ticket.prefill_ends_at = ends_at = ends_at + self._seconds(ticket)
        self.prefill_ends_at = ends_at


def _restarted(last: Scrape, scrape: Scrape) -> bool:
    if last.started_at and scrape.started_at and abs(scrape.started_at - last.started_at) > 1:
        return True
    return last.queries is not None and scrape.queries is not None and scrape.queries < last.queries
