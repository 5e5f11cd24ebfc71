"""Requests that wait because no pod can serve them yet. Those that wait for room are the scheduler's."""

import asyncio
from dataclasses import dataclass, field

from router.http.memory import Body
from router.refusals import Refusal
from scorer.classes import Tenant
from scorer.settings import Settings

_Waiter = asyncio.Future[Refusal | None]


@dataclass(slots=True)
class _Party:
    """One tenant's requests, the newest last."""

    waiters: dict[_Waiter, tuple[Body, int]] = field(default_factory=dict)
    held_bytes: int = 0


class Lobby:
    def __init__(self, settings: Settings) -> None:
        self.requests = self.held_bytes = 0
        self._settings = settings
        self._parties: dict[Tenant, _Party] = {}

    async def wait(self, tenant: Tenant, body: Body, body_bytes: int, seconds: float | None) -> None:
        """Returns when some pod has changed. Raises TimeoutError, or the refusal that displaced it."""
        waiter: _Waiter = asyncio.get_running_loop().create_future()
        party = self._parties.setdefault(tenant, _Party())
        party.waiters[waiter] = body, body_bytes
        party.held_bytes += body_bytes
        self.requests += 1
        self.held_bytes += body_bytes
        try:
            async with asyncio.timeout(seconds):
                if refusal := await waiter:
                    raise refusal
        finally:
            if waiter in party.waiters:
                self._leave(tenant, waiter)

    def displace(self, tenant: Tenant, body_bytes: int, refusal: Refusal) -> Body | None:
        """Refuse the heaviest tenant's newest request, if this one would be lighter even with one more."""
        if not self._parties:
            return None
        heaviest = max(self._parties, key=self._share)
        waiter = next(reversed(self._parties[heaviest].waiters))
        if self._share(heaviest) <= self._share(tenant, 1, body_bytes) or waiter.done():
            return None
        waiter.set_result(refusal)
        return self._leave(heaviest, waiter)

    def wake(self) -> None:
        for party in self._parties.values():
            for waiter in party.waiters:
                if not waiter.done():
                    waiter.set_result(None)

    def _share(self, tenant: Tenant, more: int = 0, more_bytes: int = 0) -> float:
        """Of whichever limit it uses most."""
        party, limits = self._parties.get(tenant) or _Party(), self._settings
        by_count = (len(party.waiters) + more) / max(1, limits.max_waiting)
        return max(by_count, (party.held_bytes + more_bytes) / limits.max_waiting_bytes) / tenant.weight

    def _leave(self, tenant: Tenant, waiter: _Waiter) -> Body:
        party = self._parties[tenant]
        body, body_bytes = party.waiters.pop(waiter)
        party.held_bytes -= body_bytes
        self.requests -= 1
        self.held_bytes -= body_bytes
        if not party.waiters:
            del self._parties[tenant]
        return body
