"""A stand-in for a model's tokenizer and output, with no vocabulary file.

Whether a byte starts a token depends only on the bytes before it, so a longer text keeps a shorter
one's tokens, except perhaps the last. A token is at most 8 bytes, and its id is a hash of them.
A space and up to seven lower-case letters is one token.
"""

import itertools
import string
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from sim.pod.wire import ApiError

Tokens = NDArray[np.uint64]

MAX_TEXT_BYTES = 32 << 20
_ID_BITS = 23
VOCABULARY_SIZE = 1 << _ID_BITS
_ODD = np.uint64(0x9E3779B97F4A7C15)
_LOWER, _UPPER, _MARK, _SPACE = 1, 2, 4, 8


def _byte_rules() -> bytes:
    """For each byte, its kind in the low half, and in the high half the kinds that may follow in a token."""
    rules = bytearray(256)  # digits and control characters stand alone
    for members, kind, followers in (
        # With UTF-8's continuation bytes and two-byte letters.
        ([*string.ascii_lowercase.encode(), *range(0x80, 0xE0)], _LOWER, _LOWER),
        (string.ascii_uppercase.encode(), _UPPER, _LOWER | _UPPER),
        (string.punctuation.encode() + b"\r\n", _MARK, _MARK),
        (b" \t", _SPACE, _LOWER | _UPPER | _MARK | _SPACE),
        (range(0xE0, 0x100), 0, _LOWER),  # each Chinese character or emoji starts a token
    ):
        for byte in members:
            rules[byte] = kind | followers << 4
    return bytes(rules)


_RULES = _byte_rules()


def tokenize(text: str) -> Tokens:
    data = text.encode()
    if len(data) > MAX_TEXT_BYTES:
        raise ApiError(f"The prompt exceeds this model's maximum context length: it has {len(data)} bytes.")
    rules = np.frombuffer(data.translate(_RULES), np.uint8)
    is_edge = np.ones(len(data) + 1, bool)
    np.equal(rules[:-1] >> 4 & rules[1:], 0, out=is_edge[1:-1])
    edges = is_edge.nonzero()[0]
    sizes = edges[1:] - edges[:-1]
    long = (sizes > 8).nonzero()[0]
    if len(long):
        cuts = (sizes[long] - 1) >> 3
        is_edge[np.repeat(edges[long] - 8 * (cuts.cumsum() - cuts - 1), cuts) + 8 * np.arange(cuts.sum())] = 1
        edges = is_edge.nonzero()[0]
        sizes = edges[1:] - edges[:-1]
    # The eight bytes that end at each position; shifting then drops those of earlier tokens.
    windows = np.ndarray(len(data) + 1, "<u8", bytes(8) + data, strides=(1,))
    ids: Tokens = windows[edges[1:]]
    sizes *= -8
    sizes += 64
    ids >>= sizes.view(np.uint64)
    ids *= _ODD
    ids >>= np.uint64(64 - _ID_BITS)
    return ids


def block_hashes(tokens: Tokens, block_size: int, salt: str) -> list[int]:
    """A hash for each full block, which covers that block, all before it, and the salt."""
    count = len(tokens) // block_size
    weights = _scramble(np.arange(1, block_size + 1, dtype=np.uint64)) | np.uint64(1)
    blocks = tokens[: count * block_size].reshape(count, block_size) @ weights
    blocks += np.arange(count, dtype=np.uint64) * _ODD + np.uint64(xxh3_64_intdigest(salt.encode()))
    hashes: list[int] = _scramble(blocks).cumsum().tolist()
    return hashes


def _scramble(values: Tokens) -> Tokens:
    values = (values ^ values >> np.uint64(31)) * _ODD
    values = (values ^ values >> np.uint64(29)) * _ODD
    values ^= values >> np.uint64(32)
    return values


_WORDS = [" " + "".join(word) for word in itertools.product("bdfglmnprst", "aeiou", "lmnrst", "aeiou")]
_WORD_IDS = tokenize("".join(_WORDS))
_WORD_OF = dict(zip(_WORD_IDS.tolist(), _WORDS, strict=True))


def continuation(prompt: Tokens, length: int, variant: int) -> Tokens:
    """What the model says next: nonsense words that depend on the prompt alone, as at temperature 0."""
    seed = np.uint64(xxh3_64_intdigest(prompt.data, variant))
    words: Tokens = _WORD_IDS[_scramble(np.arange(length, dtype=np.uint64) + seed) % np.uint64(len(_WORDS))]
    return words


def spell(ids: Sequence[int]) -> list[str]:
    """The text of each generated token."""
    return [_WORD_OF.get(token, "\ufffd") for token in ids]
