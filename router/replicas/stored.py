"""Which engine made each stored response, on whichever replica.

An id is all that it takes to fetch a response's text, so only its digest is kept or sent.
"""

from collections.abc import Iterator, MutableMapping
from hashlib import blake2b
from typing import Final

from router.replicas.events import Stored
from router.replicas.outbox import Outbox

_PER_EVENT: Final = 2048


def _digest(response_id: str) -> str:
    return blake2b(response_id.encode(), digest_size=10).hexdigest()


class SharedResponses(MutableMapping[str, str]):
    """Looks up and stores by id. Iterating gives the digests."""

    def __init__(self, makers: MutableMapping[str, str], outbox: Outbox) -> None:
        self._makers, self._outbox = makers, outbox

    def __getitem__(self, response_id: str) -> str:
        return self._makers[_digest(response_id)]

    def __setitem__(self, response_id: str, engine: str) -> None:
        digest = _digest(response_id)
        if self._makers.get(digest) != engine:
            self._makers[digest] = engine
            self._outbox.add(Stored({digest: engine}))

    def __delitem__(self, response_id: str) -> None:
        del self._makers[_digest(response_id)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)

    def learn(self, event: Stored) -> None:
        for digest, engine in event.makers.items():
            if digest not in self._makers:
                self._makers[digest] = engine

    def events(self) -> Iterator[Stored]:
        """Everything known, in pieces that are quick to make."""
        makers, digests = self._makers, list(self._makers)
        for start in range(0, len(digests), _PER_EVENT):
            yield Stored({d: makers[d] for d in digests[start : start + _PER_EVENT] if d in makers})
