"""Ranks flows: by their class, then by how far their tenant is over its share, then by the client's urgency.

A tenant's use is the engine time that it was lately given, over its weight. Tenants at or below the mean are
all alike, and so are those with no backlog. Ranking one tenant behind another sheds its cheap requests before
the other's costly ones, so fairness is paid for only when some tenant piles up work.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

from cachetools import LRUCache

from scorer.events import Request
from scorer.promise import Flow
from scorer.settings import MOST_TENANTS, MOST_URGENCIES

# Use fades over this long: many replies' time, and short enough that a burst is soon forgiven.
_MEMORY_SECONDS: Final = 60.0
# Tenants whose uses are within this factor may rank alike, so that noise does not reorder the line.
_TOLERANCE: Final = 1.1
# Ranks are worked out this often. One engine's work for this long is a burst that anyone may have.
_REVIEW_SECONDS: Final = 1.0

_Band = tuple[int, ...]  # Classes of one priority. It is the start of a rank.


@dataclass(slots=True, eq=False)
class _Account:
    tenant: str
    band: _Band
    weight: float = 1.0
    used: float = 0.0
    seen_at: float = 0.0
    tier: int = 0  # How many times over the tolerance it is.
    flows: dict[int, Flow] = field(default_factory=dict)  # By urgency.
    urgencies: dict[int, float] = field(default_factory=dict)  # When each was last seen.


class Shares:
    def __init__(self) -> None:
        self.version = 0  # It rises whenever a rank changes.
        self._accounts: LRUCache[tuple[str, _Band], _Account] = LRUCache(MOST_TENANTS)
        self._active: dict[_Account, None] = {}
        self._reviewed_at = -math.inf

    def flow(self, request: Request, now: float) -> Flow:
        account, urgency = self._account(request, now), request.urgency
        if urgency not in account.flows and len(account.flows) >= MOST_URGENCIES:
            urgency = min(account.flows, key=lambda known: abs(known - request.urgency))
        seen_at, account.urgencies[urgency] = account.urgencies.get(urgency, -math.inf), now
        if now - seen_at >= _MEMORY_SECONDS:
            account.flows.setdefault(urgency, Flow())
            self._rank(account)
        return account.flows[urgency]

    def charge(self, request: Request, engine_seconds: float, now: float) -> None:
        account = self._account(request, now)
        account.used = max(0.0, account.used + engine_seconds)

    def review(self, backlogged: Callable[[str], bool], now: float) -> None:
        if now < self._reviewed_at + _REVIEW_SECONDS:
            return
        fading, self._reviewed_at = math.exp((self._reviewed_at - now) / _MEMORY_SECONDS), now
        used: dict[_Band, float] = {}
        weights: dict[_Band, float] = {}
        for account in self._active:
            account.used *= fading
            used[account.band] = used.get(account.band, 0.0) + account.used
            weights[account.band] = weights.get(account.band, 0.0) + account.weight
        for account in list(self._active):
            share = account.weight * used[account.band] / weights[account.band]
            # Nobody saves up while quiet, or a newcomer's flood would outrank the steady tenants for long.
            account.used = max(account.used, share / _TOLERANCE**2)
            share += _REVIEW_SECONDS
            over = account.used > share and backlogged(account.tenant)
            tier = int(math.log(account.used / share, _TOLERANCE)) if over else 0
            if now - account.seen_at > _MEMORY_SECONDS:
                del self._active[account]
                account.used = tier = 0
            if tier != account.tier or len(account.flows) > 1:
                account.tier = tier
                self._rank(account)

    def _account(self, request: Request, now: float) -> _Account:
        band = (request.service_class.background, -request.service_class.priority)
        account = self._accounts.get(key := (request.tenant.id, band))
        if account is None:
            if len(self._accounts) >= MOST_TENANTS:
                self._active.pop(self._accounts.popitem()[1], None)
            account = self._accounts[key] = _Account(*key)
        account.weight, account.seen_at, self._active[account] = request.tenant.weight, now, None
        return account

    def _rank(self, account: _Account) -> None:
        """A client can only put its own requests back: its most urgent rank with everyone else's."""
        latest = max(account.urgencies.values(), default=0.0)
        recent = [each for each, seen_at in account.urgencies.items() if latest - seen_at < _MEMORY_SECONDS]
        for urgency, flow in account.flows.items():
            rank = (*account.band, account.tier, sum(each > urgency for each in recent))
            self.version += flow.rank not in ((), rank)
            flow.rank = rank
