"""The gateway front: one ext_proc stream is one request's `Exchange`.

The answer to the request's headers is held back until the body is complete and a pod is chosen. A stream
that ended cleanly before that answer would let Envoy go on with the client's own headers, so every path
answers, or fails the stream. A client that hangs up shows only as the end of the stream.
"""

import asyncio
import re
from collections.abc import Awaitable
from typing import Any, Final

import grpc

from router.gateway import protocol
from router.http.clients import too_many_connections
from router.http.headers import Headers
from router.http.memory import Body
from router.pool.pod import Pod
from router.pool.visits import Fault
from router.refusals import Outcome, Refusal
from router.request.comments import Comments
from router.request.core import Core
from router.request.errors import error_body
from router.request.exchange import Exchange, State
from router.request.routes import Route

Stream = grpc.aio.ServicerContext[Any, bytes]

# Some gateways refuse a message over 64 KiB.
_PIECE_BYTES: Final = 62_000
# A gateway rewrites the path only after it has asked the picker, so a route's own prefix is still there.
_PREFIX_SEGMENT: Final = re.compile(r"/[\w~-][\w.~-]*(?=/)", re.ASCII)
_MOST_PREFIX_SEGMENTS: Final = 8
_JSON: Final = {"Content-Type": "application/json"}


class _Left(Exception):
    """The gateway has given up on the request."""


