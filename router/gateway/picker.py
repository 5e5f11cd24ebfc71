"""The gateway front: one ext_proc stream is one request's `Exchange`.

The answer to the request's headers is held back until the body is complete and a pod is chosen. A stream
that ended cleanly before that answer would let Envoy go on with the client's own headers, so every path
answers, or fails the stream. A client that hangs up shows only as the end of the stream.
"""

import asyncio
import re
from collections.abc import Awaitable, Mapping
from typing import Any, Final

import grpc

from router.core import Core
from router.errors import Refusal
from router.exchange import Exchange
from router.gateway import protocol
from router.models import list_models
from router.pod import Pod
from router.routes import MODELS_PATH, Route, route_of, steers
from scorer.engine import Engine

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
        path = headers.get(":path", "").partition("?")[0]
        if path == "/health":
            healthy = self._core.pool.ready and not self._core.draining
            await stream.write(protocol.immediate(200 if healthy else 503, {}, b"", "health"))
            return
        exchange = Exchange(self._core, headers)
        try:
            route, path = _route_behind_prefix(headers.get(":method", ""), path)
            if not protocol.is_full_duplex(first):
                raise Refusal(500, "rejected", "The gateway must send both bodies as FULL_DUPLEX_STREAMED.")
            if path == MODELS_PATH:
                plain = {name: value for name, value in headers.items() if not name.startswith(":")}
                status, body = await list_models(self._core, exchange, plain)
                await stream.write(
                    protocol.immediate(status, _JSON | exchange.client_headers(), body, "models")
                )
            else:
                await self._relay(
                    stream, exchange, await self._send_on(stream, exchange, route, first, headers)
                )
        except Refusal as refusal:
            exchange.outcome = refusal.outcome
            exchange.release(refused=True)
            added = refusal.headers | exchange.client_headers()
            await stream.write(protocol.immediate(refusal.status, added, refusal.body(path), refusal.outcome))
        except _Left:
            await stream.abort(grpc.StatusCode.CANCELLED, "the request ended before it had a pod")
        finally:
            exchange.close()

    async def _send_on(
        self, stream: Stream, exchange: Exchange, route: Route, message: Any, headers: Mapping[str, str]
    ) -> Any:
        """Take the request and give it back with its destination. Returns the message that follows."""
        subset = protocol.subset_of(message)
        # NGINX's gateway closes its side as soon as it has asked. From Envoy, that means a client has left.
        may_only_ask = not protocol.states_modes(message)
        bodiless = ended = message.request_headers.end_of_stream
        trailers = False
        if (length := headers.get("Content-Length", "")).isdecimal():
            exchange.expect(int(length[:20]))
        while not ended:
            message = await stream.read()
            kind = None if message is grpc.aio.EOF else message.WhichOneof("kind")
            if kind not in ("request_body", "request_trailers"):
                raise _Left
            exchange.receive(message.request_body.body)
            trailers = kind == "request_trailers"
            ended = trailers or message.request_body.end_of_stream
            subset = protocol.subset_of(message) if subset is None else subset
        exchange.read(route)

        following = asyncio.ensure_future(stream.read())
        try:
            placing = exchange.place(self._among(subset))
            pod = await (placing if may_only_ask else _unless(following, placing))
            body = exchange.body
            added = exchange.pod_headers()
            if not bodiless and not trailers:
                added = added | {"Content-Length": str(len(body))}
            await stream.write(protocol.destination(pod.name, added, filter(steers, headers)))
            for start in range(0, 0 if bodiless else len(body) or 1, _PIECE_BYTES):
                end = start + _PIECE_BYTES
                last = end >= len(body) and not trailers
                await stream.write(protocol.body_piece("request_body", body[start:end], last))
            if trailers:
                await stream.write(protocol.REQUEST_TRAILERS)
            del body, message
            exchange.committed()
            message = await following
            if may_only_ask and message is grpc.aio.EOF:
                exchange.outcome = "ok"
            return message
        finally:
            following.cancel()

    async def _relay(self, stream: Stream, exchange: Exchange, message: Any) -> None:
        """A request is released before its client sees the end, so the next turn finds the ledger ready."""
        ended = False
        while message is not grpc.aio.EOF:
            kind = message.WhichOneof("kind")
            if kind == "response_body":
                piece, ended = message.response_body.body, message.response_body.end_of_stream
                exchange.feed(piece)
                answer = protocol.body_piece(kind, piece, ended)
            elif kind == "response_headers":
                self._answered(exchange, message)
                ended = message.response_headers.end_of_stream
                answer = protocol.response_headers(exchange.client_headers())
            else:
                ended, answer = True, protocol.RESPONSE_TRAILERS
            if ended and exchange.pod:
                exchange.completed()
            await stream.write(answer)
            if ended:
                return
            message = await stream.read()

    def _answered(self, exchange: Exchange, message: Any) -> None:
        headers = protocol.headers_of(message.response_headers)
        status = int(text) if (text := headers.get(":status", "")).isdecimal() else 502
        served, picked = protocol.served_by(message), exchange.pod
        assert picked is not None
        if served and served != picked.name:
            self.corrections += 1
            pod = next((pod for pod in self._core.pool.pods.values() if pod.name == served), None)
            if pod is None:
                # No ledger here is for that pod, so the reply only passes through.
                exchange.release(refused=True)
                exchange.pod, exchange.status, exchange.outcome = None, status, "no_pod"
                return
            # The rank that was asked for went with the request.
            chosen = exchange.tickets[-1].engine
            rank = picked.rank_of(chosen) if chosen else None
            exchange.moved(pod.engines.get(rank or 0) or next(iter(pod.engines.values())))
        exchange.relaying = True
        exchange.answered(status, headers.get("Content-Type", ""))

    def _among(self, subset: frozenset[str] | None) -> list[Engine] | None:
        if subset is None:
            return None
        owners = self._core.pool.owners
        return [engine for engine, pod in owners.items() if pod.name in subset or pod.url.host in subset]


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


def _route_behind_prefix(method: str, path: str) -> tuple[Route, str]:
    for _ in range(_MOST_PREFIX_SEGMENTS):
        try:
            return route_of(method, path), path
        except Refusal as refusal:
            if refusal.status != 404 or not (segment := _PREFIX_SEGMENT.match(path)):
                raise
            path = path[segment.end() :]
    return route_of(method, path), path
