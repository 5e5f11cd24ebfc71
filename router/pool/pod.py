"""One model server: its engines, its models, and whether it should be sent requests."""

import asyncio
import math
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from time import monotonic

from yarl import URL

from router.dispatch import Dispatcher
from router.engines import USUAL_KIND
from router.engines.interface import Catalogue, Page
from router.http.upstream import Connections
from router.logs import log, warn
from scorer.engine import Engine


@dataclass(frozen=True, slots=True)
class Endpoint:
    """A pod as discovery lists it."""

    url: URL
    ready: bool = True
    """An endpoint that is listed but not ready keeps its ledger."""
    incarnation: str = ""
    """A new value at the same address means a new process, with an empty cache."""


class Pod:
    def __init__(
        self,
        endpoint: Endpoint,
        connections: Connections,
        dispatcher: Dispatcher,
        owners: dict[Engine, "Pod"],
        changed: Callable[[], None],
    ) -> None:
        self.endpoint, self.connections, self.kind = endpoint, connections, USUAL_KIND
        self.url = url = endpoint.url
        self.name = f"{url.host_subcomponent}:{url.port}{url.raw_path.rstrip('/')}"
        self.authority = (url.host_port_subcomponent or "").encode()
        self.path_prefix = url.raw_path.rstrip("/").encode()
        self.engines: dict[int, Engine] = {}
        """By data-parallel rank. A pod that has left the pool has none."""
        self.healthy = self.asleep = False
        self.passed_at = -math.inf
        """When the last health check that it passed was sent."""
        self.out_since = math.inf
        """Since when it has been down or asleep."""
        self.catalogue = Catalogue()
        self.page: Page | None = None
        self.scraped_at = monotonic()
        self.ejected = False
        self.ejections = 0
        self._dispatcher, self._owners, self._changed = dispatcher, owners, changed
        self._serves: Container[str | None] | None = None
        self._checked = False
        self._other_ranks: list[int] = []
        self._avoidance: asyncio.TimerHandle | None = None
        self._set_ranks([0])

    @property
    def ready(self) -> bool:
        return self.healthy and self.endpoint.ready and not self.asleep

    @property
    def out(self) -> bool:
        """Whether it is down or asleep."""
        return self.out_since < math.inf

    @property
    def models(self) -> frozenset[str]:
        """Those that it is known to serve. A pod that will not list them still names one in its metrics."""
        return self.catalogue.models or frozenset([self.page.model] if self.page and self.page.model else ())

    def serves(self, model: str | None) -> bool:
        return model is None or self._serves is None or model in self._serves

    def position_of(self, engine: Engine | None) -> int | None:
        """Which of its engines this is, if it has several."""
        engines = [*self.engines.values()] if len(self.engines) > 1 else []
        return engines.index(engine) if engine and engine in engines else None

    def listed_as(self, endpoint: Endpoint) -> None:
        if endpoint.incarnation != self.endpoint.incarnation:
            log("pod restarted", pod=self.name)
            self._forget_cache()
        if endpoint != self.endpoint:
            self.endpoint = endpoint
            self._publish()

    def leave(self) -> None:
        self._set_ranks([])

    def offers(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue

    def serve(self, models: Container[str | None] | None) -> None:
        self._serves = models
        self._publish()

    def checked(self, problem: str, sent_at: float) -> None:
        """`problem` is empty if the health check passed."""
        self.passed_at = self.passed_at if problem else sent_at
        if self.healthy == bool(problem) or not self._checked:
            self.healthy, self._checked = not problem, True
            self.asleep &= self.healthy
            warn("pod is down", pod=self.name, reason=problem) if problem else log("pod is up", pod=self.name)
            self._publish()

    def scraped(self, page: Page) -> None:
        # A late probe must not bring back a pod that has left.
        if not self.engines:
            return
        ranks, earlier, self._other_ranks = list(page.engines), self._other_ranks, []
        if ranks != list(self.engines):
            # New ranks cost every ledger, so one odd page from a pod that stayed up is not believed.
            if self.page and self.healthy and ranks != earlier:
                self._other_ranks = ranks
                return
            self._set_ranks(ranks)
        self.page, self.scraped_at = page, monotonic()
        if page.asleep != self.asleep:
            log("pod is asleep" if page.asleep else "pod is awake", pod=self.name)
            self.asleep = page.asleep
            self._publish()
        elif page.asleep:
            self._forget_cache()
        for rank, scrape in page.engines.items():
            self._dispatcher.scraped(self.engines[rank], scrape)

    def eject(self, seconds: float, reason: str) -> None:
        warn("pod ejected", pod=self.name, reason=reason, seconds=seconds)
        self.ejected = True
        self.ejections += 1
        self._avoid(seconds)

    def divert(self, seconds: float) -> None:
        if not self._avoidance:
            self._avoid(seconds)

    def _set_ranks(self, ranks: Iterable[int]) -> None:
        scheduler = self._dispatcher.scheduler
        for engine in self.engines.values():
            scheduler.remove_engine(engine)
            del self._owners[engine]
        ranks = list(ranks)
        self.engines = {
            rank: scheduler.add_engine(self.name if len(ranks) == 1 else f"{self.name}/{rank}")
            for rank in ranks
        }
        self._owners.update(dict.fromkeys(self.engines.values(), self))
        self._publish()

    def _forget_cache(self) -> None:
        for engine in self.engines.values():
            engine.reset()

    def _publish(self) -> None:
        """Tell the scheduler, and requests that wait for a pod."""
        self.out_since = math.inf if self.healthy and not self.asleep else min(self.out_since, monotonic())
        for engine in self.engines.values():
            engine.set_status(
                self.ready, bool(self._avoidance), self._serves, self.catalogue.context_limit or math.inf
            )
        self._dispatcher.wake()
        self._changed()

    def _avoid(self, seconds: float) -> None:
        if self._avoidance:
            self._avoidance.cancel()
        self._avoidance = asyncio.get_running_loop().call_later(seconds, self._readmit)
        self._publish()

    def _readmit(self) -> None:
        self._avoidance, self.ejected = None, False
        self._publish()
