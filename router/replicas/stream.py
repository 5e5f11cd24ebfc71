"""The pool's log: one Redis stream, and the only key that the router uses.

It needs two connections, since a read blocks. They are driven directly: a command through the client's
pool costs several times the CPU, and its retries would hide a loss that the replicas must repair.
"""

import asyncio
import contextlib
from collections.abc import Callable
from time import monotonic
from typing import Any, Final, NamedTuple

from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import OutOfMemoryError

from router.replicas.events import VERSION
from scorer.errors import UserError

TIMEOUT_SECONDS: Final = 3.0
PAGE: Final = 256
START: Final = b"0-0"
_BLOCK_MILLISECONDS: Final = 1000
_ABANDONED_SECONDS: Final = 3600


class OutOfStep(Exception):
    """This replica may have missed part of the log."""


class Entry(NamedTuple):
    id: bytes
    at: float
    """When Redis took it, on this process's monotonic clock."""
    sender: bytes
    batch: bytes


class Stream:
    def __init__(self, url: str, pool_name: str) -> None:
        self.key = f"prefix-router:v{VERSION}:{pool_name}"
        self._clock_offset = 0.0
        try:
            pool = ConnectionPool.from_url(
                url if "://" in url else f"redis://{url}", protocol=2, socket_timeout=None
            )
            connect: Callable[[], AbstractConnection] = pool.make_connection
            self._reader, self._writer = connect(), connect()
        except (ValueError, TypeError):
            # The URL may hold a password, and the library's message may quote it.
            raise UserError(
                "--redis takes redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], rediss://... or unix:///PATH"
            ) from None

    async def add(self, sender: bytes, batch: bytes, *, create: bool = False) -> bytes:
        sent_at = monotonic()
        options = () if create else (b"NOMKSTREAM",)
        try:
            entry: bytes | None = await _call(self._writer, b"XADD", self.key, *options, b"*", sender, batch)
        except OutOfMemoryError:
            # Nothing can be trimmed until a checkpoint has been written, so make room for one.
            await _call(self._writer, b"DEL", self.key)
            raise
        if entry is None:
            raise OutOfStep("the log was deleted")
        self._clock_offset = sent_at - _seconds(entry)
        if create:
            await self.tidy(START)
        return entry

    async def read(self, after: bytes) -> list[Entry]:
        """Waits a while if there is nothing new."""
        limits = (b"COUNT", PAGE, b"BLOCK", _BLOCK_MILLISECONDS)
        streams = await _call(self._reader, b"XREAD", *limits, b"STREAMS", self.key, after)
        return [
            Entry(entry, _seconds(entry) + self._clock_offset, fields[0], fields[1])
            for entry, fields in (streams[0][1] if streams else ())
        ]

    async def tidy(self, keep_from: bytes) -> None:
        """Drop older entries, and have Redis drop the rest if no replica comes back."""
        await _call(self._writer, b"XTRIM", self.key, b"MINID", keep_from)
        await _call(self._writer, b"EXPIRE", self.key, _ABANDONED_SECONDS)

    async def disconnect(self) -> None:
        for connection in (self._reader, self._writer):
            with contextlib.suppress(OSError):
                await connection.disconnect(nowait=True)


async def _call(connection: AbstractConnection, *command: object) -> Any:
    async with asyncio.timeout(TIMEOUT_SECONDS):
        await connection.send_command(*command)
        return await connection.read_response()


def _seconds(entry: bytes) -> float:
    return int(entry.partition(b"-")[0]) / 1000
