"""Text for a live replay: short common words, so that a real tokenizer makes one token of each."""

from typing import Final

import numpy as np
from cachetools import LRUCache

from sim.replay.prompts import segment_bytes
from sim.traces.trace import Request, Trace

_BY_LETTERS: Final = (
    "a b c d e f g h i k m n p r s t",
    "of to in is it on as at by we or an be do if no",
    "the and for you not are but can all one new out get has was may",
    "that with this from have will your they more when time some what make like then",
)
# Indexed by a word's bytes less two, and by choice. Shorter words are padded with zero bytes.
_WORDS: Final = np.array([[f" {word}" for word in words.split()] for words in _BY_LETTERS], "S5")
_KEPT_BYTES: Final = 128 << 20


class Words:
    """Prompts with the trace's prefix structure, and as many bytes as an offline replay gives them."""

    def __init__(self, trace: Trace, seed: int) -> None:
        self._tokens, self._seed = trace.segments.tokens, seed
        self._sizes = segment_bytes(trace, seed)
        self._texts = LRUCache[int, str](_KEPT_BYTES, getsizeof=len)

    def prompt(self, request: Request) -> str:
        return "".join([self._texts.get(segment) or self._write(segment) for segment in request.path])

    def _write(self, segment: int) -> str:
        tokens = self._tokens[segment]
        lengths = np.diff(np.arange(tokens + 1) * self._sizes[segment] // tokens)
        choices = np.random.default_rng([self._seed, segment]).integers(_WORDS.shape[1], size=tokens)
        text: str = _WORDS[lengths - 2, choices].tobytes().replace(b"\0", b"").decode()
        self._texts[segment] = text
        return text
