"""What the scheduler's drivers (the proxy, the gateway picker and the replay) tell it and get back."""

from enum import Enum

from msgspec import Struct

from scorer.classes import ANONYMOUS, DEFAULT_CLASS, ServiceClass, Tenant
from scorer.prompt.chain import Chain


class NoEngine(Exception):
    """No engine can take this request."""


class LineFull(Exception):
    """The request would have to wait, and the waiting line has no room."""


class Dropped(Enum):
    """Why a request left the line with no engine, though one could have served it."""

    DISPLACED = "displaced"
    """The line or the buffer was full, and its tenant was the heaviest."""
    EXPIRED = "expired"
    """Its class's `refuse_after` has passed."""


class Request(Struct, frozen=True, gc=False):
    """What is known of a request when it arrives. Every attempt at it shares this."""

    chain: Chain | None
    model: str | None = None
    stream: bool = True
    max_tokens: int | None = None
    body_bytes: int = 0
    plain_usage: bool = True  # Whether the reply's usage will describe this chain and one look-up of it.
    generates: bool = True  # False for embeddings, tokenizing and the like, which never wait.
    service_class: ServiceClass = DEFAULT_CLASS
    tenant: Tenant = ANONYMOUS
    urgency: int = 0  # The client's own. Higher goes first, among its tenant's requests alone.


class Outcome(Enum):
    DONE = "done"
    ABORTED = "aborted"
    """Broken off. The engine keeps whatever it had computed."""
    REFUSED = "refused"
    """The engine never ran it."""


class Usage(Struct, frozen=True, gc=False):
    """What a reply said of itself. None means that it did not say."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None


class Scrape(Struct, frozen=True, gc=False, kw_only=True):
    """One engine's metrics. None means that the series was missing, which is not zero."""

    taken_at: float  # When the page was asked for.
    running: float | None = None
    waiting: float | None = None
    pinned_share: float | None = None
    queries: float | None = None
    hits: float | None = None  # Includes hits in an offload tier.
    first_tokens: float | None = None
    cache_tokens: int | None = None
    block_tokens: int | None = None
    caching: bool = True
    started_at: float | None = None
