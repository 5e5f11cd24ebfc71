"""Connections that carry clients' requests to pods.

They sit directly on aiohttp's response parser and hand a reply on as it is read. A ClientSession would
add work to every request, and wake a task for every chunk.
"""

import asyncio
import ssl
from functools import cached_property
from time import monotonic
from typing import Any, Final, Protocol, cast

from aiohttp import StreamReader
from aiohttp.http import HttpProcessingError, HttpResponseParser, RawResponseMessage

from router.pod import Pod

# vLLM closes a connection that has been idle for 5 s.
KEEPALIVE_SECONDS: Final = 4.0
# The parser's buffer is emptied after every read, so it never has to ask for a pause.
_NO_LIMIT: Final = 1 << 29


class BrokenReply(ConnectionError):
    """The pod closed the connection early, or did not speak HTTP."""


class Receiver(Protocol):
    def on_head(self, head: RawResponseMessage) -> None: ...
    def on_body(self, chunk: bytes, last: bool) -> None: ...
    def on_break(self) -> None: ...


class Link(asyncio.Protocol):
    """One connection. It goes back to `idle` only after a whole reply with nothing behind it."""

    __slots__ = ("_content", "_idle", "_parser", "_receiver", "_reusable", "transport", "used")
    transport: asyncio.Transport

    def __init__(self, idle: dict["Link", float]) -> None:
        self.used = False
        self._idle = idle
        self._receiver: Receiver | None = None
        self._content: StreamReader | None = None
        self._reusable = False
        self._parser = HttpResponseParser(
            cast(Any, self), asyncio.get_running_loop(), _NO_LIMIT, read_until_eof=True, auto_decompress=False
        )

    def send(self, head: bytes, body: bytes, receiver: Receiver) -> None:
        if self.transport.is_closing():
            raise BrokenReply
        self._receiver = receiver
        self.transport.writelines((head, body))

    def abandon(self, receiver: Receiver) -> None:
        """Drop the connection if it is still carrying this receiver's reply. The pod then stops work."""
        if self._receiver is receiver:
            self._receiver = None
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        receiver = self._receiver
        try:
            if receiver is None:
                raise BrokenReply
            for head, content in self._parser.feed_data(data)[0]:
                if self._content is not None:
                    self._reusable = False
                elif head.code >= 200:
                    self._content, self._reusable = content, not head.should_close
                    receiver.on_head(head)
                elif head.upgrade:
                    raise BrokenReply
            if self._content is not None:
                self._deliver(receiver, self._content)
        except (HttpProcessingError, BrokenReply):
            self.transport.abort()
            self._break()

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle.pop(self, None)
        if self._receiver and self._content is not None and exc is None:
            # A reply with neither a length nor chunks ends with its connection.
            try:
                self._parser.feed_eof()
                self._reusable = False
                self._deliver(self._receiver, self._content)
            except HttpProcessingError:
                pass
        self._break()
        del self._parser

    def resume_reading(self, resume_parser: bool = True) -> None:
        """The parser's buffer calls this whenever it is emptied."""

    def _deliver(self, receiver: Receiver, content: StreamReader) -> None:
        chunk = content.read_nowait()
        if content.is_eof():
            self._receiver = self._content = None
            # A pod may answer before it has read the whole request.
            if self._reusable and not self.transport.get_write_buffer_size():
                self.used = True
                self._idle[self] = monotonic()
            else:
                self.transport.abort()
            receiver.on_body(chunk, True)
        elif chunk:
            receiver.on_body(chunk, False)

    def _break(self) -> None:
        self._idle.pop(self, None)
        receiver, self._receiver = self._receiver, None
        if receiver:
            receiver.on_break()


class Links:
    """There is no limit on their number, so no request ever queues for one."""

    def __init__(self, connect_timeout: float) -> None:
        self._connect_timeout = connect_timeout
        self._idle: dict[Pod, dict[Link, float]] = {}
        """Oldest first, each with the time at which it fell idle."""

    def reuse(self, pod: Pod) -> Link | None:
        idle = self._idle.get(pod)
        return idle.popitem()[0] if idle else None

    async def connect(self, pod: Pod) -> Link:
        idle, url = self._idle.setdefault(pod, {}), pod.url
        assert url.raw_host is not None and url.port is not None
        async with asyncio.timeout(self._connect_timeout):
            _, link = await asyncio.get_running_loop().create_connection(
                lambda: Link(idle), url.raw_host, url.port, ssl=self._tls if url.scheme == "https" else None
            )
        return link

    def sweep(self, now: float) -> None:
        """Close connections before their pods would."""
        for pod, idle in list(self._idle.items()):
            for link in [link for link, since in idle.items() if now - since > KEEPALIVE_SECONDS]:
                del idle[link]
                link.transport.abort()
            if not idle and not pod.engines and not pod.attempts:
                del self._idle[pod]

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()
