"""Which engine made each stored response, and for whom. An id can fetch a response's text, so only
digests are kept."""

from hashlib import blake2b
from typing import Final, NamedTuple

from cachetools import FIFOCache

from router.events import Event, Events

_MOST_RESPONSES: Final = 100_000


class Origin(NamedTuple):
    engine: str
    owner: str
    """The tenant whose key the router checked, if it did."""


class ResponseStored(Event, frozen=True):
    digest: str
    origin: Origin


class StoredResponses:
    def __init__(self, events: Events) -> None:
        self.origins: FIFOCache[str, Origin] = FIFOCache(_MOST_RESPONSES)
        self._events = events

    def origin(self, response_id: str) -> Origin | None:
        return self.origins.get(_digest(response_id))

    def made(self, response_id: str, origin: Origin) -> None:
        if self.origins.get(digest := _digest(response_id)) != origin:
            self.origins[digest] = origin
            self._events.publish(ResponseStored(digest, origin))

    def learn(self, origins: dict[str, Origin]) -> None:
        """From another replica."""
        self.origins.update({digest: each for digest, each in origins.items() if digest not in self.origins})


def _digest(response_id: str) -> str:
    return blake2b(response_id.encode(), digest_size=10).hexdigest()
