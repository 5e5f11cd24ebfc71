"""Keeps this replica in step with the pool's log.

A replica that starts replays the log, which always begins at a checkpoint or at the pool's birth. One
that loses touch, for whatever reason, does not try to work out what it missed: it rejoins at the log's
end, and all replicas merge each other's ledgers. Every replica writes at least once a second.
"""

import asyncio
import contextlib
import math
import os
from collections import deque
from itertools import islice
from time import monotonic
from typing import Final

from redis.exceptions import RedisError

from router.config import MIB
from router.logs import log, warn
from router.replicas.codebook import Codebook
from router.replicas.events import Checkpoint, Goodbye, Hello, Holds, Spent, Stored, decode, encode
from router.replicas.outbox import Outbox
from router.replicas.peers import Peers
from router.replicas.stream import PAGE, START, TIMEOUT_SECONDS, Entry, OutOfStep, Stream
from router.request.core import Core
from scorer import snapshot

HEARTBEAT_SECONDS: Final = 1.0
RETRY_SECONDS: Final = 0.25
# A checkpoint is written when any of these has passed. They bound the log, and the time to replay it.
CHECKPOINT_BYTES: Final = 8 * MIB
CHECKPOINT_EVENTS: Final = 50_000
CHECKPOINT_SECONDS: Final = 300.0
TRIM_DELAY_SECONDS: Final = TIMEOUT_SECONDS + 1
"""A reader that needs what is trimmed this late is far enough behind to have noticed."""
_LONGEST_REPLAY_SECONDS: Final = 20.0
_SECONDS_BETWEEN_SNAPSHOTS: Final = 1.0
_ANSWER_SECONDS: Final = 0.1
_CALLS_PER_SECOND: Final = 200
_BURST_SECONDS: Final = 5.0
_RESPONSES_PER_EVENT: Final = 2048
_FAILURES: Final = (RedisError, OSError, OutOfStep)


class _Pace:
    """Lets calls through at once while they are few, and otherwise makes them gather a batch."""

    def __init__(self) -> None:
        self._next_at = -math.inf

    async def wait(self) -> None:
        now = monotonic()
        self._next_at = max(self._next_at, now - _BURST_SECONDS) + 1 / _CALLS_PER_SECOND
        if self._next_at > now:
            await asyncio.sleep(self._next_at - now)


