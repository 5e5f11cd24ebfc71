"""One limit for every byte held on clients' behalf: headers, bodies, and replies not yet read.

A holder must leave as much room as it takes, up to a sixteenth of the limit, so large requests cannot
crowd out small ones. When room runs short, holders that are waiting on their clients give way first.
Then, for a request's body, so do requests that wait for a heavier tenant.
"""

import io
from collections.abc import Callable
from time import monotonic
from typing import Final

from router.config import MIB
from router.http.headers import Headers
from router.refusals import Outcome, Refusal

_MOST_HEADROOM_SHARE: Final = 1 / 16
_STALLED_SECONDS: Final = 1.0
# Freeing more than is needed spares the next requests a search.
_SPARE_SHARE: Final = 1 / 64
_TLS_SESSION_BYTES: Final = 96 << 10
_SPILL_BYTES: Final = 2 * MIB
_SPILL_CHUNKS: Final = 64


class Memory:
    def __init__(self, limit: int, largest_body: int) -> None:
        self.limit, self.largest_body = limit, largest_body
        self.held = self.peak = 0
        self.stalled: dict[Hold, tuple[float, Callable[[], None]]] = {}
        """Since when each has waited on its client, and how to make it let go."""
        self.displace: Callable[[Body], Body | None] = lambda _: None
        """Refuses a waiting request of a heavier tenant than this body's, and gives that request's body."""
        self._most_headroom = int(limit * _MOST_HEADROOM_SHARE)

    def reset_peak(self) -> None:
        self.peak = self.held

    def make_room(self, hold: "Hold", size: int, overdraft: float = 0) -> bool:
        """Whether a hold may grow to this size, after making others give way if need be."""
        others = self.held - hold.size
        short = others + size + min(size, self._most_headroom) - self.limit
        if short <= 0 or (not others and size <= self.limit + self._most_headroom):
            return True
        long_ago = monotonic() - _STALLED_SECONDS
        weaker = [
            (other.size, give_way)
            for other, (since, give_way) in self.stalled.items()
            if other is not hold and other.size and (since < long_ago or other.size > 2 * size)
        ]
        for freed, give_way in sorted(weaker, key=lambda each: -each[0]):
            if short <= -self.limit * _SPARE_SHARE:
                break
            give_way()
            short -= freed
        while short > overdraft and isinstance(hold, Body) and (displaced := self.displace(hold)):
            short -= displaced.size
            displaced.release()
        return short <= overdraft


class Hold:
    __slots__ = ("memory", "size")

    def __init__(self, memory: Memory) -> None:
        self.memory, self.size = memory, 0

    def resize(self, size: int, overdraft: float = 0) -> bool:
        """False, with nothing changed, if there is no room."""
        memory = self.memory
        tight = memory.held + 2 * size > memory.limit
        if tight and size > self.size and not memory.make_room(self, size, overdraft):
            return False
        memory.held += size - self.size
        if memory.held > memory.peak:
            memory.peak = memory.held
        self.size = size
        return True

    def stall(self, give_way: Callable[[], None]) -> None:
        self.memory.stalled.setdefault(self, (monotonic(), give_way))

    def resume(self) -> None:
        self.memory.stalled.pop(self, None)

    def release(self) -> None:
        self.memory.stalled.pop(self, None)
        self.memory.held -= self.size
        self.size = 0


class Body(Hold):
    """A request's body as it arrives. Once it is refused, the rest is thrown away."""

    __slots__ = ("_chunks", "_spilled", "declared_length", "headers", "length", "refusal", "via_gateway")

    def __init__(
        self,
        memory: Memory,
        headers: Headers,
        head_bytes: int,
        declared_length: int,
        via_gateway: bool = False,
    ) -> None:
        self.headers, self.declared_length, self.via_gateway = headers, declared_length, via_gateway
        self.memory, self.size, self.length = memory, 0, 0
        self.refusal: Refusal | None = None
        self._chunks: list[bytes] | None = []
        self._spilled: io.BytesIO | None = None
        if declared_length > memory.largest_body:
            self.refuse(too_large(memory.largest_body))
        elif not (memory.make_room(self, head_bytes + declared_length) and self.resize(head_bytes)):
            self.refuse(no_room())

    def add(self, chunk: bytes) -> None:
        chunks = self._chunks
        if chunks is None:
            return
        self.length += len(chunk)
        if self.length > self.memory.largest_body:
            self.refuse(too_large(self.memory.largest_body))
        elif not self.resize(self.size + len(chunk)):
            self.refuse(no_room())
        else:
            chunks.append(chunk)
            if self.length > _SPILL_BYTES or len(chunks) > _SPILL_CHUNKS:
                # A large body grows in one buffer, so that it is never in memory twice.
                self._spilled = self._spilled or io.BytesIO()
                self._spilled.writelines(chunks)
                chunks.clear()

    def take(self) -> bytes:
        """The whole body. It counts as held until `forget`."""
        if self.refusal:
            raise self.refusal
        chunks, spilled, self._chunks, self._spilled = self._chunks or [], self._spilled, None, None
        self.resume()
        if spilled is None:
            return b"".join(chunks)
        spilled.writelines(chunks)
        return spilled.getvalue()

    def forget(self) -> None:
        """Only the request's head is still held."""
        self.resize(max(0, self.size - self.length))
        self.length = 0

    def refuse(self, refusal: Refusal | None = None) -> None:
        self.release()
        self.refusal = refusal or no_room()

    def release(self) -> None:
        self._chunks = self._spilled = self.refusal = None
        Hold.release(self)


def tls_bytes(largest_piece: int) -> int:
    """What one TLS connection keeps. Its three buffers stay as large as the largest read or write."""
    return _TLS_SESSION_BYTES + 3 * largest_piece


def too_large(limit: int) -> Refusal:
    message = f"The request body is over the router's limit of {limit / MIB:g} MiB (--max-body-mib)."
    return Refusal(413, Outcome.TOO_LARGE, message)


def no_room() -> Refusal:
    message = "The router is holding as many bytes as it may (--max-buffered-mib)."
    return Refusal(429, Outcome.BUFFER_FULL, message)
