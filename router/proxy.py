"""The HTTP front: reads a request, and tries pods until one answers or the retries run out."""

import asyncio
import errno
import math
from time import monotonic
from typing import Final

from aiohttp.http import HttpProcessingError

from router.attempt import Attempt
from router.clients import Client
from router.config import MIB
from router.core import Core
from router.errors import Refusal
from router.exchange import Exchange
from router.logs import log_fault
from router.models import list_models
from router.pod import Pod
from router.retries import MOST_RETRIES, Budget, Quarantine
from router.routes import MODELS_PATH, route_of
from router.upstream import Links
from router.watchdog import Watchdog
from scorer.engine import Engine

_JSON: Final = {"Content-Type": "application/json"}
_TEXT: Final = {"Content-Type": "text/plain"}
_SMALL_BODY: Final = 65_536
_BYTES_PER_PASS: Final = 2 * MIB
_UPLOAD_STEP: Final = 65_536
"""An upload must advance this far in each --client-timeout, so that a trickle cannot hold memory for ever."""


class _Retry(Exception):
    """An attempt failed before the client saw any of it. `last_word` is the reply if none follows."""

    def __init__(self, last_word: Attempt | Refusal, *, reached: bool = True, stale: bool = False) -> None:
        self.last_word, self.reached, self.stale = last_word, reached, stale


class _Turns:
    """Spreads large bodies over passes of the event loop, so that streams and probes go on in between."""

    def __init__(self) -> None:
        self._bytes = 0

    async def take(self, size: int) -> None:
        while self._bytes >= _BYTES_PER_PASS:
            await asyncio.sleep(0)
        if not self._bytes:
            asyncio.get_running_loop().call_soon(self._next_pass)
        self._bytes += size

    def _next_pass(self) -> None:
        self._bytes = 0


class Proxy:
    def __init__(self, core: Core, watchdog: Watchdog) -> None:
        self._core = core
        self._config = core.config
        self._watchdog = watchdog
        self._links = Links(core.config.connect_timeout)
        self._turns = _Turns()
        self._budget = Budget()
        self._quarantine = Quarantine()
        watchdog.chores.append(self._links.sweep)

    def close(self) -> None:
        self._links.sweep(math.inf)

    async def handle(self, client: Client) -> None:
        core, message = self._core, client.message
        path = message.path.partition("?")[0]
        exchange = None if path == "/health" else Exchange(core, message.headers, can_recall=True)
        try:
            if exchange is None:
                client.reply(200 if core.pool.ready and not core.draining else 503, _TEXT)
            else:
                await self._serve(client, exchange, path)
            if client.behind:
                with self._watchdog.watch(self._config.idle_timeout):
                    await client.catch_up()
        except TimeoutError:
            client.break_off()
        finally:
            if exchange:
                exchange.close()

    async def _serve(self, client: Client, exchange: Exchange, path: str) -> None:
        try:
            route = route_of(client.message.method, path)
            if path == MODELS_PATH:
                status, body = await list_models(self._core, exchange, client.message.headers)
                return client.reply(status, _JSON | exchange.client_headers(), body)
            if client.content.is_eof():
                exchange.receive(client.content.read_nowait())
            else:
                await self._receive(client, exchange)
            if client.content.total_bytes > _SMALL_BODY:
                await self._turns.take(client.content.total_bytes)
            exchange.read(route)
            return await self._forward(client, exchange)
        except Refusal as error:
            refusal = error.with_traceback(None)
        except Exception:
            log_fault("request failed", id=exchange.id)
            refusal = Refusal(500, "router_error", "The router failed. Its log has this request's id.")
        exchange.outcome = refusal.outcome
        if exchange.relaying:
            return client.break_off()
        return client.reply(refusal.status, refusal.headers | exchange.client_headers(), refusal.body(path))

    async def _receive(self, client: Client, exchange: Exchange) -> None:
        headers, content = client.message.headers, client.content
        exchange.expect(int(headers.get("Content-Length", "0")[-20:]))
        if headers.get("Expect", "").lower() == "100-continue" and not client.transport.is_closing():
            client.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            with self._watchdog.watch(self._config.client_timeout) as watch:
                while not content.at_eof():
                    exchange.receive(await content.readany())
                    watch.progress = content.total_bytes // _UPLOAD_STEP
        except TimeoutError:
            raise Refusal(408, "timeout", "The request body stopped arriving (--client-timeout).") from None
        except HttpProcessingError:
            raise Refusal(400, "rejected", "The request body's framing is broken.") from None

    async def _forward(self, client: Client, exchange: Exchange) -> None:
        self._budget.earn()
        digest = self._quarantine.check(exchange.body)
        tried: list[Engine] = []
        pod = await exchange.place()
        retries = 0
        while True:
            sent_at = monotonic()
            try:
                await self._attempt(client, exchange, pod, retries)
                if digest is not None and exchange.outcome == "ok":
                    self._quarantine.succeeded(digest)
                return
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

    async def _attempt(self, client: Client, exchange: Exchange, pod: Pod, retries: int) -> None:
        pod.attempts += 1
        try:
            try:
                # A retry gets a new connection, in case a dropped idle one is why the last attempt failed.
                link = (None if retries else self._links.reuse(pod)) or await self._links.connect(pod)
            except OSError as error:
                raise _unreachable(pod, error) from None
            reused = link.used
            patience = self._config.idle_timeout if exchange.prompt.stream else self._config.reply_timeout
            watch = self._watchdog.watch(patience, pod, exchange.tickets[-1])
            attempt = Attempt(client, exchange, link, watch)
            try:
                with watch:
                    if not await attempt.run(pod):
                        raise _Retry(attempt)
            except OSError as error:
                if not exchange.relaying:
                    raise _unanswered(exchange, pod, error, stale=reused and not attempt.head) from None
                _blame_for_broken_reply(client, exchange, pod, error)
                client.break_off()
        finally:
            pod.attempts -= 1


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


def _blame_for_broken_reply(client: Client, exchange: Exchange, pod: Pod, error: OSError) -> None:
    if client.transport.is_closing():
        return
    timed_out = isinstance(error, TimeoutError)
    exchange.outcome = "timeout" if timed_out else "pod_error"
    if not client.behind:
        pod.failed("timeout" if timed_out else "broken reply")
