"""The HTTP front: reads a request, and tries pods until one answers or the retries run out."""

import asyncio
from typing import Final

from router.http.clients import Client
from router.logs import log_fault
from router.pool.visits import Fault
from router.refusals import Outcome, Refusal
from router.request.attempt import Attempt
from router.request.core import Core
from router.request.errors import error_body, error_event
from router.request.exchange import Exchange, State
from router.request.keep_alive import keep_alive
from router.request.retries import MOST_RETRIES, Retries
from router.request.watchdog import Watchdog

_JSON: Final = {"Content-Type": "application/json"}
_TEXT: Final = {"Content-Type": "text/plain"}


class Proxy:
    def __init__(self, core: Core) -> None:
        self.watchdog = Watchdog()
        self._core, self._retries = core, Retries()
        self._prefix = core.config.path_prefix.encode()

    async def handle(self, client: Client) -> None:
        core, request, target = self._core, client.request, client.request.target
        if self._prefix and target.startswith(self._prefix + b"/"):
            target = target.removeprefix(self._prefix)
        path = target.partition(b"?")[0].decode("latin-1")
        if path == "/health":
            origin = request.headers.get(b"origin")
            cors = await core.on_behalf.cors_headers(request.headers) if origin else {}
            return client.reply(core.health_status, _TEXT | cors)
        exchange = Exchange(core, request.body)
        seconds = core.config.keep_alive_interval
        comments = asyncio.create_task(keep_alive(client, exchange, seconds)) if seconds else None
        try:
            await self._serve(client, exchange, target, path)
        except Refusal as refusal:
            _refuse(client, exchange, refusal.with_traceback(None), path)
        except Exception:
            log_fault("request failed", id=exchange.id)
            message = "The router failed. Its log has this request's id."
            _refuse(client, exchange, Refusal(500, Outcome.ROUTER_ERROR, message), path)
        finally:
            if comments:
                comments.cancel()
            if client.timed_out:
                exchange.end(Outcome.TIMEOUT)
            exchange.close()
        return None

    async def _serve(self, client: Client, exchange: Exchange, target: bytes, path: str) -> None:
        if exchange.headers.get(b"origin"):
            await exchange.learn_cors()
        exchange.identify(client.request.method)
        route = self._core.routes.find(client.request.method, path)
        if route.lists_models:
            status, body = await exchange.list_models(route)
            return client.reply(status, _JSON | exchange.client_headers(own_reply=True), body)
        await exchange.read(route, path, await client.read_body())
        self._retries.earn(exchange, client.address)
        pod, retries = await exchange.place(), 0
        while True:
            attempt = Attempt(client, exchange, pod)
            # A retry gets a new connection, in case a dropped idle one is why the last attempt failed.
            await attempt.run(target, self.watchdog, fresh=retries > 0)
            fault = exchange.fault
            if exchange.state is State.ANSWERED:
                return client.break_off() if fault in (Fault.BROKEN, Fault.SILENT) else None
            await self._core.pool.rechecked([pod])
            missed = fault is Fault.UNREACHABLE and not pod.ready
            retries += not missed
            try:
                await self._core.pool.screen(exchange.arrival.digest)
                if retries <= MOST_RETRIES and await self._retries.allow(
                    exchange, attempt.held, client.address
                ):
                    pod = await exchange.place()
                    continue
            except Refusal as refusal:
                if refusal.outcome is Outcome.QUARANTINED or missed:
                    raise
            return _give_up(client, exchange, attempt)


def _give_up(client: Client, exchange: Exchange, attempt: Attempt) -> None:
    exchange.end()
    if exchange.fault is Fault.UNREACHABLE:
        raise Refusal(502, Outcome.POD_ERROR, "The pod could not be reached.")
    if exchange.outcome is Outcome.TIMEOUT:
        setting = "--idle-timeout" if exchange.arrival.prompt.stream else "--reply-timeout"
        raise Refusal(504, Outcome.TIMEOUT, f"The pod did not answer in time ({setting}).")
    if exchange.fault in (Fault.STALE, Fault.BROKEN, Fault.SILENT):
        raise Refusal(502, Outcome.POD_ERROR, "The pod failed before it answered.")
    if client.begun and exchange.reply is None:
        raise Refusal(exchange.status, exchange.outcome, attempt.held.decode(errors="replace"))
    attempt.write(attempt.held, last=True)


def _refuse(client: Client, exchange: Exchange, refusal: Refusal, path: str) -> None:
    relaying = exchange.state is State.RELAYING
    headers = exchange.refuse(refusal)
    if relaying:
        client.break_off()
    elif client.begun:
        client.end(error_event(refusal, path))
    else:
        client.reply(refusal.status, headers, error_body(refusal, path))
