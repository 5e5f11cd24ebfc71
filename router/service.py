"""Starts the router's parts in order, and stops them without cutting a request short."""

import asyncio
import contextlib
import importlib
import os
import signal
import socket
from collections.abc import AsyncIterator
from time import monotonic
from typing import Final

from aiohttp import web
from yarl import URL

from router.config import MIB, Config
from router.http.clients import Clients
from router.http.tls import Certificate
from router.logs import log
from router.observe.admin import admin_app
from router.observe.metrics import Metrics
from router.observe.request_log import log_request
from router.pool.pod import Endpoint
from router.process import calm_collector, keep_freed_memory, raise_file_limit, return_freed_memory
from router.refusals import Outcome, Refusal
from router.request.core import Closing, Core, Phase
from router.request.errors import error_body
from router.request.exchange import RequestEnded
from router.request.proxy import Proxy
from router.series import Series
from scorer.errors import UserError

_SWEEP_SECONDS: Final = 0.5
_DRAIN_POLL_SECONDS: Final = 0.05
_EXPORTER_VARIABLES: Final = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_BACKLOG: Final = 4096
_BURST_BYTES: Final = 64 * MIB


class Service:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.core = Core(config)
        self.port = self.admin_port = 0
        self._stack = contextlib.AsyncExitStack()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["Service"]:
        async with self._stack:
            await self._start()
            yield self

    async def drain(self, delay: float) -> None:
        """Fail readiness, serve on while load balancers notice, then let open requests end."""
        self.core.phase, self._clients.closing = Phase.DRAINING, True
        log("draining", open_requests=self.core.open_requests)
        await asyncio.sleep(delay)
        self._clients.stop_listening()
        self.core.events.publish(Closing())
        deadline = monotonic() + self.config.shutdown_timeout
        while (self.core.open_requests or self._clients.open) and monotonic() < deadline:
            for client in self._clients.open:
                client.close_if_idle()
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        if self.core.scheduler.waiting:
            message = "The router shut down before a pod had room (--shutdown-timeout)."
            self.core.dispatcher.turn_away(Refusal(503, Outcome.NO_POD, message))
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def _start(self) -> None:
        config, core = self.config, self.core
        self._stack.push_async_callback(core.pool.close)
        if config.log_requests:
            core.events.subscribe(RequestEnded, log_request)
        metrics = Metrics(core)
        if config.config_file:
            core.registry.register(Series(core.directory.series))
            self._stack.callback(asyncio.create_task(core.directory.follow(config.config_file)).cancel)
        certificate = Certificate(config.tls_cert_dir, "--tls-cert-dir") if config.tls_cert_dir else None
        admin = web.AppRunner(admin_app(core, metrics), access_log=None, shutdown_timeout=0.1)
        await admin.setup()
        self._stack.push_async_callback(admin.cleanup)
        listener = self._listen(config.admin_port, "--admin-port")
        self.admin_port = listener.getsockname()[1]
        await web.SockSite(admin, listener).start()

        core.pool.update(Endpoint(URL(url)) for url in config.endpoints)
        if config.selector or config.inference_pool:
            from router.pool import kube

            discovery = await self._stack.enter_async_context(kube.running(config, core.pool))
            core.why_undiscovered = discovery.unready
            core.registry.register(discovery)
        await core.pool.first_look()
        await self._add("router.replicas", config.redis)
        await self._add("router.observe.capture", config.capture)
        await self._add("router.observe.tracing", any(map(os.environ.get, _EXPORTER_VARIABLES)))
        await self._add("router.gateway", config.ext_proc_port is not None)

        proxy = Proxy(core)
        self._clients = Clients(config, core.memory, proxy.handle, error_body)
        self._clients.tls = certificate.context if certificate else None
        self._stack.push_async_callback(self._clients.close)
        self._clients.listen(listener := self._listen(config.port, "--port"))
        self.port = listener.getsockname()[1]
        self._stack.callback(asyncio.create_task(self._sweep(proxy, metrics, certificate)).cancel)
        core.phase = Phase.SERVING
        log("listening", host=config.host, port=self.port, admin_port=self.admin_port)

    async def _add(self, module: str, wanted: object) -> None:
        """An optional part is imported only if it is wanted, and runs inside its module's `running`."""
        if wanted:
            await self._stack.enter_async_context(importlib.import_module(module).running(self.core))

    def _listen(self, port: int, flag: str) -> socket.socket:
        host = self.config.host
        both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
        try:
            return socket.create_server((host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=both)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise UserError(f"cannot listen on {host}:{port} (--host, {flag}): {cause}") from None

    async def _sweep(self, proxy: Proxy, metrics: Metrics, certificate: Certificate | None) -> None:
        """Does whatever goes by the clock."""
        memory = self.core.memory
        while True:
            due = monotonic() + _SWEEP_SECONDS
            await asyncio.sleep(_SWEEP_SECONDS)
            now = monotonic()
            metrics.loop_lag.observe(max(0.0, now - due))
            for part in (proxy.watchdog, self._clients, self.core.pool):
                part.sweep(now)
            if certificate and certificate.renew():
                self._clients.tls = certificate.context
            if memory.peak > _BURST_BYTES:
                return_freed_memory()
                memory.reset_peak()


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
