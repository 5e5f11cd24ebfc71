"""One try at a request: the pod's reply on its way to the client, byte for byte.

The reply's head is held back until its first body byte, since until then the request can be retried.
From there on each chunk is written as it is read, and the pod is read no faster than the client reads.
"""

import asyncio
import socket
import struct
from typing import Any, Final

from aiohttp import web
from aiohttp.http import HttpVersion11, RawRequestMessage, RawResponseMessage

from router.config import MIB
from router.exchange import Exchange
from router.pod import Pod
from router.upstream import BrokenReply, Link
from router.watchdog import Watch
from router.wire import header_lines
from scorer.engine import Engine
from scorer.prompt import Api

_RETRIED_STATUSES: Final = frozenset({429, 500, 502, 503, 504})
_WHOLE_REPLY_BYTES: Final = MIB
"""A reply that says it is shorter than this, or an error, is held until it is complete."""
# A Responses stream sends its first events before the prefill.
_MOVABLE: Final = frozenset({Api.CHAT, Api.COMPLETIONS, Api.MESSAGES})
_RESET_ON_CLOSE: Final = struct.pack("ii", 1, 0)


class _Written(web.StreamResponse):
    """Tells aiohttp that the reply has been written already, and whether to keep the connection."""

    def __init__(self, keep_alive: bool) -> None:
        super().__init__()
        self._keep_alive = keep_alive

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


_KEEP: Final = _Written(True)
CLOSE: Final = _Written(False)


class Attempt:
    __slots__ = (
        "_broken",
        "_chunked",
        "_client",
        "_ended",
        "_exchange",
        "_held",
        "_holding",
        "_length",
        "_link",
        "_protocol",
        "_request",
        "_ticket",
        "_waiter",
        "_watch",
        "head",
        "recalled",
        "response",
    )

    def __init__(self, request: web.BaseRequest, exchange: Exchange, link: Link, watch: Watch) -> None:
        self.head: RawResponseMessage | None = None
        self.response = _KEEP
        self.recalled = False
        self._ticket = exchange.tickets[-1]
        self._request, self._exchange, self._link, self._watch = request, exchange, link, watch
        self._protocol = request.protocol
        self._client: Any = request.transport
        self._held = bytearray()
        self._length: str | None = None
        self._holding = self._chunked = self._ended = self._broken = False
        self._waiter: asyncio.Future[None] | None = None

    async def run(self, pod: Pod, message: RawRequestMessage) -> bool:
        """True if the client has the reply. False after a recall, or an error that was held back."""
        exchange, link = self._exchange, self._link
        loop = asyncio.get_running_loop()
        head = b"%b %b%b HTTP/1.1\r\nHost: %b\r\nContent-Length: %d\r\n%b\r\n\r\n" % (
            message.method.encode(),
            pod.path_prefix,
            message.path.encode(errors="surrogateescape"),
            pod.authority,
            len(exchange.body),
            header_lines(message, exchange.pod_headers()),
        )
        try:
            link.send(head, exchange.body, self)
            if len(exchange.tickets) == 1 and exchange.route.api in _MOVABLE:
                exchange.core.dispatcher.allow_recall(self._ticket, self._recall)
            while not self._ended:
                self._waiter = loop.create_future()
                await self._waiter
                if not self._ended:
                    # The client is behind, and the pod is not being read.
                    await self._request.writer.drain()
                    if not link.transport.is_closing():
                        link.transport.resume_reading()
            if self._broken:
                raise BrokenReply
        finally:
            link.abandon(self)
            self._stay()
        return exchange.relaying

    def write_held(self) -> None:
        """No retry did better, so the client gets the pod's own error."""
        self._begin(bytes(self._held), True)

    def on_head(self, head: RawResponseMessage) -> None:
        self.head = head
        if head.code >= 300:
            self._stay()
        self._length = length = head.headers.get("Content-Length")
        short = length is not None and length.isdecimal() and int(length) < _WHOLE_REPLY_BYTES
        self._holding = short or head.code in _RETRIED_STATUSES
        self._exchange.answered(head.code, head.headers.get("Content-Type", ""))

    def on_body(self, chunk: bytes, last: bool) -> None:
        exchange = self._exchange
        self._watch.progress += 1
        if self._ticket.movable:
            self._stay()
        exchange.feed(chunk)
        if last:
            self._end(chunk)
        elif exchange.relaying:
            if not self._client.is_closing():
                self._client.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if self._chunked else chunk)
        elif (self._holding or exchange.status >= 500) and len(self._held) < _WHOLE_REPLY_BYTES:
            self._held += chunk
        else:
            self._watch.patience = exchange.core.config.idle_timeout
            self._begin(bytes(self._held) + chunk, False)
        if self._protocol.writing_paused and not last:
            self._link.transport.pause_reading()
            self._wake()

    def on_break(self) -> None:
        self._stay()
        self._broken = self._ended = True
        self._wake()

    def break_off(self) -> None:
        """Drop the connection, so that the client cannot take a part of the reply for the whole."""
        if self._client.is_closing():
            return
        if not self._chunked and self._length is None:
            self._client.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE
            )
        self._client.abort()

    def _stay(self) -> None:
        if self._ticket.movable:
            self._exchange.core.dispatcher.forbid_recall(self._ticket)

    def _recall(self, engine: Engine) -> None:
        """The request is still queued in its pod, and another can start it now."""
        self._stay()
        self._link.abandon(self)
        self._exchange.moved(engine)
        self.recalled = self._ended = True
        self._wake()

    def _end(self, chunk: bytes) -> None:
        exchange, reply = self._exchange, self._exchange.reply
        assert self.head is not None
        if self._length is None and not self.head.chunked and reply and reply.streamed and not reply.ended:
            return self.on_break()
        self._ended = True
        if not exchange.relaying and (exchange.status in _RETRIED_STATUSES or exchange.misdirected):
            self._held += chunk
            return self._wake()
        # Released before the client can see the end, so that its next turn finds the ledger up to date.
        exchange.completed()
        if not exchange.relaying:
            self._begin(bytes(self._held) + chunk if self._held else chunk, True)
        elif not self._client.is_closing():
            if self._chunked:
                chunk = b"%x\r\n%b\r\n0\r\n\r\n" % (len(chunk), chunk) if chunk else b"0\r\n\r\n"
            self._client.write(chunk)
        return self._wake()

    def _begin(self, body: bytes, whole: bool) -> None:
        exchange, request, head = self._exchange, self._request, self.head
        assert head is not None
        exchange.committed()
        exchange.relaying = True
        self._held = bytearray()
        modern = request.version >= HttpVersion11
        if whole:
            framing = b"Content-Length: %d\r\n" % len(body)
        elif self._length is not None:
            framing = b"Content-Length: %b\r\n" % self._length.encode()
        elif modern:
            framing, self._chunked = b"Transfer-Encoding: chunked\r\n", True
            body = b"%x\r\n%b\r\n" % (len(body), body)
        else:
            framing = b""
        if not modern or not request.keep_alive or exchange.core.draining:
            framing += b"Connection: close\r\n"
            self.response = CLOSE
        if not self._client.is_closing():
            reason = head.reason.encode(errors="surrogateescape")
            headers = header_lines(head, exchange.client_headers())
            self._client.write(
                b"HTTP/1.1 %d %b\r\n%b%b\r\n\r\n%b" % (head.code, reason, framing, headers, body)
            )

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
