"""Ends attempts whose pods have gone silent. A regular sweep costs less than a timer for each chunk.

A pod that is down or asleep has only seconds to show, on any of its requests, that it is still finishing
its work. A request whose reply has not begun keeps waiting there if no other pod could take it.
"""

import asyncio
import math
from time import monotonic
from typing import Final, Self
from weakref import WeakKeyDictionary

from router.http.clients import Client
from router.pool.pod import Pod
from router.request.exchange import Exchange, State

_GRACE_SECONDS: Final = 5.0
# With no stream to go by, a pod that is finishing long replies is as silent as a dead one.
_UNSTREAMED_GRACE_SECONDS: Final = 15.0


class Watch:
    """Use as `with`: raises TimeoutError once `progress` has stood still for too long."""

    def __init__(self, watchdog: "Watchdog", exchange: Exchange, pod: Pod, client: Client) -> None:
        self.exchange, self.pod, self.progress = exchange, pod, 0
        self._watchdog, self._client, self._task = watchdog, client, asyncio.current_task()
        self._seen, self._moved_at, self._expired = 0, monotonic(), False

    def __enter__(self) -> Self:
        self._watchdog.watches.add(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._watchdog.watches.discard(self)
        if self.pod.out and self.exchange.state is State.ANSWERED and self.exchange.status < 300:
            self._watchdog.worked_at[self.pod] = monotonic()
        if self._expired and self._task and not self._task.uncancel() and kind is asyncio.CancelledError:
            raise TimeoutError

    def has_moved(self, now: float) -> bool:
        """For a request that is queued in an engine, the first token of one ahead of it is progress too."""
        progress, ticket = self.progress, self.exchange.tickets[-1]
        if ticket.engine and ticket.prefilling:
            progress += ticket.engine.load.first_tokens
        moved, self._seen = progress != self._seen, progress
        # A client that does not read has a deadline of its own.
        if moved or self._client.behind:
            self._moved_at = now
        return moved and self.progress > 0

    def check(self, now: float, worked_at: float, grace: float) -> None:
        exchange, config, out_since = self.exchange, self.exchange.core.config, self.pod.out_since
        relaying, silence = exchange.state is State.RELAYING, now - max(self._moved_at, worked_at)
        should_speak = relaying or exchange.arrival.prompt.stream or self.pod.out
        expired = silence >= (config.idle_timeout if should_speak else config.reply_timeout)
        if min(silence, now - out_since) >= grace:
            expired = expired or relaying or exchange.placement.has_choice(besides=self.pod)
        if expired and self._task and not self._expired and exchange.state in (State.SENT, State.RELAYING):
            self._expired = True
            self._task.cancel()


class Watchdog:
    def __init__(self) -> None:
        self.watches: set[Watch] = set()
        self.worked_at: WeakKeyDictionary[Pod, float] = WeakKeyDictionary()
        """When each pod that is down last sent anything."""

    def sweep(self, now: float) -> None:
        streaming = set()
        for watch in self.watches:
            if watch.has_moved(now) and watch.pod.out:
                self.worked_at[watch.pod] = now
            if watch.pod.asleep or watch.exchange.arrival.prompt.stream:
                streaming.add(watch.pod)
        for watch in self.watches:
            pod = watch.pod
            worked_at = self.worked_at.get(pod, -math.inf) if pod.out else -math.inf
            watch.check(now, worked_at, _GRACE_SECONDS if pod in streaming else _UNSTREAMED_GRACE_SECONDS)
