"""What the traffic that has an objective is like just now: its usual request, and how well it is doing."""

import math
from typing import Final

from scorer.outliers import Ceiling

_REQUESTS_REMEMBERED: Final = 200
# Crowding comes and goes quickly. It is the mean over this many usual requests, or seconds if that is less.
_CROWDING_REQUESTS: Final = 100
_CROWDING_SECONDS: Final = 15.0
_MOST_WEIGHT: Final = 0.2
_GAPS_IN_A_LULL: Final = 8
_NEGLIGIBLE: Final = 1e-4
_UNSURPRISING_TOKENS, _UNSURPRISING_SECONDS = 32_768, 1.0

Rank = tuple[int, ...]


class Demand:
    def __init__(self) -> None:
        self.usual_tokens = self.usual_seconds = self.miss_share = 0.0
        self.crowding: dict[Rank, float] = {}
        """The share of their slack that requests spend waiting. Each rank has its part of the mean."""
        self._requests, self._fates, self._waited_at = 0, 0, -math.inf
        self._arrived_at, self._gap = -math.inf, 0.0
        self._tokens, self._seconds = Ceiling(_UNSURPRISING_TOKENS), Ceiling(_UNSURPRISING_SECONDS)

    def arrived(self, now: float) -> None:
        gap = min(now - self._arrived_at, _CROWDING_SECONDS) if self._arrived_at > -math.inf else 0.0
        self._gap += (gap - self._gap) / min(self._fates + 1, _CROWDING_REQUESTS)
        self._arrived_at = now

    def presence(self, now: float) -> float:
        """1 while requests keep coming, and soon 0 in a lull."""
        return math.exp((self._arrived_at - now) / (_GAPS_IN_A_LULL * self._gap + _NEGLIGIBLE))

    def learn_size(self, tokens: float, engine_seconds: float) -> None:
        self._requests = min(self._requests + 1, _REQUESTS_REMEMBERED)
        self.usual_tokens += (self._tokens.limit(tokens) - self.usual_tokens) / self._requests
        self.usual_seconds += (self._seconds.limit(engine_seconds) - self.usual_seconds) / self._requests

    def learn_fate(self, chance_on_time: float) -> None:
        self._fates = min(self._fates + 1, _REQUESTS_REMEMBERED)
        self.miss_share += (1 - chance_on_time - self.miss_share) / self._fates

    def learn_wait(self, rank: Rank, share: float, value: float, now: float) -> None:
        weight = max(value / _CROWDING_REQUESTS, (now - self._waited_at) / _CROWDING_SECONDS)
        weight, self._waited_at = min(weight, _MOST_WEIGHT), now
        if share or self.crowding:
            faded = {each: (1 - weight) * part for each, part in self.crowding.items() if part > _NEGLIGIBLE}
            self.crowding = faded | ({rank: faded.get(rank, 0.0) + weight * share} if share else {})
