"""One try at a request: the pod's reply on its way to the client, byte for byte.

The reply is held back until its first byte of substance, since until then the request can be retried.
From there on each chunk is written as it is read, and the pod is read no faster than the client reads.
"""

import asyncio
import errno
from typing import Final

from router.config import MIB
from router.http.clients import Client
from router.http.headers import header_lines
from router.http.memory import Hold
from router.http.upstream import BrokenReply, Connection, ReplyHead
from router.pool.pod import Pod
from router.pool.visits import Fault
from router.refusals import Outcome, Refusal
from router.request.comments import Comments
from router.request.exchange import Exchange, State
from router.request.routes import STEERING_HEADERS
from router.request.watchdog import Watch, Watchdog

_WHOLE_REPLY_BYTES: Final = MIB
"""A reply that says it is shorter than this, or an error, is held until it is complete, if there is room."""
_REQUEST_ID: Final = b"x-request-id"
_REPLACED: Final = (*STEERING_HEADERS, _REQUEST_ID)


class Attempt:
    def __init__(self, client: Client, exchange: Exchange, pod: Pod) -> None:
        self.held = b""
        """An error reply, which the client gets if no retry does better."""
        self._client, self._exchange, self._pod = client, exchange, pod
        self._head: ReplyHead | None = None
        self._comments: Comments | None = None
        self._pieces: list[bytes] = []
        self._hold = Hold(exchange.core.memory)
        self._ended = self._broken = False

    async def run(self, target: bytes, watchdog: Watchdog, fresh: bool) -> None:
        """Returns with the exchange answered or failed."""
        exchange, pod = self._exchange, self._pod
        try:
            self._connection = (None if fresh else pod.connections.reuse()) or await pod.connections.connect()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise Refusal(503, Outcome.NO_POD, "The router is out of file descriptors.") from None
            return exchange.fail(Fault.UNREACHABLE)
        reused = self._connection.used
        try:
            with Watch(watchdog, exchange, pod, self._client) as self._watch:
                await self._relay(self._connection, target)
        except TimeoutError:
            exchange.fail(Fault.SILENT)
        except BrokenReply:
            # The pod may just have closed an idle connection. If not, a new one will fail too.
            exchange.fail(Fault.STALE if reused and not self._head else Fault.BROKEN)
        finally:
            self._connection.abandon(self)
            self._hold.release()
        return None

    def on_head(self, head: ReplyHead) -> None:
        exchange, self._head = self._exchange, head
        exchange.take_head(head.status, head.headers.get(b"content-type"))
        if exchange.reply and exchange.reply.streamed:
            self._comments = Comments()
        elif self._client.begun and exchange.reply:
            self.on_break()

    def on_body(self, chunk: bytes, last: bool) -> None:
        if self._ended:
            return
        exchange, client = self._exchange, self._client
        if self._comments:
            comments, chunk = self._comments.split(chunk, last)
            if comments and not self._pieces and (client.begun or not last):
                self.write(comments, False)
            elif comments:
                self._pieces.append(comments)
        if chunk:
            self._watch.progress += 1
            exchange.feed(chunk)
        if last:
            self._end(chunk)
        elif exchange.state is State.RELAYING:
            if chunk:
                client.write(chunk)
        elif chunk and not self._keeps(chunk):
            exchange.commit()
            self.write(b"".join([*self._pieces, chunk]), False)
            self._pieces.clear()
            self._hold.release()
        if client.behind and not last:
            self._connection.transport.pause_reading()
            self._wake()

    def on_break(self) -> None:
        self._broken = self._ended = True
        self._wake()

    async def _relay(self, connection: Connection, target: bytes) -> None:
        exchange, pod, request = self._exchange, self._pod, self._client.request
        added = exchange.pod_headers()
        replaced = (*exchange.withheld, _REQUEST_ID, *[name.lower().encode() for name in added])
        head = b"%b %b%b HTTP/1.1\r\nHost: %b\r\nContent-Length: %d\r\n%b\r\n" % (
            request.method.encode(),
            pod.path_prefix,
            target,
            pod.authority,
            len(exchange.body),
            header_lines(request.headers.passed_on(replaced), added),
        )
        connection.send(head, exchange.body, self)
        while not self._ended:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
            if not self._ended:
                await self._client.catch_up()
                if not connection.transport.is_closing():
                    connection.transport.resume_reading()
        if self._broken:
            raise BrokenReply

    def _keeps(self, chunk: bytes) -> bool:
        assert self._head is not None
        length, size = self._head.length, self._hold.size + len(chunk)
        short = length is not None and length < _WHOLE_REPLY_BYTES
        if (short or self._exchange.status >= 400) and size < _WHOLE_REPLY_BYTES and self._hold.resize(size):
            self._pieces.append(chunk)
            return True
        return False

    def _end(self, chunk: bytes) -> None:
        exchange, reply = self._exchange, self._exchange.reply
        assert self._head is not None
        if not self._head.framed and reply and reply.streamed and not reply.ended:
            # Only the connection's end marks the stream's, and that came too soon.
            return self.on_break()
        if self._pieces:
            chunk, self._pieces = b"".join([*self._pieces, chunk]), []
        if exchange.status < 300:
            exchange.commit()
        # Released before the client can see the end, so that its next turn finds the ledger up to date.
        exchange.complete()
        if exchange.state is State.FAILED:
            self.held = chunk
        else:
            self.write(chunk, True)
        self._ended = True
        return self._wake()

    def write(self, chunk: bytes, last: bool) -> None:
        client, head = self._client, self._head
        assert head is not None
        if client.begun:
            return client.end(chunk) if last else client.write(chunk)
        headers = header_lines(head.headers.passed_on(_REPLACED), self._exchange.client_headers())
        # Another pod may have to go on with a stream, so its length is not passed on.
        length = len(chunk) if last else None if self._comments else head.length
        return client.begin(head.status, head.reason, headers, chunk, length)

    def _wake(self) -> None:
        if not self._waiter.done():
            self._waiter.set_result(None)
