"""The HTTP front. Bodies pass byte for byte, and a reply is read no faster than its client takes it.

The reply's headers are held back until its first body byte, since until then it can still be retried.
"""

import asyncio
from collections.abc import Mapping
from typing import Final

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from multidict import CIMultiDict
from yarl import URL

from router.config import MIB
from router.core import Core
from router.errors import Refusal
from router.exchange import Exchange
from router.pod import Pod
from router.probes import FAILURES, ModelList, fetch
from router.routes import MODELS_PATH, route_of, steers
from router.upstream import new_session
from router.watchdog import Watch, Watchdog
from scorer.engine import Engine

MOST_RETRIES: Final = 2
# Retries may add a fifth to the pool's load, with a reserve for the requests open on a pod that dies.
_RETRIES_PER_REQUEST: Final = 0.2
_RETRY_RESERVE: Final = 200.0
_RETRIED_STATUSES: Final = frozenset({429, 500, 502, 503, 504})
_UPLOAD_IDLE_SECONDS: Final = 60.0
_WHOLE_REPLY_BYTES: Final = MIB
_OWN_HEADERS: Final = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection", "te"}
    | {"trailer", "transfer-encoding", "upgrade", "host", "expect", "content-length", "x-request-id"}
)
_POD_FAULTS: Final = (aiohttp.ClientError, HttpProcessingError, OSError)


class _Retry(Exception):
    """This attempt failed before the client saw any of it. `last_word` is the reply if none follows."""

    def __init__(
        self, last_word: web.Response | Refusal, *, reached: bool = True, stale: bool = False
    ) -> None:
        self.last_word, self.reached, self.stale = last_word, reached, stale


