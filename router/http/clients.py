"""Clients' connections. Each has one task, which answers its requests in order and is cancelled when the
client hangs up.

Whenever a connection waits on its client (for a request, a body, or room to write) it has a deadline, and
is among the first to go if connections or memory run short.
"""

import asyncio
import contextlib
import errno
import socket
import ssl
import struct
from collections.abc import Awaitable, Callable, Mapping
from http.client import responses as reasons
from time import monotonic
from typing import Final, cast

from router.config import MIB, Config
from router.http.headers import header_lines
from router.http.memory import Hold, Memory, no_room, tls_bytes
from router.http.requests import Request, RequestReader
from router.refusals import Outcome, Refusal

_LINGER_SECONDS: Final = 10.0
_RESET: Final = struct.pack("ii", 1, 0)
# An upload must advance this far in each --client-timeout, so that a trickle cannot hold memory for ever.
_UPLOAD_STEP: Final = 65_536
_UNCOUNTED_WRITE_BYTES: Final = 4096
# A client that does not read also fills the kernel's buffers, on its own socket and on the pod's.
_KERNEL_BYTES: Final = 256 << 10
# A reply under way is worth more than a new request, so replies may take this much past the limit.
_REPLY_OVERDRAFT: Final = 64 * MIB
_ACCEPTS_PER_PASS: Final = 64
_OUT_OF_FILES_SECONDS: Final = 0.1
_NOT_HTTP: Final = Refusal(
    400, Outcome.REJECTED, "The request is not valid HTTP/1.1, or its headers are too large."
)


