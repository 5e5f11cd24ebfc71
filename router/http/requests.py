"""Bytes from a client, cut into requests by llhttp.

Only HTTP/1.0 and 1.1 are read, with a body framed by one length or by plain chunking. Every request goes
on under a length of the router's own, so nothing of a client's framing reaches a pod.
"""

from collections import deque
from typing import Final

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from msgspec import Struct

from router.http.headers import Headers, header_lines
from router.http.memory import Body, Memory
from router.refusals import Outcome, Refusal

_LONGEST_LINE: Final = 32_768
_MOST_HEADERS: Final = 128
# The parser cannot be paused, so it is fed this much at a time, which bounds what is pipelined ahead.
_SLICE_BYTES: Final = 4096
# A head is in memory as it was read and as it is sent on, and each header is several objects.
_HEAD_COPIES: Final = 2
_HEADER_OVERHEAD_BYTES: Final = 256


class Request(Struct, gc=False):
    method: str
    target: bytes
    headers: Headers
    body: Body
    modern: bool
    """Whether it is HTTP/1.1."""
    keep_alive: bool
    complete: bool = False


class RequestReader:
    def __init__(self, memory: Memory) -> None:
        self.requests: deque[Request] = deque()
        """Those whose heads are complete. The caller removes each when it has been answered."""
        self.unparsed = b""
        self.broken = False
        self._memory = memory
        self._parser = HttpRequestParser(self)
        self._reading: Request | None = None
        self._target = b""
        self._fields: list[tuple[bytes, bytes]] = []
        self._head_bytes = self._unreported_bytes = self._body_left = 0

    @property
    def held_bytes(self) -> int:
        """What is in memory and belongs to no request yet."""
        return len(self.unparsed) + self._head_bytes + self._unreported_bytes

    def feed(self, data: bytes) -> None:
        """Reads up to the head of a request that has to wait its turn, and keeps the rest."""
        data, start = self.unparsed + data, 0
        while start < len(data) and len(self.requests) < 2 and not self.broken:
            piece = memoryview(data)[start : start + _SLICE_BYTES + self._body_left]
            self._unreported_bytes += len(piece)
            try:
                self._parser.feed_data(piece)
                start += len(piece)
                if self._unreported_bytes > _LONGEST_LINE + _SLICE_BYTES:
                    self._break()
            except HttpParserUpgrade as offer:
                data, start = self._without_upgrade() + data[start + offer.args[0] :], 0
            except HttpParserError:
                self._break()
        self.unparsed = b"" if self.broken else data[start:]

    def close(self) -> None:
        """Let go of everything. The parser refers back here, and the cycle collector runs seldom."""
        self._break()
        while self.requests:
            self.requests.pop().body.release()
        vars(self).pop("_parser", None)

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        """Trailers come here too, and are dropped at the message's end."""
        self._fields.append((name, value))
        self._unreported_bytes, size = 0, len(name) + len(value)
        self._head_bytes += _HEAD_COPIES * size + _HEADER_OVERHEAD_BYTES
        if size > _LONGEST_LINE or len(self._fields) > _MOST_HEADERS:
            raise ValueError("the headers are too large")

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, Headers(self._fields)
        method, version = parser.get_method().decode(), parser.get_http_version()
        modern, codings = version == "1.1", headers.all(b"transfer-encoding")
        if not (modern or version == "1.0") or method == "CONNECT" or len(self._target) > _LONGEST_LINE:
            raise ValueError("not a request that can be passed on")
        if codings and not (modern and codings == [b"chunked"]):
            raise ValueError("another server might frame this body otherwise")
        if parser.should_upgrade():
            return
        self._body_left = int(headers.get(b"content-length") or 0)
        head_bytes = self._head_bytes + _HEAD_COPIES * len(self._target)
        body = Body(self._memory, headers, head_bytes, self._body_left)
        self._reading = Request(method, self._target, headers, body, modern, parser.should_keep_alive())
        self.requests.append(self._reading)
        self._start_head()

    def on_body(self, chunk: bytes) -> None:
        assert self._reading is not None
        self._reading.body.add(chunk)
        self._unreported_bytes = 0
        if self._body_left:
            self._body_left -= len(chunk)

    def on_message_complete(self) -> None:
        if self._reading:
            self._reading.complete, self._reading = True, None
            self._start_head()

    def _start_head(self) -> None:
        self._target, self._fields = b"", []
        self._head_bytes = self._unreported_bytes = 0

    def _without_upgrade(self) -> bytes:
        """The parser skips the body of a request that offers another protocol, so its head is read again."""
        parser, self._parser = self._parser, HttpRequestParser(self)
        line = b"%b %b HTTP/%b" % (parser.get_method(), self._target, parser.get_http_version().encode())
        fields = [field for field in self._fields if field[0].lower().strip() != b"upgrade"]
        self._start_head()
        return b"%b\r\n%b\r\n" % (line, header_lines(fields, {}))

    def _break(self) -> None:
        if self._reading:
            self._reading.body.refuse(Refusal(400, Outcome.REJECTED, "The request body's framing is broken."))
        self.broken, self.unparsed, self._reading = True, b"", None
        self._start_head()
