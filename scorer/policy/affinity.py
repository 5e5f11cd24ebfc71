"""Keeps a conversation where it is, and deals new ones out evenly, when costs alone would not.

A new conversation's ties are broken by a hash of its first own block. Every turn has that block, so
replicas that share nothing still tend to agree.
"""

import sys
from collections.abc import Sequence
from typing import Final

from scorer.cache.view import PromptView
from scorer.calibrate.company import Company
from scorer.calibrate.speed import Speed
from scorer.engine import Engine

# Leaving a conversation's engine must save this long, on the reference hardware. Less is only noise.
_MOVE_SECONDS: Final = 0.25
# A tie-break is far smaller than that, so that it yields to any real difference in load.
_TIE_SECONDS: Final = 0.02
# The hash decides until an engine's count of new conversations is this far from its share.
_UNEVENNESS: Final = 0.25
# Those counts cover about this many conversations for each engine, enough to tell bias from chance.
_CONVERSATIONS_PER_ENGINE: Final = 16
# A prefix is copied to one more engine for every so many conversations, so that a handful share its prefill.
BRANCHES_PER_COPY: Final = 4


class Affinity:
    def __init__(self, pool: Speed) -> None:
        self._pool, self._company = pool, Company()
        self._taken: dict[Engine, float] = {}  # A fading count of the new conversations that each was given.

    def add(self, engine: Engine) -> None:
        """It starts level with the others, so that it gets its share and is not flooded."""
        self._taken[engine] = sum(self._taken.values()) / max(1, len(self._taken))

    def drop(self, engine: Engine) -> None:
        del self._taken[engine]

    def scraped(self, engine: Engine) -> None:
        self._company.scraped(engine.load.in_flight, engine.foreign, len(self._taken) or 1)

    def placed(self, prompt: PromptView, engine: Engine) -> None:
        if prompt.begins_conversation() and engine in (taken := self._taken):
            fading = 1 - 1 / (_CONVERSATIONS_PER_ENGINE * len(taken) + 1)
            for each in taken:
                taken[each] *= fading
            taken[engine] += 1

    def nudges(self, prompt: PromptView, engines: Sequence[Engine], cold_price: float) -> list[float]:
        """Seconds to add to each engine's cost. `cold_price` is that of prefilling the prompt's own part."""
        if self._company.present and (key := prompt.own_hash(BRANCHES_PER_COPY)) is not None:
            # The hash is all that the replicas agree on, so leaving its choice makes the next turn cold.
            draws = _draws(key, engines)
            winner = min(draws)
            return [cold_price if draw > winner else 0.0 for draw in draws]
        if not prompt.begins_conversation():
            move, homes = _MOVE_SECONDS * self._pool.decode, prompt.homes()
            return [0.0 if engine.cache in homes else move for engine in engines]

        tie = _TIE_SECONDS * self._pool.decode
        key = prompt.own_hash() or sum([engine.requests for engine in engines])
        counts = [self._taken.get(engine, 0.0) for engine in engines]
        share = sum(counts) / len(engines)
        leeway = _UNEVENNESS * share + 1 / 2
        excesses = [int((taken - share) / leeway) for taken in counts]
        # The counts above are of all traffic, so they are slow to see a new prefix pile up on a few engines.
        if 0 < (branches := prompt.fork()[1]) < _CONVERSATIONS_PER_ENGINE * len(engines):
            given = prompt.branches_on()
            for number, engine in enumerate(engines):
                if (own := given.get(engine.cache, 0)) * len(engines) > branches:
                    excesses[number] += min(own, BRANCHES_PER_COPY + 1)
        least = min(excesses)
        return [
            tie * (draw + 2 * (excess - least))
            for excess, draw in zip(excesses, _draws(key, engines), strict=True)
        ]


def _draws(key: int, engines: Sequence[Engine]) -> list[float]:
    """A number from 0 to 1 for each engine, the same in every process, whichever others there are."""
    return [abs(hash((key, engine.seed))) / sys.maxsize for engine in engines]