class Client(asyncio.Protocol):
    request: Request
    """The one being answered."""

    def __init__(self, clients: "Clients", accepted: socket.socket, address: str) -> None:
        self.address = address
        self.begun = False
        """Whether the reply's head has been written."""
        self.behind = False
        """Whether the client has stopped taking what is written to it."""
        self.timed_out = False
        self._clients, self._config = clients, clients.config
        self._reader, self._hold = RequestReader(clients.memory), Hold(clients.memory)
        self._waiter: asyncio.Future[None] | None = None
        self._keep = self._chunked = self._unframed = self._paused = self._uploading = False
        self._unsent_bytes = self._largest_record = 0
        self._transport: asyncio.Transport | None = None
        self.task = asyncio.create_task(self._serve(accepted))
        clients.open.add(self)
        self._expect(self._config.client_timeout)

    async def read_body(self) -> bytes:
        request, body = self.request, self.request.body
        if not request.complete and not body.refusal:
            if request.modern and request.headers.get(b"expect").lower() == "100-continue":
                self._send(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._uploading, steps = True, -1
            body.stall(lambda: self._stop_upload(no_room()))
            while not request.complete and not body.refusal:
                if steps < (steps := body.length // _UPLOAD_STEP):
                    self._expect(self._config.client_timeout)
                await self._changed()
            self._uploading = False
            self._expect_nothing()
        return body.take()

    def begin(self, status: int, reason: bytes, headers: bytes, body: bytes, length: int | None) -> None:
        """Write a reply's head and the start of its body."""
        request, self.begun = self.request, True
        self._keep = request.modern and request.complete and request.keep_alive and not self._clients.closing
        self._chunked = length is None and request.modern
        self._unframed = length is None and not request.modern
        if self._chunked:
            framing, body = b"Transfer-Encoding: chunked\r\n", body and b"%x\r\n%b\r\n" % (len(body), body)
        else:
            framing = b"" if length is None or status in (204, 304) else b"Content-Length: %d\r\n" % length
        framing += b"" if self._keep else b"Connection: close\r\n"
        self._send(b"HTTP/1.1 %d %b\r\n%b%b\r\n%b" % (status, reason, framing, headers, body))

    def write(self, chunk: bytes) -> None:
        self._send(b"%x\r\n%b\r\n" % (len(chunk), chunk) if self._chunked else chunk)

    def end(self, chunk: bytes) -> None:
        if self._chunked:
            chunk = b"%x\r\n%b\r\n0\r\n\r\n" % (len(chunk), chunk) if chunk else b"0\r\n\r\n"
        self._send(chunk)

    def reply(self, status: int, headers: Mapping[str, str], body: bytes = b"") -> None:
        """A whole reply of the router's own."""
        reason, sent = reasons.get(status, "Error").encode(), b"" if self.request.method == "HEAD" else body
        self.begin(status, reason, header_lines((), headers), sent, len(body))

    def break_off(self) -> None:
        """Drop the connection, so that the client cannot take a part of the reply for the whole."""
        if (transport := self._transport) is None:
            self.task.cancel()
        else:
            if self._unframed and not transport.is_closing():
                transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
            transport.abort()
        self._keep = False
        self._let_go()

    def close_if_idle(self) -> None:
        if self._reader.requests:
            return
        if self._transport:
            self._transport.close()
        else:
            # A task that is cancelled before its first step never runs its clean-up.
            asyncio.get_running_loop().call_soon(self.task.cancel)

    async def catch_up(self) -> None:
        while self.behind:
            await self._changed()

    def expire(self) -> None:
        if self._uploading:
            message = "The request body stopped arriving (--client-timeout)."
            self._stop_upload(Refusal(408, Outcome.TIMEOUT, message))
        else:
            self.timed_out = True
            self.break_off()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_UNCOUNTED_WRITE_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        self._let_go()
        self.task.cancel()

    def data_received(self, data: bytes) -> None:
        reader = self._reader
        reader.feed(data)
        if len(reader.requests) > 1 and not self._paused and self._transport:
            self._paused = True
            self._transport.pause_reading()
        if self._clients.tls:
            self._largest_record = max(self._largest_record, len(data))
        self._account()
        self._wake()

    def pause_writing(self) -> None:
        self.behind = True
        self._expect(self._config.idle_timeout)

    def resume_writing(self) -> None:
        self.behind, self._unsent_bytes = False, 0
        if self._reader.requests:
            self._expect_nothing()
        self._account()
        self._wake()

    async def _serve(self, accepted: socket.socket) -> None:
        reader, clients, loop = self._reader, self._clients, asyncio.get_running_loop()
        try:
            self._account()
            with contextlib.suppress(OSError):
                await loop.connect_accepted_socket(lambda: self, accepted, ssl=clients.tls)
            while self._transport:
                while not reader.requests and not reader.broken:
                    await self._changed()
                if not reader.requests:
                    return self._send(clients.last_words(_NOT_HTTP))
                self._expect_nothing()
                self.request, self.begun, self._keep, self._unframed = reader.requests[0], False, False, False
                await clients.handle(self)
                self.request.body.release()
                await self.catch_up()
                if not self._keep:
                    return await self._linger()
                del self.request
                reader.requests.popleft()
                self._expect(self._config.client_timeout)
                if self._paused:
                    await self._read_on(self._transport)
        finally:
            reader.close()
            self._transport.close() if self._transport else self._let_go()

    async def _read_on(self, transport: asyncio.Transport) -> None:
        """Pipelined requests are read a few at a time, and other clients get the loop in between."""
        if len(self._reader.requests) < 2:
            await asyncio.sleep(0)
            self.data_received(b"")
            if len(self._reader.requests) < 2 and not transport.is_closing():
                self._paused = False
                transport.resume_reading()

    async def _linger(self) -> None:
        """Closing on unread bytes resets the connection, and the client would lose the reply."""
        self._expect(_LINGER_SECONDS)
        while not self.request.complete and not self._reader.broken:
            await self._changed()

    def _send(self, data: bytes) -> None:
        if self._transport is None or self._transport.is_closing():
            return
        self._transport.write(data)
        if self.behind:
            self._unsent_bytes = (self._unsent_bytes or _KERNEL_BYTES) + len(data)
            self._account(_REPLY_OVERDRAFT)
        if self._clients.tls and len(data) > self._largest_record:
            self._largest_record = len(data)
            self._account(_REPLY_OVERDRAFT)

    def _account(self, overdraft: int = 0) -> None:
        hold = self._hold
        size = self._reader.held_bytes + self._unsent_bytes
        size += tls_bytes(self._largest_record) if self._clients.tls else 0
        if size == hold.size or self not in self._clients.open:
            return
        if not hold.resize(size, overdraft):
            self.break_off()
        elif self in self._clients.deadlines:
            hold.stall(self.break_off)

    def _expect(self, seconds: float) -> None:
        deadlines = self._clients.deadlines
        deadlines.pop(self, None)
        if self in self._clients.open:
            deadlines[self] = monotonic() + seconds
        if self._hold.size:
            self._hold.stall(self.break_off)

    def _expect_nothing(self) -> None:
        self._clients.deadlines.pop(self, None)
        self._hold.resume()

    def _let_go(self) -> None:
        self._clients.open.discard(self)
        self._expect_nothing()
        self._hold.release()

    def _stop_upload(self, refusal: Refusal) -> None:
        self.request.body.refuse(refusal)
        self._wake()

    def _changed(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Clients:
    def __init__(
        self,
        config: Config,
        memory: Memory,
        handle: Callable[[Client], Awaitable[None]],
        describe: Callable[[Refusal], bytes],
    ) -> None:
        self.config, self.memory, self.handle = config, memory, handle
        self.tls: ssl.SSLContext | None = None
        self.closing = False
        """Whether each reply closes its connection."""
        self.open: set[Client] = set()
        self.deadlines: dict[Client, float] = {}
        """Of those that wait on their clients, the longest silent first."""
        self._describe = describe
        self._listener: socket.socket | None = None

    def listen(self, listener: socket.socket) -> None:
        """The event loop does not do the accepting, so that a TLS handshake counts as a connection."""
        self._listener = listener
        listener.setblocking(False)
        # Left alone, the kernel takes megabytes for a client that does not read.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _KERNEL_BYTES // 2)
        asyncio.get_running_loop().add_reader(listener.fileno(), self._accept, listener)

    def stop_listening(self) -> None:
        if listener := self._listener:
            asyncio.get_running_loop().remove_reader(listener.fileno())
            self._listener = None
            listener.close()

    def last_words(self, refusal: Refusal) -> bytes:
        """The reply on a connection from which no request is read."""
        status, body = refusal.status, self._describe(refusal)
        headers = header_lines(
            (), refusal.headers | {"Connection": "close", "Content-Length": str(len(body))}
        )
        return b"HTTP/1.1 %d %b\r\n%b\r\n%b" % (status, reasons[status].encode(), headers, body)

    def sweep(self, now: float) -> None:
        for client in [client for client, deadline in self.deadlines.items() if deadline < now]:
            client.expire()

    async def close(self) -> None:
        self.stop_listening()
        tasks = [client.task for client in self.open]
        for client in list(self.open):
            client.break_off()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_ACCEPTS_PER_PASS):
            try:
                accepted, (address, *_) = listener.accept()
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE) and not self._drop_most_silent():
                    loop = asyncio.get_running_loop()
                    loop.remove_reader(listener.fileno())
                    loop.call_later(
                        _OUT_OF_FILES_SECONDS, lambda: self.listen(listener) if self._listener else None
                    )
                return
            if len(self.open) < self.config.max_connections or self._drop_most_silent():
                Client(self, accepted, address)
                continue
            with accepted, contextlib.suppress(OSError):
                accepted.send(b"" if self.tls else self.last_words(too_many_connections()))

    def _drop_most_silent(self) -> bool:
        if silent := next(iter(self.deadlines), None):
            silent.break_off()
        return silent is not None


def too_many_connections() -> Refusal:
    message = "The router has as many open requests as it may (--max-connections)."
    return Refusal(429, Outcome.BUFFER_FULL, message)
