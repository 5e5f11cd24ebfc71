"""How many requests an engine runs at once (vLLM's `--max-num-seqs`), which no engine advertises.

Requests also queue for memory or behind a prefill, but then the number running varies from scrape to scrape.
"""

import math
from typing import Final

from scorer.events import Scrape

_SCRAPES_NEEDED: Final = 3
_FULL_MEMORY: Final = 0.8


class Seats:
    def __init__(self) -> None:
        self._most, self._queued_at_most = 0.0, 0

    def read(self, scrape: Scrape) -> float:
        """Infinite until a limit shows."""
        running = scrape.running or 0.0
        if running > self._most:
            self._most, self._queued_at_most = running, 0
        if running and scrape.waiting and (scrape.pinned_share or 0.0) < _FULL_MEMORY:
            # A request that has just ended leaves its seat empty for one step.
            change = 1 if running == self._most else -1 if running < self._most - 1 else 0
            self._queued_at_most = min(self._queued_at_most + change, 2 * _SCRAPES_NEEDED)
            if self._queued_at_most < -2 * _SCRAPES_NEEDED:
                self._most, self._queued_at_most = running, 0
        return self._most if self._queued_at_most >= _SCRAPES_NEEDED else math.inf
