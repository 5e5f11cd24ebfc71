"""Starts the router's parts in order, and stops them without cutting a request short."""

import asyncio
import contextlib
import importlib
import os
import signal
from collections.abc import AsyncIterator, Callable, Coroutine
from time import monotonic
from typing import Final

from aiohttp import web
from yarl import URL

from router.admin import admin_app
from router.clients import Clients
from router.config import Config
from router.core import Core
from router.exchange import Exchange
from router.logs import log
from router.pool import Endpoint
from router.process import calm_collector, keep_freed_memory, raise_file_limit
from router.proxy import Proxy
from router.watchdog import Watchdog
from scorer.errors import UserError

_SWEEP_SECONDS: Final = 0.5
_EXPORTER_VARIABLES: Final = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_BACKLOG: Final = 4096


class Service:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.core = Core(config)
        self.port = self.admin_port = 0
        self._started = False
        self._stack = contextlib.AsyncExitStack()

    def unready(self) -> str | None:
        """Why the router should not be sent traffic, if there is a reason."""
        if self.core.draining:
            return "shutting down"
        if not self._started:
            return "starting"
        reason = next(filter(None, (check() for check in self.core.readiness)), None)
        return reason or (None if self.core.pool.ready else "no pod is ready")

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["Service"]:
        async with self._stack:
            await self._start()
            yield self

    async def drain(self, delay: float) -> None:
        """Fail readiness, serve on while load balancers notice, then let open requests end."""
        self.core.draining = True
        log("draining", open_requests=len(self.core.open))
        await asyncio.sleep(delay)
        self._listener.close()
        for closer in self.core.closers:
            closer()
        deadline = monotonic() + self.config.shutdown_timeout
        while (self.core.open or self._clients.unsent()) and monotonic() < deadline:
            await asyncio.sleep(0.05)

    async def _start(self) -> None:
        config, core = self.config, self.core
        self._stack.push_async_callback(core.pool.close)
        if config.log_requests:
            core.observers.append(_log_request)
        core.unready = self.unready
        admin = web.AppRunner(admin_app(core), access_log=None, shutdown_timeout=0.1)
        await admin.setup()
        self._stack.push_async_callback(admin.cleanup)
        assert admin.server is not None
        _, self.admin_port = await self._listen(admin.server, config.admin_port, "--admin-port")

        watchdog = Watchdog()
        self._spawn(watchdog.run(_SWEEP_SECONDS, core.metrics.loop_lag.observe))
        core.pool.update(Endpoint(URL(url)) for url in config.endpoints)
        await self._add("router.kube", config.selector or config.inference_pool)
        await core.pool.first_look()
        await self._add("router.replicas", config.redis)
        await self._add("router.capture", config.capture)
        await self._add("router.tracing", any(map(os.environ.get, _EXPORTER_VARIABLES)))
        await self._add("router.gateway", config.ext_proc_port is not None)

        proxy = Proxy(core, watchdog)
        self._stack.callback(proxy.close)
        self._clients = Clients(proxy.handle, lambda: core.draining, config.client_timeout)
        self._stack.push_async_callback(self._clients.close)
        watchdog.chores.append(self._clients.sweep)
        self._listener, self.port = await self._listen(self._clients, config.port, "--port")
        self._started = True
        log("listening", host=config.host, port=self.port, admin_port=self.admin_port)

    async def _add(self, module: str, wanted: object) -> None:
        """An optional part is imported only if it is wanted, and runs inside its module's `running`."""
        if wanted:
            await self._stack.enter_async_context(importlib.import_module(module).running(self.core))

    async def _listen(
        self, protocols: Callable[[], asyncio.Protocol], port: int, flag: str
    ) -> tuple[asyncio.Server, int]:
        host, loop = self.config.host, asyncio.get_running_loop()
        try:
            listener = await loop.create_server(protocols, host or None, port, backlog=_BACKLOG)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise UserError(f"cannot listen on {host}:{port} (--host, {flag}): {cause}") from None
        self._stack.callback(listener.close)
        return listener, listener.sockets[0].getsockname()[1]

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._stack.callback(asyncio.create_task(work).cancel)


def _log_request(exchange: Exchange) -> None:
    ticket = exchange.tickets[-1] if exchange.tickets else None
    log(
        "request",
        id=exchange.id,
        api=exchange.route.api,
        outcome=exchange.outcome,
        pod=ticket and ticket.engine and ticket.engine.name,
        attempts=len(exchange.tickets),
        seconds=round(monotonic() - exchange.arrived_at, 4),
        decision_seconds=round(exchange.decision_seconds, 6),
        reading_seconds=round(exchange.reading_seconds, 6),
        prompt_tokens=exchange.usage.prompt_tokens,
        predicted_tokens=ticket and ticket.predicted_tokens,
        cached_tokens=exchange.usage.cached_tokens,
    )


async def serve(config: Config) -> None:
    """Run until SIGTERM or SIGINT. A second signal cuts the drain short."""
    raise_file_limit()
    keep_freed_memory()
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    async with Service(config).running() as service:
        calm_collector()
        delay = config.drain_delay if await signals.get() == signal.SIGTERM else 0.0
        ends = [asyncio.ensure_future(service.drain(delay)), asyncio.ensure_future(signals.get())]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        for end in ends:
            end.cancel()
    log("stopped")