class Picker:
    def __init__(self, core: Core) -> None:
        self.corrections = 0
        self._core = core

    async def process(self, _: object, stream: Stream) -> None:
        first = await stream.read()
        if first is grpc.aio.EOF:
            return
        if first.WhichOneof("kind") != "request_headers":
            await stream.abort(grpc.StatusCode.FAILED_PRECONDITION, "request_header_mode must be SEND")
        headers = protocol.headers_of(first.request_headers)
        core, path = self._core, headers.get(b":path").partition("?")[0]
        if path.removeprefix(core.config.path_prefix) == "/health":
            await stream.write(protocol.immediate(core.health_status, {}, b"", "health"))
            return
        length = headers.get(b"content-length")
        own = Headers([each for each in headers.fields if each[0][:1] != b":"])
        declared = int(length[:20]) if length.isdecimal() else 0
        exchange = Exchange(core, Body(core.memory, own, 2 * first.ByteSize(), declared, via_gateway=True))
        try:
            if headers.get(b"origin"):
                await exchange.learn_cors()
            exchange.identify(headers.get(b":method"))
            if not path and (exchange.caller.account.keyed or exchange.caller.account.cache_salt):
                raise Refusal(
                    500, Outcome.REJECTED, "Tenants' keys and salts need a gateway that sends the path."
                )
            # NGINX's gateway sends neither path nor method, so the body has to tell.
            route, path = self._route_behind_prefix(headers.get(b":method"), path) if path else (None, "")
            if not protocol.is_full_duplex(first):
                raise Refusal(
                    500, Outcome.REJECTED, "The gateway must send both bodies as FULL_DUPLEX_STREAMED."
                )
            if core.open_requests > core.config.max_connections:
                raise too_many_connections()
            if route and route.lists_models:
                status, body = await exchange.list_models(route)
                added = _JSON | exchange.client_headers(own_reply=True)
                await stream.write(protocol.immediate(status, added, body, "models"))
            else:
                await self._relay(stream, exchange, await self._send_on(stream, exchange, route, path, first))
        except Refusal as refusal:
            added, body = exchange.refuse(refusal), error_body(refusal, path)
            await stream.write(protocol.immediate(refusal.status, added, body, refusal.outcome))
        except _Left:
            await stream.abort(grpc.StatusCode.CANCELLED, "the request ended before it had a pod")
        finally:
            if exchange.state is State.RELAYING and not (exchange.reply and exchange.reply.ended):
                exchange.fail(Fault.UNSEEN)
            exchange.close()

    async def _send_on(
        self, stream: Stream, exchange: Exchange, route: Route | None, path: str, message: Any
    ) -> Any:
        """Take the request and give it back with its destination. Returns the message that follows."""
        subset, held = protocol.subset_of(message), exchange.held
        # NGINX's gateway closes its side as soon as it has asked. From Envoy, that means a client has left.
        may_only_ask = not protocol.states_modes(message)
        bodiless = ended = message.request_headers.end_of_stream
        trailers = False
        held.stall(held.refuse)
        while not ended and not held.refusal:
            message = await stream.read()
            kind = None if message is grpc.aio.EOF else message.WhichOneof("kind")
            if kind not in ("request_body", "request_trailers"):
                raise _Left
            held.add(message.request_body.body)
            trailers = kind == "request_trailers"
            ended = trailers or message.request_body.end_of_stream
            subset = protocol.subset_of(message) if subset is None else subset
        del message
        await exchange.read(route, path, held.take())
        if subset is not None:
            exchange.placement.allowed = lambda pod: pod.name in subset or pod.url.host in subset

        following = asyncio.ensure_future(stream.read())
        try:
            pod = await (exchange.place() if may_only_ask else _unless(following, exchange.place()))
            body, added = exchange.body, exchange.pod_headers()
            if not bodiless and not trailers:
                added["Content-Length"] = str(len(body))
            names = (name.lower() for name, _ in exchange.headers.fields)
            unwanted = [name.decode() for name in names if name.startswith(exchange.withheld)]
            await stream.write(protocol.destination(pod.name, added, unwanted))
            for start in range(0, 0 if bodiless else len(body) or 1, _PIECE_BYTES):
                end = start + _PIECE_BYTES
                last = end >= len(body) and not trailers
                await stream.write(protocol.body_piece("request_body", body[start:end], last))
            if trailers:
                await stream.write(protocol.REQUEST_TRAILERS)
            del body
            exchange.commit()
            message = await following
            if may_only_ask and message is grpc.aio.EOF:
                exchange.end(Outcome.OK)
            return message
        finally:
            following.cancel()

    async def _relay(self, stream: Stream, exchange: Exchange, message: Any) -> None:
        """A request is released before its client sees the end, so the next turn finds the ledger ready."""
        ended, comments = False, Comments()
        while message is not grpc.aio.EOF:
            kind = message.WhichOneof("kind")
            if kind == "response_body":
                piece, ended = message.response_body.body, message.response_body.end_of_stream
                if events := comments.split(piece, ended)[1]:
                    exchange.feed(events)
                answer = protocol.body_piece(kind, piece, ended)
            elif kind == "response_headers":
                self._take_head(exchange, message)
                ended = message.response_headers.end_of_stream
                answer = protocol.response_headers(exchange.client_headers())
            else:
                ended, answer = True, protocol.RESPONSE_TRAILERS
            if ended and exchange.state is State.RELAYING:
                exchange.complete()
            await stream.write(answer)
            if ended:
                return
            message = await stream.read()

    def _take_head(self, exchange: Exchange, message: Any) -> None:
        headers = protocol.headers_of(message.response_headers)
        status = int(text) if (text := headers.get(b":status")).isdecimal() else 502
        served, picked = protocol.served_by(message), exchange.pod
        assert picked is not None
        if served and served != picked.name:
            self.corrections += 1
            pod = next((pod for pod in self._core.pool.pods.values() if pod.name == served), None)
            if pod is None:
                # No ledger here is for that pod, so the reply only passes through.
                return exchange.end(Outcome.NO_POD)
            # The rank that was asked for went with the request.
            engines, position = (
                list(pod.engines.values()),
                picked.position_of(exchange.tickets[-1].engine) or 0,
            )
            exchange.move(engines[position if position < len(engines) else 0])
            exchange.commit()
        return exchange.take_head(status, headers.get(b"content-type"))

    def _route_behind_prefix(self, method: str, path: str) -> tuple[Route, str]:
        for _ in range(_MOST_PREFIX_SEGMENTS):
            try:
                return self._core.routes.find(method, path), path
            except Refusal as refusal:
                if refusal.status != 404 or not (segment := _PREFIX_SEGMENT.match(path)):
                    raise
                path = path[segment.end() :]
        return self._core.routes.find(method, path), path


async def _unless(gone: "asyncio.Future[Any]", placing: Awaitable[Pod]) -> Pod:
    """Nothing follows a request's body until it has a pod, unless the gateway gives up on it."""
    placed = asyncio.ensure_future(placing)
    try:
        await asyncio.wait((gone, placed), return_when=asyncio.FIRST_COMPLETED)
    finally:
        placed.cancel()
    if not placed.done():
        raise _Left
    return placed.result()