class Proxy:
    def __init__(self, core: Core, watchdog: Watchdog) -> None:
        self._core = core
        self._config = core.config
        self._watchdog = watchdog
        self._session = new_session(core.config)
        # Retries get new connections, in case a dropped idle one is why the first attempt failed.
        self._retry_session = new_session(core.config, reuse=False)
        self._retry_budget = _RETRY_RESERVE

    async def close(self) -> None:
        await self._session.close()
        await self._retry_session.close()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.raw_path.partition("?")[0]
        if path == "/health":
            return web.Response(status=200 if self._core.pool.ready and not self._core.draining else 503)
        exchange = Exchange(self._core, request.headers)
        response: web.StreamResponse
        try:
            route = route_of(request.method, path)
            if path == MODELS_PATH:
                response = await self._list_models(request, exchange)
            else:
                await self._receive(request, exchange)
                exchange.read(route)
                response = await self._forward(request, exchange)
            if not response.prepared:
                # Written here, so that a client that never reads is watched too.
                with self._watchdog.watch(self._config.idle_timeout):
                    await self._prepare(request, response)
                    await response.write_eof()
        except Refusal as refusal:
            exchange.outcome = refusal.outcome
            headers = refusal.headers | exchange.client_headers()
            response = web.Response(status=refusal.status, body=refusal.body(path), headers=headers)
        except OSError:
            response = _break_off(request)
        finally:
            exchange.close()
        return response

    async def _receive(self, request: web.BaseRequest, exchange: Exchange) -> None:
        content = request.content
        if content.is_eof():
            exchange.receive(content.read_nowait())
            return
        exchange.expect(request.content_length or 0)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            with self._watchdog.watch(min(_UPLOAD_IDLE_SECONDS, self._config.idle_timeout)) as watch:
                while chunk := await content.readany():
                    exchange.receive(chunk)
                    watch.progress += 1
        except TimeoutError:
            raise Refusal(408, "timeout", "The request body stopped arriving.") from None
        except (HttpProcessingError, web.RequestPayloadError):
            raise Refusal(400, "rejected", "The request body's framing is broken.") from None

    async def _forward(self, request: web.BaseRequest, exchange: Exchange) -> web.StreamResponse:
        self._retry_budget = min(self._retry_budget + _RETRIES_PER_REQUEST, _RETRY_RESERVE)
        tried: list[Engine] = []
        pod = await exchange.place()
        retries = 0
        while True:
            try:
                return await self._attempt(request, exchange, pod, retries)
            except _Retry as retry:
                exchange.release(refused=True)
                last_word, reached, stale = retry.last_word, retry.reached, retry.stale
            if retries == MOST_RETRIES or (reached and self._retry_budget < 1):
                break
            tried += () if stale else pod.engines.values()
            try:
                pod = await exchange.place(tried=tried)
            except Refusal:
                break
            retries += 1
            self._retry_budget -= reached
        if isinstance(last_word, Refusal):
            raise last_word
        exchange.outcome = "pod_error"
        return last_word

    async def _attempt(
        self, request: web.BaseRequest, exchange: Exchange, pod: Pod, retries: int
    ) -> web.StreamResponse:
        headers = _passed_on(request.headers)
        headers.update(exchange.pod_headers())
        patience = self._config.idle_timeout if exchange.prompt.stream else self._config.reply_timeout
        upstream = None
        try:
            with self._watchdog.watch(patience, pod) as watch:
                upstream = await (self._retry_session if retries else self._session).request(
                    request.method,
                    URL(pod.base + request.raw_path, encoded=True),
                    headers=headers,
                    data=exchange.body or None,
                    allow_redirects=False,
                )
                exchange.answered(upstream.status, upstream.headers.get("Content-Type", ""))
                if (upstream.content_length or _WHOLE_REPLY_BYTES) < _WHOLE_REPLY_BYTES:
                    return self._whole(exchange, upstream, await upstream.content.read())
                first = await upstream.content.readany()
                if upstream.status in _RETRIED_STATUSES:
                    return self._whole(exchange, upstream, first + await _rest_of(upstream))
                return await self._relay(request, exchange, upstream, first, watch)
        except _POD_FAULTS as error:
            if exchange.relaying:
                return self._broke_mid_reply(request, exchange, pod, error)
            raise self._failed(exchange, pod, error, retries, answered=upstream is not None) from None
        finally:
            # A reply read to its end has already given its connection back; this drops any other.
            if upstream:
                upstream.close()

    def _whole(self, exchange: Exchange, upstream: aiohttp.ClientResponse, body: bytes) -> web.Response:
        response = web.Response(status=upstream.status, body=body, headers=_reply_headers(exchange, upstream))
        if upstream.status in _RETRIED_STATUSES:
            raise _Retry(response)
        exchange.feed(body)
        exchange.completed()
        return response

    async def _relay(
        self,
        request: web.BaseRequest,
        exchange: Exchange,
        upstream: aiohttp.ClientResponse,
        chunk: bytes,
        watch: Watch,
    ) -> web.StreamResponse:
        exchange.committed()
        exchange.relaying = True
        watch.patience = self._config.idle_timeout
        response = web.StreamResponse(status=upstream.status, headers=_reply_headers(exchange, upstream))
        response.content_length = upstream.content_length
        await self._prepare(request, response)
        content = upstream.content
        while chunk:
            exchange.feed(chunk)
            watch.progress += 1
            if content.at_eof():
                break
            await response.write(chunk)
            chunk = await content.readany()
        # Released before the client can see the end, so that its next turn finds the ledger up to date.
        exchange.completed()
        await response.write_eof(chunk)
        return response

    async def _prepare(self, request: web.BaseRequest, response: web.StreamResponse) -> None:
        if self._core.draining:
            response.force_close()
        await response.prepare(request)

    def _failed(
        self, exchange: Exchange, pod: Pod, error: Exception, retries: int, answered: bool
    ) -> Exception:
        reason = type(error).__name__
        failure = Refusal(502, "pod_error", "The pod failed before it answered.")
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            pod.failed(reason)
            return _Retry(failure, reached=False)
        if isinstance(error, TimeoutError):
            pod.failed(reason)
            setting = "--idle-timeout" if exchange.prompt.stream else "--reply-timeout"
            failure = Refusal(504, "timeout", f"The pod did not answer in time ({setting}).")
            return failure if pod.healthy else _Retry(failure)
        # The pod may just have closed an idle connection. If not, a new one will fail too.
        stale = not retries and not answered and isinstance(error, aiohttp.ClientConnectionError)
        if not stale:
            pod.failed(reason)
        return _Retry(failure, stale=stale)

    def _broke_mid_reply(
        self, request: web.BaseRequest, exchange: Exchange, pod: Pod, error: Exception
    ) -> web.StreamResponse:
        transport = request.transport
        if transport and not transport.is_closing():
            exchange.outcome = "timeout" if isinstance(error, TimeoutError) else "pod_error"
            if not transport.get_write_buffer_size():
                pod.failed(type(error).__name__)
        return _break_off(request)

    async def _list_models(self, request: web.BaseRequest, exchange: Exchange) -> web.Response:
        """Pods are asked with the client's own credentials, one pod for each distinct list."""
        await self._core.pool.refresh_models()
        pods = {pod.models or pod: pod for pod in sorted(self._core.pool.ready, key=lambda p: not p.ejected)}
        headers = _passed_on(request.headers)
        headers.popall("Accept-Encoding", None)
        asked = (fetch(self._session, pod, "v1/models", headers) for pod in pods.values())
        models: dict[str, object] = {}
        status, body = 0, b""
        for answer in await asyncio.gather(*asked, return_exceptions=True):
            if isinstance(answer, tuple):
                try:
                    listed = msgspec.json.decode(answer[1], type=ModelList).data
                    models = {str(model.get("id")): model for model in listed} | models
                except FAILURES:
                    status, body = answer if answer[0] >= 400 else (status, body)
        if models:
            status, body = 200, msgspec.json.encode({"object": "list", "data": list(models.values())})
        elif not status:
            raise Refusal(503, "no_pod", "No pod is ready to list its models.")
        exchange.outcome = "ok" if models else "rejected"
        return web.Response(
            status=status, body=body, content_type="application/json", headers=exchange.client_headers()
        )


def _passed_on(headers: Mapping[str, str]) -> CIMultiDict[str]:
    kept = CIMultiDict(
        [
            (name, value)
            for name, value in headers.items()
            if (lower := name.lower()) not in _OWN_HEADERS and not steers(lower)
        ]
    )
    for name in headers.get("Connection", "").split(","):
        kept.popall(name.strip(), None)
    return kept


def _reply_headers(exchange: Exchange, upstream: aiohttp.ClientResponse) -> CIMultiDict[str]:
    headers = _passed_on(upstream.headers)
    headers.update(exchange.client_headers())
    return headers


async def _rest_of(upstream: aiohttp.ClientResponse) -> bytes:
    rest = b""
    while len(rest) < _WHOLE_REPLY_BYTES and (chunk := await upstream.content.readany()):
        rest += chunk
    return rest


def _break_off(request: web.BaseRequest) -> web.StreamResponse:
    """Drop the connection, so that the client cannot take a part of the reply for the whole."""
    if transport := request.transport:
        transport.abort()
    return web.Response()
