"""A ticket is one attempt at one request. Its driver fills in the first four fields and reads the rest.

    NEW -> (WAITING) -> PLACED -> (DECODING) -> FINISHED, which can follow any state

The scheduler alone moves a ticket between states. Only a streamed reply is seen to be DECODING.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Final

from msgspec import Struct

from scorer.cache.tree import Tree
from scorer.cache.view import PromptView
from scorer.engine import Assignment, Engine
from scorer.events import Dropped, Request
from scorer.promise import Promise

State = Enum("State", "NEW WAITING PLACED DECODING FINISHED")
_NO_PROMPT: Final = PromptView(Tree(), Request(None), None)


class Cost(Struct, frozen=True):
    """What a request would cost on one engine, in seconds. The six parts add up to the total."""

    total: float
    engine: Engine
    matched: float = 0.0  # Tokens of the prompt that the engine holds.
    queue: float = 0.0
    prefill: float = 0.0
    decode: float = 0.0
    eviction: float = 0.0
    affinity: float = 0.0
    misses: float = 0.0
    requests: float = 0.0  # How many the engine has.
    work: float = 0.0  # Seconds of prefill, counted once.
    starts_in: float = 0.0  # 0 if it had best be sent now.
    chance: float = 0.0  # That it would be on time there.


@dataclass(slots=True, eq=False)
class Ticket:
    request: Request
    only: Collection[Engine] | None = None  # If set, the request can go nowhere else.
    tried: Collection[Engine] = ()
    submitted_at: float = math.inf  # A retry gives the first attempt's, so that waits do not add up.

    state: State = State.NEW
    prompt: PromptView = _NO_PROMPT
    promise: Promise = field(init=False)
    costs: Sequence[Cost] = ()  # For each candidate, when the choice was made.
    excluded: Collection[tuple[Engine, str]] = ()  # The other engines, each with the reason.
    dropped: Dropped | None = None
    assignment: Assignment | None = None  # It stays readable after it is released.

    @property
    def engine(self) -> Engine | None:
        return self.assignment.engine if self.assignment else None

    @property
    def predicted_tokens(self) -> int:
        return self.assignment.claim.predicted if self.assignment else 0

    @property
    def placed_at(self) -> float:
        return self.assignment.entry.placed_at if self.assignment else math.inf

    @property
    def first_token_at(self) -> float:
        return self.assignment.entry.first_token_at if self.assignment else math.inf

    @property
    def prefilling(self) -> bool:
        """Whether its engine is thought to be prefilling it, or to have it queued."""
        return self.assignment is not None and self.assignment.entry in self.assignment.engine.load.prefilling

    @property
    def finished(self) -> bool:
        return self.state is State.FINISHED
