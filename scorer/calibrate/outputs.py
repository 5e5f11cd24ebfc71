"""How long replies are. Requests of one class, with like prompts and limits, are taken to be alike."""

from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Iterable
from typing import Final

from cachetools import LRUCache

from scorer.events import Request

_REMEMBERED: Final = 256
_MOST_KINDS: Final = 512
_BORROWED: Final = 8  # A new kind starts from this many quantiles of all replies.
_GUESSES: Final = (8, 32, 64, 128, 192, 256, 512, 856)
_SHORT_PROMPT: Final = 512


class Lengths:
    """The latest replies of one kind."""

    def __init__(self, guesses: Iterable[int]) -> None:
        self.ordered: list[int] = []
        self._latest: deque[int] = deque()
        self._sum = self._squares = 0
        for tokens in guesses:
            self.add(tokens)

    def add(self, tokens: int) -> None:
        insort(self.ordered, tokens)
        self._latest.append(tokens)
        oldest = self._latest.popleft() if len(self._latest) > _REMEMBERED else 0
        if oldest:
            del self.ordered[bisect_left(self.ordered, oldest)]
        self._sum += tokens - oldest
        self._squares += tokens**2 - oldest**2
        self.mean = self._sum / len(self._latest)
        # What a running request holds, on average. Long replies stay longer, so they count more.
        self.held = min(self._squares / (2 * self._sum), self.mean)

    def typical_rest(self, generated: float) -> float:
        """The median of the tokens still to come, and at least as many as have come."""
        middle = (bisect_right(self.ordered, generated) + len(self.ordered) - 1) // 2
        return max(self.ordered[middle] - generated, generated)


class OutputLengths:
    def __init__(self) -> None:
        self.all = Lengths(_GUESSES)
        self._kinds: LRUCache[tuple[str, int, int], Lengths] = LRUCache(_MOST_KINDS)

    def like(self, request: Request, prompt_tokens: float) -> Lengths:
        limit = request.max_tokens or 0
        kind = (
            request.service_class.name,
            int(prompt_tokens / _SHORT_PROMPT).bit_length(),
            limit.bit_length(),
        )
        lengths = self._kinds.get(kind)
        if lengths is None:
            stride = len(self.all.ordered) // _BORROWED
            guesses = self.all.ordered[stride // 2 :: stride]
            lengths = self._kinds[kind] = Lengths(min(each, limit) if limit > 0 else each for each in guesses)
        return lengths

    def learn(self, kind: Lengths, tokens: int) -> None:
        kind.add(tokens)
        self.all.add(tokens)
