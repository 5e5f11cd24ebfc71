"""What the proxy and the picker share: the scheduler, the pool, and what is remembered between requests."""

from collections.abc import Callable
from enum import Enum

from prometheus_client import CollectorRegistry

from router.config import Config
from router.dispatch import Dispatcher
from router.events import Event, Events
from router.http.memory import Body, Memory, no_room
from router.pool.pool import Pool
from router.refusals import Refusal
from router.request.arrival import Reader
from router.request.on_behalf import OnBehalf
from router.request.routes import Routes
from router.request.stored import StoredResponses
from router.tenants.directory import Directory
from scorer.classes import Tenant
from scorer.scheduler import Scheduler


class Phase(Enum):
    STARTING = "starting"
    SERVING = None
    DRAINING = "shutting down"


class Closing(Event, frozen=True):
    """New requests are no longer taken."""


class Core:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.events, self.registry = Events(), CollectorRegistry()
        self.directory = Directory(config, self.events)
        self.scheduler = Scheduler(config.scheduler)
        self.dispatcher = Dispatcher(self.scheduler, self.events)
        self.memory = Memory(config.max_buffered_bytes, config.max_body_bytes)
        self.memory.displace = self._displace_for
        self.pool = Pool(config, self.dispatcher, self.memory)
        self.routes = Routes(config.allowed_routes)
        self.reader = Reader(config, self.scheduler)
        self.on_behalf = OnBehalf(self.pool, config.pod_api_key)
        self.stored_responses = StoredResponses(self.events)
        self.open_requests = 0
        self.phase = Phase.STARTING
        self.why_undiscovered: Callable[[], str | None] = lambda: None

    def unready(self) -> str | None:
        """Why the router should not be sent traffic. Having no pod is no reason: requests wait for one."""
        return self.phase.value or self.why_undiscovered()

    def displace(self, tenant: Tenant, body_bytes: int, refusal: Refusal) -> Body | None:
        """Make room for a tenant's request, by refusing one that waits for a heavier tenant."""
        return self.pool.lobby.displace(tenant, body_bytes, refusal) or self.dispatcher.displace(
            tenant, body_bytes, refusal
        )

    def _displace_for(self, body: Body) -> Body | None:
        try:
            caller = self.directory.identify(body.headers, body.via_gateway)
        except Refusal:
            return None
        return self.displace(caller.tenant, max(body.length, body.declared_length), no_room())

    @property
    def health_status(self) -> int:
        """What /health answers on the client port, where the router stands in for a pod."""
        return 200 if self.pool.ready and self.phase is not Phase.DRAINING else 503

    @property
    def waiting_requests(self) -> int:
        return len(self.scheduler.waiting) + self.pool.lobby.requests

    @property
    def waiting_bytes(self) -> int:
        return self.scheduler.waiting.held_bytes + self.pool.lobby.held_bytes
