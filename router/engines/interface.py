"""What the router needs to know of a kind of model server."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol

from msgspec import Struct

from scorer.events import Scrape, Usage
from scorer.prompt.formats import Api


class Answer(Struct, frozen=True):
    status: int
    body: bytes
    headers: Mapping[str, str]


Ask = Callable[[str], Awaitable[Answer]]
"""Sends a pod a GET for a path. It raises if there is no answer."""


class Catalogue(Struct, frozen=True):
    models: frozenset[str] | None = None
    """With adapters. None if the pod will not list them."""
    context_limit: int | None = None


class Page(Struct, frozen=True):
    """A pod's metrics."""

    engines: dict[int, Scrape]
    """By data-parallel rank, in order."""
    model: str | None
    asleep: bool
    hybrid_layers: str
    """Describes any layers that keep state only at checkpoints."""


class Reply(Protocol):
    """Watches one reply go by."""

    streamed: bool
    started: bool
    """Whether output has been seen."""
    error_status: int
    """Of an error that a stream opens with, or 0."""
    id: str | None
    """Under which the pod may have stored it."""

    def feed(self, chunk: bytes) -> bool:
        """True for the chunk that carries a stream's first token."""

    @property
    def ended(self) -> bool:
        """Whether a stream's last event has been seen."""

    @property
    def ended_in_error(self) -> bool: ...

    def usage(self) -> Usage: ...


class EngineKind(Protocol):
    port: int
    keepalive_seconds: float
    """How long an idle connection is sure to be left open."""
    fixes: Mapping[str, str]
    """What to change on the pod, by the name of one of the doctor's checks."""

    async def health(self, ask: Ask) -> str:
        """Why the pod cannot serve, or an empty string."""

    async def catalogue(self, ask: Ask) -> Catalogue: ...

    async def metrics(self, ask: Ask, taken_at: float) -> Page | None: ...

    def read_page(self, page: bytes, taken_at: float) -> Page:
        """For a caller that has fetched /metrics itself."""

    async def outdated_version(self, ask: Ask) -> str | None:
        """The pod's version, if the router does not fully work with it."""

    def rank_headers(self, position: int) -> dict[str, str]:
        """What asks for one of a pod's engines, by its position among them."""

    def priority_headers(self, priority: int) -> dict[str, str]:
        """What overrides a client's priority, on a pod that schedules by it. Higher goes first."""

    def watch_reply(self, api: Api, streamed: bool) -> Reply: ...

    def says_too_long(self, error: bytes) -> bool:
        """Whether the body of a 400 blames the context limit."""
