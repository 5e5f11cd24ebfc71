"""What the router knows of one engine. A pod with data-parallel ranks is several engines.

Each part keeps its own state: the load, the ledger, and the audit of the ledger's predictions. The engine
passes them each assignment and each scrape, in the right order.
"""

import math
from collections.abc import Container
from typing import Final

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from scorer.cache.ledger import Ledger
from scorer.cache.view import CacheView, PromptView
from scorer.calibrate.audit import Audit, Claim
from scorer.calibrate.room import Room
from scorer.calibrate.scrapes import ScrapeCheck
from scorer.calibrate.seats import Seats
from scorer.calibrate.speed import Speed
from scorer.events import Outcome, Scrape, Usage
from scorer.load import Load, LoadEntry
from scorer.promise import Promise
from scorer.settings import Settings

# Used until a pod says otherwise.
UNKNOWN_CACHE_TOKENS: Final = 262_144
UNKNOWN_BLOCK_TOKENS: Final = 16
SCRAPE_STALE_SECONDS: Final = 10.0
_EMPTY_SHARE: Final = 0.01
_Models = Container[str | None] | None


class Assignment(Struct, frozen=True):
    """What one request holds on its engine, from `assign` to `release`."""

    engine: "Engine"
    entry: LoadEntry
    claim: Claim
    reserved_tokens: float  # Pinned in the ledger besides the prompt.


class Engine:
    def __init__(self, name: str, settings: Settings, pool: Speed) -> None:
        self.name, self.seed = name, xxh3_64_intdigest(name.encode())
        self.set_status()
        self.load = Load(pool)
        self.ledger = Ledger(settings.ledger_tokens or UNKNOWN_CACHE_TOKENS, UNKNOWN_BLOCK_TOKENS)
        self.cache: CacheView = self.ledger
        self.audit = Audit(self.ledger, resizes=settings.ledger_tokens is None or settings.ledger_adapts)
        self.scrape: Scrape | None = None  # The last one believed.
        self.caching = True
        self.uses_memory = True  # False while its gauge shows it nearly empty, whatever the ledger believes.
        self.requests = 0
        self.foreign = 0.0  # Requests that the engine has and the router did not send.
        self._room = Room(self.audit, sets_ledger_size=settings.ledger_tokens is None)
        self._scrapes, self._seats = ScrapeCheck(self.audit), Seats()
        self._ended = 0  # Requests ended since the last scrape, which the next may still show.

    @property
    def active(self) -> bool:
        """Whether its next scrape is likely to differ from its last."""
        return bool(self.load.in_flight or self.foreign or self._ended or self._scrapes.held)

    def set_status(
        self,
        ready: bool = True,
        avoided: bool = False,
        models: _Models = None,
        context_limit: float = math.inf,
    ) -> None:
        """Say all that decides which requests it may get. What is left out takes its default."""
        self.ready = ready
        self.avoided = avoided  # It has been failing, so it is used only where nothing else will do.
        self.models = models  # The models and adapters it serves, if known.
        self.context_limit = context_limit  # The most tokens of a prompt and its reply together.

    def observe(self, scrape: Scrape, now: float) -> None:
        # An outage bears out a restart, and an unused ledger has nothing to lose.
        trusting = not self.ready or not self.ledger.intake
        for each, restarted in self._scrapes.believed(scrape, self.load.in_flight + self._ended, trusting):
            self._observe(each, restarted, now)
        self._ended = 0

    def forget_stale_load(self, now: float) -> None:
        if self.scrape and now - self.scrape.taken_at > SCRAPE_STALE_SECONDS:
            self.foreign = 0.0

    def reset(self, before: float = math.inf) -> None:
        """The engine restarted, so it holds nothing that was released before that time."""
        self.ledger.forget(before)
        self.audit.restart()

    def assign(self, prompt: PromptView, promise: Promise, matched: float, now: float) -> Assignment:
        ledger, tokens, path, block = self.ledger, prompt.tokens, prompt.path(), self.ledger.block_tokens
        # An engine serves whole blocks, and always computes a prompt's last token.
        predicted = max(0, int(min(matched + 0.5, tokens - 0.5) // block) * block) if self.caching else 0
        claim = self.audit.open(prompt, matched, predicted, now)
        reserved = (
            promise.outputs.held + block / 2 + (0 if path else tokens) if prompt.request.generates else 0.0
        )
        before = ledger.pinned
        prompt.pin(ledger, reserved)
        shared = max(0.0, tokens + reserved + before - ledger.pinned) if path else 0.0
        # With no room it queues inside the engine, where its prefix may be evicted and timing means little.
        crowded = ledger.pinned > self.load.room or len(self.load.generating) >= self.load.seats
        entry = LoadEntry(prompt, promise, predicted, tokens - shared, crowded, now)
        self.requests += 1
        self.load.add(entry, now)
        return Assignment(self, entry, claim, reserved)

    def first_token(self, assignment: Assignment, now: float) -> None:
        self.audit.started(assignment.claim, now)
        self.load.first_token(assignment.entry, now)

    def release(self, held: Assignment, outcome: Outcome, usage: Usage, whole: bool, now: float) -> None:
        """`whole` is false if the reply's length was cut down, which would make the engine look slow."""
        load, entry, prompt = self.load, held.entry, held.entry.prompt
        load.catch_up(now)
        done, output = outcome is Outcome.DONE, usage.output_tokens or 0
        fits = prompt.tokens <= min(load.room, self.context_limit)
        ran = done or (outcome is Outcome.ABORTED and fits and entry not in load.prefilling)
        timed = done and whole and prompt.request.plain_usage and self.ledger.pinned <= load.room
        load.remove(entry, ran, output if timed else 0, now)
        self._ended += 1

        path, block = prompt.path(), self.ledger.block_tokens
        tokens = path[0].end if path else usage.prompt_tokens or prompt.tokens
        # The last output token is never fed back, and a partial block is not cached.
        kept = max(0.0, (tokens + max(output, 1) - 1) // block * block) if ran else None
        self.ledger.release(path, held.reserved_tokens, kept, now)
        if ran:
            self.audit.close(held.claim, usage if prompt.request.plain_usage else None, entry.crowded, now)
        else:
            self.audit.withdraw(held.claim, now)

    def _observe(self, scrape: Scrape, restarted: bool, now: float) -> None:
        load, last, self.scrape = self.load, self.scrape, scrape
        if last and restarted:
            self.reset(before=scrape.taken_at if not scrape.queries else last.taken_at)
        self.caching = scrape.caching
        self.uses_memory = scrape.pinned_share is None or scrape.pinned_share > _EMPTY_SHARE
        if scrape.block_tokens:
            self.ledger.set_block_tokens(scrape.block_tokens)
        # A prompt being prefilled is only partly in memory, and the first requests' sizes are guesses.
        known = self.requests > 2 * load.in_flight and not load.prefilling
        pinned = self.ledger.pinned if known else 0.0
        room = self._room.read(scrape, load.in_flight, pinned, load.context_tokens, now)
        load.set_limits(room, self._seats.read(scrape))
        if scrape.running is not None:
            self.foreign = max(0.0, scrape.running + (scrape.waiting or 0) - load.in_flight - self._ended)
        load.review_speed(bool(scrape.waiting), idle=not self.active)
        load.catch_up(now)
        self.audit.count(scrape, self.foreign > 0, now)
