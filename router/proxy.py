"""The HTTP front: reads a request, and tries pods until one answers or the retries run out."""

import errno
import math
from time import monotonic
from typing import Final

from aiohttp import web
from aiohttp.http import HttpProcessingError, RawRequestMessage

from router.attempt import CLOSE, Attempt
from router.core import Core
from router.errors import Refusal
from router.exchange import Exchange
from router.models import list_models
from router.pod import Pod
from router.retries import MOST_RETRIES, Budget, Quarantine
from router.routes import MODELS_PATH, route_of
from router.upstream import Links
from router.watchdog import Watchdog
from scorer.engine import Engine

_UPLOAD_STEP: Final = 65_536
"""An upload must advance this far in each --client-timeout, so that a trickle cannot hold memory for ever."""


class _Retry(Exception):
    """An attempt failed before the client saw any of it. `last_word` is the reply if none follows."""

    def __init__(self, last_word: Attempt | Refusal, *, reached: bool = True, stale: bool = False) -> None:
        self.last_word, self.reached, self.stale = last_word, reached, stale


class Proxy:
    def __init__(self, core: Core, watchdog: Watchdog) -> None:
        self._core = core
        self._config = core.config
        self._watchdog = watchdog
        self._links = Links(core.config.connect_timeout)
        self._budget = Budget()
        self._quarantine = Quarantine()
        watchdog.chores.append(self._links.sweep)

    def close(self) -> None:
        self._links.sweep(math.inf)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        # The only way to the request line and the headers as they were sent.
        message: RawRequestMessage = request._message
        path = message.path.partition("?")[0]
        if path == "/health":
            return web.Response(status=200 if self._core.pool.ready and not self._core.draining else 503)
        exchange = Exchange(self._core, message.headers)
        try:
            route = route_of(message.method, path)
            if path == MODELS_PATH:
                status, body = await list_models(self._core, exchange, message.headers)
                headers = exchange.client_headers()
                return web.Response(
                    status=status, body=body, content_type="application/json", headers=headers
                )
            if request.content.is_eof():
                exchange.receive(request.content.read_nowait())
            else:
                await self._receive(request, exchange)
            exchange.read(route)
            response = await self._forward(request, message, exchange)
            if request.protocol.writing_paused:
                with self._watchdog.watch(self._config.idle_timeout):
                    await request.writer.drain()
            return response
        except Refusal as refusal:
            exchange.outcome = refusal.outcome
            headers = refusal.headers | exchange.client_headers()
            return web.Response(status=refusal.status, body=refusal.body(path), headers=headers)
        except OSError:
            if transport := request.transport:
                transport.abort()
            return CLOSE
        finally:
            exchange.close()

    async def _receive(self, request: web.BaseRequest, exchange: Exchange) -> None:
        exchange.expect(request.content_length or 0)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        content = request.content
        try:
            with self._watchdog.watch(self._config.client_timeout) as watch:
                while not content.at_eof():
                    exchange.receive(await content.readany())
                    watch.progress = content.total_bytes // _UPLOAD_STEP
        except TimeoutError:
            raise Refusal(408, "timeout", "The request body stopped arriving (--client-timeout).") from None
        except (HttpProcessingError, web.RequestPayloadError):
            raise Refusal(400, "rejected", "The request body's framing is broken.") from None

    async def _forward(
        self, request: web.BaseRequest, message: RawRequestMessage, exchange: Exchange
    ) -> web.StreamResponse:
        self._budget.earn()
        digest = self._quarantine.check(exchange.body)
        tried: list[Engine] = []
        pod = await exchange.place()
        retries = 0
        while True:
            sent_at = monotonic()
            try:
                response = await self._attempt(request, message, exchange, pod, retries)
                if digest is not None and exchange.outcome == "ok":
                    self._quarantine.succeeded(digest)
                return response
            except _Retry as retry:
                last_word, reached, stale = retry.last_word, retry.reached, retry.stale
            if isinstance(last_word, Attempt) and last_word.recalled and exchange.pod:
                self._core.metrics.recalls += 1
                pod, retries = exchange.pod, retries + 1
                continue
            exchange.release(refused=True)
            if reached and exchange.status not in (404, 429, 503):
                await self._core.pool.recheck(pod)
                if not pod.healthy:
                    self._quarantine.pod_died(pod, exchange.body, sent_at, exchange.id)
                    digest = self._quarantine.check(exchange.body)
            # Moving requests off a pod that is gone adds nothing to the pool's load.
            if retries == MOST_RETRIES or (reached and pod.healthy and not self._budget.spend()):
                break
            tried += () if stale else pod.engines.values()
            try:
                pod = await exchange.place(tried=tried)
            except Refusal:
                break
            retries += 1
        if isinstance(last_word, Refusal):
            raise last_word
        exchange.outcome = "pod_error"
        last_word.write_held()
        return last_word.response

    async def _attempt(
        self, request: web.BaseRequest, message: RawRequestMessage, exchange: Exchange, pod: Pod, retries: int
    ) -> web.StreamResponse:
        pod.attempts += 1
        try:
            try:
                # A retry gets a new connection, in case a dropped idle one is why the last attempt failed.
                link = (None if retries else self._links.reuse(pod)) or await self._links.connect(pod)
            except OSError as error:
                raise _unreachable(pod, error) from None
            reused = link.used
            patience = self._config.idle_timeout if exchange.prompt.stream else self._config.reply_timeout
            watch = self._watchdog.watch(patience, pod)
            attempt = Attempt(request, exchange, link, watch)
            try:
                with watch:
                    if not await attempt.run(pod, message):
                        raise _Retry(attempt)
            except OSError as error:
                if not exchange.relaying:
                    raise _unanswered(exchange, pod, error, stale=reused and not attempt.head) from None
                _blame_for_broken_reply(request, exchange, pod, error)
                attempt.break_off()
                return CLOSE
        finally:
            pod.attempts -= 1
        return attempt.response


def _unreachable(pod: Pod, error: OSError) -> Exception:
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return Refusal(503, "no_pod", "The router is out of file descriptors.", {"Retry-After": "1"})
    pod.failed(type(error).__name__)
    return _Retry(Refusal(502, "pod_error", "The pod could not be reached."), reached=False)


def _unanswered(exchange: Exchange, pod: Pod, error: OSError, stale: bool) -> Exception:
    if isinstance(error, TimeoutError):
        pod.failed("timeout")
        setting = "--idle-timeout" if exchange.prompt.stream else "--reply-timeout"
        failure = Refusal(504, "timeout", f"The pod did not answer in time ({setting}).")
        return failure if pod.healthy else _Retry(failure)
    # The pod may just have closed an idle connection. If not, a new one will fail too.
    if not stale:
        pod.failed("broken reply")
    return _Retry(Refusal(502, "pod_error", "The pod failed before it answered."), stale=stale)


def _blame_for_broken_reply(request: web.BaseRequest, exchange: Exchange, pod: Pod, error: OSError) -> None:
    if not request.transport or request.transport.is_closing():
        return
    timed_out = isinstance(error, TimeoutError)
    exchange.outcome = "timeout" if timed_out else "pod_error"
    if not request.protocol.writing_paused:
        pod.failed("timeout" if timed_out else "broken reply")
