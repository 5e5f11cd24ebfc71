"""What every front shares: the scheduler, the pool, and what is remembered between requests."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Final

from cachetools import FIFOCache

from router.config import Config
from router.dispatch import Dispatcher
from router.metrics import Metrics
from router.pool import Pool
from scorer.scheduler import Scheduler

if TYPE_CHECKING:
    from router.exchange import Exchange

_STORED_RESPONSES: Final = 100_000


class Core:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.scheduler = Scheduler(config.scheduler)
        self.dispatcher = Dispatcher(self.scheduler)
        self.pool = Pool(config, self.dispatcher)
        self.stored_responses: MutableMapping[str, str] = FIFOCache(_STORED_RESPONSES)
        """The name of the engine that made each response."""
        self.open: set[Exchange] = set()
        self.buffered_bytes = 0
        self.draining = False
        self.readiness: list[Callable[[], str | None]] = []
        """Each gives a reason why the router should not be sent traffic yet, or None."""
        self.unready: Callable[[], str | None] = lambda: "starting"
        self.closers: list[Callable[[], None]] = []
        """Each is called once in a shutdown, when new requests are no longer taken."""
        self.greeters: list[Callable[[Exchange, Mapping[str, str]], None]] = []
        """Each is shown every request and its headers on arrival."""
        self.metrics = Metrics(self)
        self.observers: list[Callable[[Exchange], None]] = [self.metrics.record]
        """Each is shown every request once, when it has ended."""
