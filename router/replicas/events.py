"""What replicas tell each other. One entry of the log is a batch of these, in MessagePack.

A field may be added at the end of an event, with a default. Any other change needs a new `VERSION`,
which gives the new replicas a log of their own.
"""

from typing import Final

import msgspec
from msgspec import Struct

from router.request.stored import Origin
from scorer.classes import ServiceClass, Tenant
from scorer.events import Outcome
from scorer.prompt.chain import Turn
from scorer.snapshot import Snapshot
from scorer.units import Bytes

VERSION: Final = 2


class _Compact(Struct, frozen=True, array_like=True):
    pass


class PackedChain(_Compact, frozen=True):
    base: int
    """The last full block's hash of an earlier chain that this one starts with, or 0."""
    rest: bytes
    size: Bytes
    kind: int
    previous: Turn | None


class Placed(_Compact, frozen=True, tag=0):
    request: int
    engine: str
    chain: PackedChain | None
    model: str | None
    stream: bool
    max_tokens: int | None
    body_bytes: int
    plain_usage: bool
    generates: bool
    service_class: ServiceClass | None
    """None is the usual one. It travels whole, since replicas do not reload their files at one moment."""
    tenant: Tenant


class FirstToken(_Compact, frozen=True, tag=1):
    request: int


class Finished(_Compact, frozen=True, tag=2):
    request: int
    outcome: Outcome
    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None


class Stored(_Compact, frozen=True, tag=3):
    origins: dict[str, Origin]
    """By the digest of a stored response's id."""


class Hello(_Compact, frozen=True, tag=4):
    """Someone will read from here on, knowing nothing earlier. Each replica answers with `Running`."""

    cut_off: bool = False
    """The sender has missed events, so each replica also sends its ledgers."""
    checkpoint: bool = False
    """The sender is about to write a checkpoint."""


class Running(_Compact, frozen=True, tag=5):
    """Every request that the sender has open."""

    requests: list[Placed]


class Holds(_Compact, frozen=True, tag=6):
    engine: str
    snapshot: Snapshot
    routine: bool
    """It is part of a checkpoint, and so no news to a replica that has followed the log."""


class Checkpoint(_Compact, frozen=True, tag=7):
    """The sender's ledgers have all been written since this entry, so no earlier one is needed."""

    since: bytes


class Goodbye(_Compact, frozen=True, tag=8):
    pass


class Spent(_Compact, frozen=True, tag=9):
    """What counts against a tenant's rate limits."""

    tenant: str
    requests: int
    tokens: int


Event = Placed | FirstToken | Finished | Stored | Hello | Running | Holds | Checkpoint | Goodbye | Spent

encode: Final = msgspec.msgpack.Encoder().encode
decode: Final = msgspec.msgpack.Decoder(list[Event]).decode
