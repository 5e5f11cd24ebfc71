"""Clients' connections: requests in order from aiohttp's parser, and the framing of their replies.

aiohttp's web server would add a task and several objects to every request. Here a connection has one
task, which is cancelled when the client hangs up.
"""

import asyncio
import contextlib
import math
import socket
import struct
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from http.client import responses as reasons
from time import monotonic
from typing import Any, Final, cast

from aiohttp import StreamReader
from aiohttp.http import HttpProcessingError, HttpRequestParser, HttpVersion11, RawRequestMessage

from router.errors import Refusal

_LARGEST_HEADER: Final = 32_768
_READ_AHEAD_BYTES: Final = 1 << 18
_READ_AHEAD_REQUESTS: Final = 16
_LINGER_SECONDS: Final = 10.0
_RESET_ON_CLOSE: Final = struct.pack("ii", 1, 0)
_NOT_HTTP: Final = Refusal(
    400, "rejected", "The request is not valid HTTP/1.1, or its headers are too large."
)


class Client(asyncio.Protocol):
    __slots__ = (
        *("_body_full", "_caught_up", "_chunked", "_clients", "_keep", "_last_content", "_line_full"),
        *("_parser", "_queue", "_unframed", "_unreadable", "_waiter", "behind", "content", "idle_since"),
        *("message", "task", "transport"),
    )
    transport: asyncio.Transport
    message: RawRequestMessage
    """The request being served."""
    content: StreamReader

    def __init__(self, clients: "Clients") -> None:
        self.behind = False
        """Whether it has stopped taking what is written to it."""
        self.idle_since = monotonic()
        """Infinite while a request is being served."""
        self._clients = clients
        self._queue: deque[tuple[RawRequestMessage, StreamReader]] = deque()
        self._last_content: StreamReader | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._caught_up: asyncio.Future[None] | None = None
        self._keep = self._chunked = self._unframed = False
        self._body_full = self._line_full = self._unreadable = False
        self._parser = HttpRequestParser(
            cast(Any, self),
            asyncio.get_running_loop(),
            _READ_AHEAD_BYTES,
            max_field_size=_LARGEST_HEADER,
            auto_decompress=False,
            max_msg_queue_size=_READ_AHEAD_REQUESTS,
        )

    def begin(self, status: int, reason: bytes, headers: bytes, body: bytes, length: int | None) -> None:
        """Write a reply's head and the start of its body."""
        modern = self.message.version >= HttpVersion11
        self._keep = modern and self.content.is_eof() and not self.message.should_close
        self._chunked, self._unframed = length is None and modern, length is None and not modern
        if self._chunked:
            framing, body = b"Transfer-Encoding: chunked\r\n", b"%x\r\n%b\r\n" % (len(body), body)
        else:
            framing = b"" if length is None else b"Content-Length: %d\r\n" % length
        if not self._keep or self._clients.closing():
            self._keep, framing = False, framing + b"Connection: close\r\n"
        if not self.transport.is_closing():
            self.transport.write(
                b"HTTP/1.1 %d %b\r\n%b%b\r\n\r\n%b" % (status, reason, framing, headers, body)
            )

    def write(self, chunk: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if self._chunked else chunk)

    def end(self, chunk: bytes) -> None:
        if self._chunked:
            chunk = b"%x\r\n%b\r\n0\r\n\r\n" % (len(chunk), chunk) if chunk else b"0\r\n\r\n"
        if not self.transport.is_closing():
            self.transport.write(chunk)

    def reply(self, status: int, headers: Mapping[str, str], body: bytes = b"") -> None:
        """A whole reply of the router's own."""
        lines = "\r\n".join(f"{name}: {value}" for name, value in headers.items()).encode()
        reason = reasons.get(status, "Error").encode()
        self.begin(status, reason, lines, b"" if self.message.method == "HEAD" else body, len(body))

    def break_off(self) -> None:
        """Drop the connection, so that the client cannot take a part of the reply for the whole."""
        self._keep = False
        if self._unframed and not self.transport.is_closing():
            raw = self.transport.get_extra_info("socket")
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self.transport.abort()

    async def catch_up(self) -> None:
        if self.behind:
            self._caught_up = asyncio.get_running_loop().create_future()
            await self._caught_up

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.task = asyncio.create_task(self._serve())
        self._clients.open.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._clients.open.discard(self)
        self.task.cancel()

    def data_received(self, data: bytes) -> None:
        if self._unreadable:
            return
        try:
            requests, self._unreadable, _ = self._parser.feed_data(data)
        except HttpProcessingError as error:
            requests, self._unreadable = [], True
            if self._last_content and not self._last_content.is_eof():
                self._last_content.set_exception(error)
        if requests:
            self._queue += requests
            self._last_content = requests[-1][1]
            if len(self._queue) + (self.idle_since == math.inf) > 1:
                self._line_full = True
                self.transport.pause_reading()
        if self._waiter and not self._waiter.done() and (requests or self._unreadable):
            self._waiter.set_result(None)

    def pause_writing(self) -> None:
        self.behind = True

    def resume_writing(self) -> None:
        self.behind = False
        if self._caught_up and not self._caught_up.done():
            self._caught_up.set_result(None)

    # A request's body calls these three as it fills and is read.
    @property
    def connected(self) -> bool:
        return True

    def pause_reading(self) -> None:
        self._body_full = True
        self.transport.pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        if self._body_full:
            self._body_full = False
            self._read_on()

    def _read_on(self) -> None:
        if not (self._body_full or self._line_full or self.transport.is_closing()):
            self.transport.resume_reading()

    async def _serve(self) -> None:
        loop, queue, handle = asyncio.get_running_loop(), self._queue, self._clients.handle
        try:
            while True:
                if not queue and not self._unreadable:
                    self._waiter = loop.create_future()
                    await self._waiter
                if not queue:
                    body = _NOT_HTTP.body("")
                    head = b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\nContent-Type: application/json"
                    self.transport.write(b"%b\r\nContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
                    return None
                self.message, self.content = queue.popleft()
                self._parser.message_consumed()
                self.idle_since, self._keep, self._unframed = math.inf, False, False
                if self._line_full:
                    await self._take_turn()
                await handle(self)
                if not self._keep:
                    return await self._linger()
                self.idle_since = monotonic()
        finally:
            self.idle_since, self._unreadable = monotonic(), True
            self.transport.close()
            queue.clear()
            # These refer back to the client, and the cycle collector runs seldom.
            self._last_content = None
            del self._parser
            with contextlib.suppress(AttributeError):
                del self.content

    async def _take_turn(self) -> None:
        """Pipelined requests are read a few at a time, and other clients get the loop in between."""
        if not self._queue:
            self._line_full = False
            self.data_received(b"")
            self._read_on()
            await asyncio.sleep(0)

    async def _linger(self) -> None:
        """Closing on unread bytes resets the connection, and the client would lose the reply."""
        with contextlib.suppress(TimeoutError, HttpProcessingError):
            if not self.content.is_eof():
                async with asyncio.timeout(_LINGER_SECONDS):
                    while await self.content.readany():
                        pass


class Clients:
    """Call it to make a connection's protocol."""

    def __init__(
        self, handle: Callable[[Client], Awaitable[None]], closing: Callable[[], bool], timeout: float
    ) -> None:
        self.handle, self.closing = handle, closing
        self.open: set[Client] = set()
        self._timeout = timeout

    def __call__(self) -> Client:
        return Client(self)

    def unsent(self) -> bool:
        return any(client.transport.get_write_buffer_size() for client in self.open)

    def sweep(self, now: float) -> None:
        """A client is idle until its next request's headers are complete, so this ends slow senders too."""
        for client in [client for client in self.open if now - client.idle_since > self._timeout]:
            client.transport.abort()

    async def close(self) -> None:
        tasks = [client.task for client in self.open]
        for client in list(self.open):
            client.break_off()
        await asyncio.gather(*tasks, return_exceptions=True)
