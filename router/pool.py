"""The pods that the router knows, kept in step with whatever discovers them."""

import asyncio
import math
from collections.abc import Iterable
from dataclasses import dataclass
from time import monotonic
from typing import Final

from yarl import URL

from router.config import Config
from router.dispatch import Dispatcher
from router.logs import log
from router.pod import Pod
from router.probes import Prober, new_session
from scorer.engine import Engine

# However many unknown names clients send, pods are asked for their models no faster than this.
_MODEL_LOOKS_PER_SECOND: Final = 64
_FIRST_LOOK_SECONDS: Final = 2.0


@dataclass(frozen=True, slots=True)
class Endpoint:
    url: URL
    ready: bool = True
    """An endpoint that is listed but not ready keeps its ledger."""
    incarnation: str = ""
    """A new value at the same address means a new process, with an empty cache."""


@dataclass(frozen=True, slots=True)
class _AnyModelBut:
    others: frozenset[str]

    def __contains__(self, model: object) -> bool:
        return model not in self.others


class Pool:
    def __init__(self, config: Config, dispatcher: Dispatcher) -> None:
        self.pods: dict[URL, Pod] = {}
        self.owners: dict[Engine, Pod] = {}
        self.keyless_session = new_session(config)
        """For asking a pod something on a client's behalf."""
        self._dispatcher = dispatcher
        self._prober = Prober(config, lambda: len(self.pods), self._assign_models)
        self._watches: dict[Pod, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._looks: list[asyncio.Task[None]] = []
        self._rechecks: dict[Pod, asyncio.Task[None]] = {}
        self._next_look_at = -math.inf

    @property
    def ready(self) -> list[Pod]:
        return [pod for pod in self.pods.values() if pod.ready]

    def update(self, endpoints: Iterable[Endpoint]) -> None:
        """Make these the whole pool. Requests open on a pod that leaves go on to their end."""
        listed = {endpoint.url: endpoint for endpoint in endpoints}
        for url in self.pods.keys() - listed.keys():
            pod = self.pods.pop(url)
            log("pod removed", pod=pod.name)
            self._watches.pop(pod)[0].cancel()
            pod.set_ranks([])
        for url, endpoint in listed.items():
            if url not in self.pods:
                pod = self.pods[url] = Pod(url, self._dispatcher, self.owners)
                pod.incarnation = endpoint.incarnation
                log("pod added", pod=pod.name)
                met = asyncio.Event()
                self._watches[pod] = asyncio.create_task(self._prober.watch(pod, met)), met
            pod = self.pods[url]
            if pod.incarnation != endpoint.incarnation:
                pod.incarnation = endpoint.incarnation
                pod.restarted()
            if pod.wanted != endpoint.ready:
                pod.wanted = endpoint.ready
                pod.publish()

    async def first_look(self) -> None:
        """Wait, briefly, until every pod has been probed once."""
        try:
            async with asyncio.timeout(_FIRST_LOOK_SECONDS):
                for _, met in list(self._watches.values()):
                    await met.wait()
        except TimeoutError:
            pass

    async def refresh_models(self) -> None:
        """Look for adapters loaded since the last look, unless that was a moment ago."""
        if (now := monotonic()) >= self._next_look_at and (pods := self.ready):
            self._next_look_at = now + len(pods) / _MODEL_LOOKS_PER_SECOND
            self._looks = [asyncio.create_task(self._prober.list_models(pod)) for pod in pods]
        if pending := [look for look in self._looks if not look.done()]:
            await asyncio.wait(pending, timeout=1.0)

    async def recheck(self, pod: Pod) -> None:
        """Check a pod's health now, and wait briefly for the result."""
        if pod not in self._rechecks:
            self._rechecks[pod] = asyncio.create_task(self._prober.check_health(pod))
            self._rechecks[pod].add_done_callback(lambda _: self._rechecks.pop(pod))
        await asyncio.wait([self._rechecks[pod]], timeout=1.0)

    def lacks(self, model: str | None) -> bool:
        """Whether the pool is up and no pod in it, ready or not, serves this model."""
        pods = self.pods.values()
        return (
            model is not None
            and any(pod.ready for pod in pods)
            and not any(model in (pod.models or ()) or (pod.page and pod.page.model == model) for pod in pods)
            and not any(pod.ready and pod.models is None for pod in pods)
        )

    async def close(self) -> None:
        tasks = [task for task, _ in self._watches.values()] + self._looks + list(self._rechecks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._prober.close()
        await self.keyless_session.close()

    def _assign_models(self) -> None:
        """A pod that will not list its models still names its base model in its metrics."""
        bases = {pod: pod.page.model for pod in self.pods.values() if pod.page and pod.page.model}
        named = frozenset(bases.values())
        for pod in self.pods.values():
            pod.serve(pod.models or (_AnyModelBut(named - {bases[pod]}) if pod in bases else None))