class Follower:
    def __init__(self, core: Core, stream: Stream) -> None:
        codebook = Codebook()
        self.name = os.urandom(4).hex().encode()
        self.outbox = Outbox(codebook)
        self.peers = Peers(core.scheduler, codebook)
        self.settled = asyncio.Event()
        """Set once the first attempt to join has caught up, or has failed."""
        self.failure: BaseException | None = None
        self.lag = 0.0
        self.resyncs = 0
        self._core, self._stream = core, stream
        self._joined_as = START
        self._live = False
        """Whether reading has passed the entry with which this replica joined."""
        self._snapshots_wanted = asyncio.Event()
        self._asked = False
        self._mark: bytes | None = None
        """This replica's latest Hello, if a checkpoint is to follow it."""
        self._checkpoint_at = monotonic()
        self._bytes = self._events = 0
        self._trims: deque[tuple[float, bytes]] = deque()

    async def run(self) -> None:
        while True:
            try:
                await self._follow(cut_off=self.settled.is_set())
            except* _FAILURES as failures:
                if self.failure is None:
                    error = failures.exceptions[0]
                    warn("out of touch with Redis", reason=str(error) or type(error).__name__)
                self.failure = failures.exceptions[0]
            except* Exception as defects:
                # Routing must go on, and an exchange of snapshots repairs whatever was half applied.
                self.failure = defects.exceptions[0]
                warn("could not follow the other replicas", error=repr(self.failure))
            self.outbox.connected = self.peers.catching_up = False
            self.peers.lose_sight(monotonic())
            self._core.dispatcher.wake()
            self.settled.set()
            await self._stream.disconnect()
            await asyncio.sleep(RETRY_SECONDS)

    async def leave(self) -> None:
        """Send what is left, once `run` has been cancelled."""
        await self._stream.disconnect()
        if self.outbox.connected:
            with contextlib.suppress(*_FAILURES):
                await self._stream.add(self.name, encode([*self.outbox.take(), Goodbye()]))
            await self._stream.disconnect()

    async def _follow(self, cut_off: bool) -> None:
        self._joined_as = await self._stream.add(self.name, encode([Hello(cut_off)]), create=True)
        log("connected to Redis", key=self._stream.key, replica=self.name.decode())
        self.failure = None
        self.resyncs += cut_off
        self._live, self.peers.catching_up = cut_off, not cut_off
        self._trims.clear()
        self._mark = None
        self.outbox.connect()
        self._answer(Hello(cut_off))
        async with asyncio.TaskGroup() as group:
            group.create_task(self._write())
            group.create_task(self._read(self._joined_as if cut_off else START))
            group.create_task(self._send_snapshots())
            group.create_task(self._beat())

    async def _write(self) -> None:
        outbox, pace = self.outbox, _Pace()
        while True:
            await outbox.filled.wait()
            await pace.wait()
            await self._stream.add(self.name, encode(outbox.take()))
            if self._trims and self._trims[0][0] <= monotonic():
                await self._stream.tidy(self._trims.popleft()[1])

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self.outbox.filled.set()
            now = monotonic()
            due = (
                self._bytes > CHECKPOINT_BYTES
                or self._events > CHECKPOINT_EVENTS
                or now - self._checkpoint_at > CHECKPOINT_SECONDS
            )
            ours = due and self._mark is None and all(self.name < peer for peer in self.peers.alive)
            if self.peers.catching_up:
                continue
            missed = self.peers.found_missed_engines()
            if ours or missed or self.peers.lost_track:
                self.peers.lost_track = False
                self.outbox.add(Hello(cut_off=missed, checkpoint=ours))

    async def _read(self, position: bytes) -> None:
        peers, pace = self.peers, _Pace()
        give_up_at = monotonic() + _LONGEST_REPLAY_SECONDS
        while True:
            entries = await self._stream.read(position)
            for entry in entries:
                position = entry.id
                await self._take(entry)
            if entries:
                peers.expire(entries[-1].at, monotonic())
                self._core.dispatcher.wake()
            if peers.catching_up and len(entries) < PAGE:
                peers.caught_up()
                self.settled.set()
            elif peers.catching_up and monotonic() > give_up_at:
                raise OutOfStep("the log is growing faster than this replica can replay it")
            if len(entries) < PAGE:
                await pace.wait()

    async def _take(self, entry: Entry) -> None:
        peers, now = self.peers, monotonic()
        own = entry.sender == self.name
        if peers.catching_up:
            now = min(now, entry.at)
        else:
            self.lag = max(0.0, now - entry.at)
            if self.lag > TIMEOUT_SECONDS:
                raise OutOfStep("this replica fell behind the log")
        try:
            events = decode(entry.batch)
        except ValueError:
            warn("skipped an unreadable entry in Redis", entry=entry.id.decode())
            return
        if not own:
            peers.heard(entry.sender, entry.at)
        self._bytes += len(entry.batch)
        self._events += len(events)
        for event in events:
            if isinstance(event, Hello):
                if self._live:
                    self._answer(event)
                if own and event.checkpoint:
                    self._mark = entry.id
                    self._snapshots_wanted.set()
            elif isinstance(event, Checkpoint):
                self._checkpoint_at, self._bytes, self._events = entry.at, 0, 0
                self._trims.append((entry.at + TRIM_DELAY_SECONDS, event.since))
                self._mark = None if own else self._mark
            elif own:
                continue
            elif isinstance(event, Stored):
                self._core.stored_responses.learn(event.origins)
            elif isinstance(event, Spent):
                self._core.directory.limits.count(event.tenant, event.requests, event.tokens, now)
            elif isinstance(event, Holds):
                peers.merge(event, min(now, entry.at))
                # That took milliseconds, so requests get a turn.
                await asyncio.sleep(0)
                now = now if peers.catching_up else monotonic()
            else:
                peers.apply(entry.sender, event, now)
        self._live |= entry.id == self._joined_as

    def _answer(self, hello: Hello) -> None:
        self.outbox.tell_running()
        if hello.cut_off:
            self._asked = True
            self._snapshots_wanted.set()

    async def _send_snapshots(self) -> None:
        written = None
        while True:
            await self._snapshots_wanted.wait()
            # By then a request that ended before its replica heard the Hello is in the ledger.
            await asyncio.sleep(_ANSWER_SECONDS)
            self._snapshots_wanted.clear()
            routine, self._asked, mark = not self._asked, False, self._mark
            for engine in list(self._core.scheduler.engines):
                self.outbox.add(Holds(engine.name, snapshot.take(engine, monotonic()), routine))
                await asyncio.sleep(0)
            origins = iter(list(self._core.stored_responses.origins.items()))
            while some := dict(islice(origins, _RESPONSES_PER_EVENT)):
                self.outbox.add(Stored(some))
                await asyncio.sleep(0)
            if mark and mark != written:
                self.outbox.add(Checkpoint(mark))
                written = mark
            await asyncio.sleep(_SECONDS_BETWEEN_SNAPSHOTS)
