"""A prompt as rolling block hashes.

Each hash covers its block and all before it, starting from the model name and the cache salt.
Boundaries depend on the byte offset alone, so every replica cuts a prompt alike. Blocks grow with
depth, so a match is located to within a few percent while a long prompt costs few hashes. The last
hash covers whatever follows the last full block, which may be nothing.
"""

from array import array
from bisect import bisect_right
from typing import Final

from msgspec import Struct
from xxhash import xxh3_64_intdigest as xxh3

SMALLEST_BLOCK: Final = 64
LARGEST_BLOCK: Final = 1024
_BLOCKS_PER_DOUBLING: Final = 32

TOKEN_IDS: Final = -1
"""The kind of a prompt given as token ids, packed at four bytes each."""
WITH_MEDIA: Final = -2
"""The kind of a prompt whose length in tokens depends on more than its text."""

_SAMPLE_BYTES: Final = 256
_PROSE: Final = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ "
_ASCII: Final = bytes(range(128))


class Turn(Struct, frozen=True, gc=False):
    """The request that this prompt would continue: everything before its last assistant reply."""

    last_hash: int
    size: int
    reply_size: int


class Chain(Struct, frozen=True, gc=False):
    hashes: "array[int]"
    size: int
    """The prompt's length in bytes."""
    kind: int
    """Prompts of one kind have about the same number of tokens per byte."""
    previous: Turn | None = None


def _growing_offsets() -> list[int]:
    offsets, size = [0], SMALLEST_BLOCK
    while size < LARGEST_BLOCK:
        offsets.append(offsets[-1] + size)
        if offsets[-1] >= 2 * size * _BLOCKS_PER_DOUBLING:
            size *= 2
    return offsets


_OFFSETS: Final = _growing_offsets()
_GROWING_BLOCKS: Final = len(_OFFSETS) - 1
_slices: list[slice] = []


def offset_of(block: int) -> int:
    """The byte at which a block starts."""
    if block <= _GROWING_BLOCKS:
        return _OFFSETS[block]
    return _OFFSETS[-1] + (block - _GROWING_BLOCKS) * LARGEST_BLOCK


def full_blocks(size: int) -> int:
    """How many whole blocks `size` bytes hold."""
    if size < _OFFSETS[-1]:
        return bisect_right(_OFFSETS, size) - 1
    return _GROWING_BLOCKS + (size - _OFFSETS[-1]) // LARGEST_BLOCK


def cut(
    data: bytes,
    model: str,
    salt: str | None = None,
    *,
    kind: int | None = None,
    reply: tuple[int, int] | None = None,
) -> Chain:
    """Hash a prompt. `reply` is the byte range of its last assistant reply, if it has one."""
    count = full_blocks(len(data))
    while len(_slices) < count:
        _slices.append(slice(offset_of(len(_slices)), offset_of(len(_slices) + 1)))
    root = rolling = xxh3((salt or "").encode(), xxh3(model.encode()))
    hashes = [rolling := xxh3(data[block], rolling) for block in _slices[:count]]
    hashes.append(xxh3(data[offset_of(count) :], rolling))
    previous = None
    if reply:
        start, end = reply
        before = full_blocks(start)
        last_hash = xxh3(data[offset_of(before) : start], hashes[before - 1] if before else root)
        previous = Turn(last_hash, start, end - start)
    return Chain(array("Q", hashes), len(data), _kind_of(data) if kind is None else kind, previous)


def _kind_of(data: bytes) -> int:
    """Tell prose, code and other scripts apart by their shares of symbols and of non-ASCII bytes."""
    sample = data[:: len(data) // _SAMPLE_BYTES | 1]
    symbols = sample.translate(None, _PROSE)
    wide = len(symbols.translate(None, _ASCII))
    size = len(sample) + 1
    return 4 * wide // size * 8 + 8 * (len(symbols) - wide) // size
