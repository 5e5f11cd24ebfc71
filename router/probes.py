"""The router's own questions to a pod: its health, its metrics and its models."""

import asyncio
import errno
import random
from collections.abc import Awaitable, Callable, Mapping
from time import monotonic
from typing import Final

import aiohttp
import msgspec

from router.config import MIB, Config
from router.logs import log_fault, warn
from router.pod import Pod
from router.scrape import read_page
from router.upstream import KEEPALIVE_SECONDS

TIMEOUT_SECONDS: Final = 5.0
_LARGEST_PAGE: Final = 16 * MIB
_HEALTH_INTERVALS: Final = 2
_MODELS_INTERVALS: Final = 5
_IDLE_SCRAPES_PER_INTERVAL: Final = 64
FAILURES: Final = (aiohttp.ClientError, OSError, ValueError, RecursionError)


class ModelList(msgspec.Struct):
    data: list[dict[str, object]]


def new_session(config: Config, headers: Mapping[str, str] | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=config.connect_timeout),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers=headers,
        skip_auto_headers=("Accept-Encoding",),
        auto_decompress=False,
    )


async def fetch(
    session: aiohttp.ClientSession, pod: Pod, path: str, headers: Mapping[str, str] | None = None
) -> tuple[int, bytes]:
    async with (
        asyncio.timeout(TIMEOUT_SECONDS),
        session.get(pod.url / path, allow_redirects=False, headers=headers) as response,
    ):
        body = bytearray()
        async for chunk in response.content.iter_any():
            body += chunk
            if len(body) > _LARGEST_PAGE:
                raise ValueError("the page is too large")
        return response.status, bytes(body)


class Prober:
    def __init__(
        self, config: Config, pool_size: Callable[[], int], models_changed: Callable[[], None]
    ) -> None:
        # A session of its own, so that the key can never reach a client's request.
        key = config.probe_api_key
        self._session = new_session(config, headers={"Authorization": f"Bearer {key}"} if key else None)
        self._interval = config.probe_interval
        self._pool_size = pool_size
        self._models_changed = models_changed

    async def close(self) -> None:
        await self._session.close()

    async def watch(self, pod: Pod, met: asyncio.Event) -> None:
        """Probe until cancelled. `met` is set once the first look is over."""
        await self.check_health(pod)
        met.set()
        async with asyncio.TaskGroup() as group:
            group.create_task(
                self._repeat(self.check_health, pod, lambda: _HEALTH_INTERVALS if pod.healthy else 1)
            )
            group.create_task(self._repeat(self.list_models, pod, lambda: _MODELS_INTERVALS))
            group.create_task(self._repeat(self._scrape_if_due, pod, lambda: 1))

    async def list_models(self, pod: Pod) -> None:
        try:
            status, body = await fetch(self._session, pod, "v1/models")
            if status in (401, 403) and not pod.healthy:
                warn("pod wants a key to list its models; set --probe-api-key", pod=pod.name)
            listed = msgspec.json.decode(body, type=ModelList).data
        except FAILURES:
            return
        models = frozenset(str(model.get("id")) for model in listed) or None
        if models != pod.models:
            pod.models = models
            self._models_changed()

    async def _repeat(
        self, probe: Callable[[Pod], Awaitable[None]], pod: Pod, intervals: Callable[[], int]
    ) -> None:
        while True:
            await asyncio.sleep(self._interval * intervals() * random.uniform(0.9, 1.1))
            if pod.healthy or probe == self.check_health:
                try:
                    await probe(pod)
                except Exception:
                    # A fault in one probe must not end them all.
                    log_fault("probe failed", pod=pod.name)

    async def check_health(self, pod: Pod) -> None:
        # A second try at once keeps one lost packet from taking a pod out.
        for _ in range(2):
            refused = False
            try:
                status, _ = await fetch(self._session, pod, "health")
                reason = f"status {status}" if status >= 500 else ""
            except FAILURES as error:
                reason = type(error).__name__
                refused = isinstance(error, OSError) and error.errno == errno.ECONNREFUSED
            if not reason:
                break
        if not reason and not pod.healthy:
            # It may have restarted, with other models and an empty cache. A hung page must not keep it out.
            looks = [asyncio.ensure_future(self.list_models(pod)), asyncio.ensure_future(self._scrape(pod))]
            try:
                await asyncio.wait(looks, timeout=1.0)
            finally:
                for look in looks:
                    look.cancel()
        pod.set_healthy(not reason, reason, refused)

    async def _scrape_if_due(self, pod: Pod) -> None:
        idle_interval = self._interval * self._pool_size() / _IDLE_SCRAPES_PER_INTERVAL
        if monotonic() - pod.scraped_at > idle_interval or any(e.active for e in pod.engines.values()):
            await self._scrape(pod)

    async def _scrape(self, pod: Pod) -> None:
        taken_at = monotonic()
        try:
            status, body = await fetch(self._session, pod, "metrics")
        except FAILURES:
            return
        if status == 200:
            model = pod.page and pod.page.model
            pod.scraped(read_page(body, taken_at))
            if pod.page and pod.page.model != model:
                self._models_changed()
