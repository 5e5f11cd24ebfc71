"""One request's way through a replay, and what a router must do for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sim.engine.request import EngineRequest
from sim.traces.trace import Request


@dataclass(slots=True, eq=False)
class Job:
    number: int  # in the trace
    request: Request
    arrived_at: float
    stream: bool = True
    # The engine's side, which only a baseline with an exact view may read. Dropped when the job ends.
    block_ids: Sequence[int] = ()
    running: EngineRequest | None = None

    # The router's to set.
    pod: int = -1
    predicted_tokens: int = 0
    refused: bool = False

    placed_at: float = math.inf
    cached_tokens: int = 0  # found by the engine when it first scheduled the request
    overlooked_tokens: int = 0  # how much more the best pod held than the chosen one, at the choice
    preemptions: int = 0
    first_token_at: float = math.inf
    finished_at: float = math.inf


class Router:
    """A policy as the replay drives it."""

    scrape_interval = math.inf

    @property
    def wake_at(self) -> float:
        """When `due` must be called, even if nothing else happens."""
        return math.inf

    def submit(self, job: Job, now: float) -> bool:
        """True if the job is placed at once. Otherwise it waits, unless `refused` is set."""
        raise NotImplementedError

    def due(self, now: float) -> Sequence[Job]:
        """The waiting jobs that are placed now."""
        return ()

    def scrape(self, now: float) -> None:
        pass

    def first_token(self, job: Job, now: float) -> None:
        """Called only for a streamed request."""

    def finish(self, job: Job, now: float) -> None:
        pass
