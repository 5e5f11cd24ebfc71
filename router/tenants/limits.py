"""Tenants' rate limits. Each is a bucket that holds a minute's worth, and drains evenly."""

import math
from collections.abc import Iterable
from time import monotonic

from router.events import Event, Events
from router.refusals import Outcome, Refusal
from router.tenants.roster import Account


class Charged(Event, frozen=True):
    tenant: str
    requests: int
    tokens: int
    """Negative if an estimate was too high."""


class _Bucket:
    __slots__ = ("_at", "_used", "per_minute")

    def __init__(self) -> None:
        self.per_minute, self._used, self._at = 0.0, 0.0, -math.inf

    def add(self, amount: float, now: float) -> None:
        if self.per_minute:
            self._used, self._at = max(0.0, self._level(now) + amount), max(now, self._at)

    def seconds_until_room(self, amount: float, now: float) -> float:
        """More than a minute's worth fits an empty bucket, or it could never be sent."""
        if not self.per_minute or not amount:
            return 0.0
        return (self._level(now) + min(amount, self.per_minute) - self.per_minute) * 60 / self.per_minute

    def _level(self, now: float) -> float:
        return max(0.0, self._used - max(0.0, now - self._at) * self.per_minute / 60)


class Limits:
    def __init__(self, events: Events) -> None:
        self._publish = events.publish
        self._buckets: dict[str, tuple[_Bucket, _Bucket]] = {}

    def follow(self, accounts: Iterable[Account]) -> None:
        """What a tenant has used stays counted when the file changes."""
        earlier, self._buckets = self._buckets, {}
        for account in accounts:
            if account.requests_per_minute or account.tokens_per_minute:
                requests, tokens = earlier.get(account.name) or (_Bucket(), _Bucket())
                requests.per_minute = account.requests_per_minute
                tokens.per_minute = account.tokens_per_minute
                self._buckets[account.name] = requests, tokens

    def admit(self, tenant: str, tokens: int) -> bool:
        """Count a request, or refuse it. False if the tenant has no limits."""
        if not (buckets := self._buckets.get(tenant)):
            return False
        now = monotonic()
        seconds, unit, limit = max(
            (bucket.seconds_until_room(amount, now), unit, bucket.per_minute)
            for bucket, amount, unit in zip(buckets, (1, tokens), ("requests", "tokens"), strict=True)
        )
        if seconds > 0:
            wait = math.ceil(seconds)
            message = f"Tenant {tenant} is at its limit of {limit:,.0f} {unit} a minute. Retry in {wait} s."
            raise Refusal(429, Outcome.RATE_LIMITED, message, {"Retry-After": str(wait)})
        self.charge(tenant, 1, tokens)
        return True

    def charge(self, tenant: str, requests: int, tokens: int) -> None:
        self.count(tenant, requests, tokens, monotonic())
        self._publish(Charged(tenant, requests, tokens))

    def count(self, tenant: str, requests: int, tokens: int, now: float) -> None:
        """A charge of this replica's or of another's."""
        if buckets := self._buckets.get(tenant):
            buckets[0].add(requests, now)
            buckets[1].add(tokens, now)
