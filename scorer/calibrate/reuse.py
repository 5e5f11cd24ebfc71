"""How likely cached tokens are to be used again, given how long they have lain idle."""

import math
from typing import Final

from scorer.cache.view import CacheView, PromptView
from scorer.outliers import Ceiling

_AGES: Final = 40
_AGES_PER_DOUBLING: Final = 3
_REQUESTS_PER_UPDATE: Final = 32
_MEMORY: Final = 0.98
# Between pods whose oldest blocks look equally dead, the one whose blocks are older has more to spare.
_YOUTH: Final = 0.45
_YOUTH_SECONDS: Final = 30.0
_PROTECTED_RETURNS: Final = 0.8
_UNSURPRISING_TOKENS: Final = 32_768
_LIKELY: Final = 0.6
_REASSESS_SHARE: Final = 0.03
_AT_RISK: Final = 0.25  # The share of a cache, from its old end, that new blocks are taken to displace.


def _age_class(seconds: float) -> int:
    return min(_AGES - 1, int(_AGES_PER_DOUBLING * math.log2(1 + max(0.0, seconds))))


class Reuse:
    def __init__(self) -> None:
        self._reused = [0.0] * _AGES
        self._released = self._in_turns = 0.0
        self._chances = [0.0] * _AGES
        self._requests = 0
        self._unassessed: dict[CacheView, float] = {}
        self.pressures: dict[CacheView, float] = {}  # Tokens to be computed again for each new token cached.
        self._sizes = Ceiling(_UNSURPRISING_TOKENS)
        self.protected_age = 0.0
        """Blocks idle for less than this are very likely to be used again. 0 if there is no such age."""

    def drop(self, cache: CacheView) -> None:
        self.pressures.pop(cache, None)
        self._unassessed.pop(cache, None)

    def learn(self, prompt: PromptView, now: float) -> None:
        """Take note of a prompt that is about to be pinned, and so will be released."""
        if not prompt.ratio:
            return
        most = self._sizes.limit(prompt.known_tokens)
        for idle_seconds, tokens, next_turn in prompt.reuses(now, most):
            age = _age_class(idle_seconds)
            self._reused[age] += tokens
            self._in_turns += tokens if age and next_turn else 0.0
        self._released += most
        self._requests += 1
        if not self._requests % _REQUESTS_PER_UPDATE:
            self._update()

    def chance(self, idle_seconds: float) -> float:
        return self._chances[_age_class(idle_seconds)]

    def placed(self, cache: CacheView, tokens: float, now: float) -> None:
        """Keep the engine's pressure fresh between scrapes, without a look for every small request."""
        self._unassessed[cache] = self._unassessed.get(cache, 0.0) + tokens
        if self._unassessed[cache] > _REASSESS_SHARE * cache.capacity:
            self.assess(cache, now)

    def assess(self, cache: CacheView, now: float) -> None:
        self._unassessed[cache] = 0.0
        span = _AT_RISK * cache.capacity
        lost = 0.0
        for tokens, used_at in cache.evictions(span):
            age = max(0.0, now - used_at)
            lost += tokens * (self.chance(age) + _YOUTH / (1 + age / _YOUTH_SECONDS))
        # What running requests hold cannot be evicted now, but will be the first to go.
        running = max(0.0, cache.pinned + span - cache.capacity)
        self.pressures[cache] = (lost + min(span, running) * (self._chances[1] + _YOUTH)) / span

    def _update(self) -> None:
        idle, to_come = self._released, sum(self._reused)
        # Reuse at once is of prefixes that running requests hold, and says nothing about returns.
        stragglers = (1 - _PROTECTED_RETURNS) * (to_come - self._reused[0])
        # Holding a request back eases the cache only if that puts off its conversation's later turns.
        conversations = self._in_turns > _LIKELY * (to_come - self._reused[0])
        self.protected_age = 0.0
        for age, reused in enumerate(self._reused):
            self._chances[age] = min(1.0, max(0.0, to_come - reused / 2) / max(1.0, idle - reused / 2))
            if conversations and age and to_come > stragglers and self._chances[age] > _LIKELY:
                within = min(1.0, (to_come - stragglers) / (reused + 1))
                self.protected_age = 2 ** ((age + within) / _AGES_PER_DOUBLING) - 1
            idle -= reused
            to_come -= reused
            self._reused[age] *= _MEMORY
        self._released *= _MEMORY
        self._in_turns *= _MEMORY
