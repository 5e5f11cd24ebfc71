"""The pods that the router knows, kept in step with whatever discovers them."""

import asyncio
import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Final

from cachetools import LRUCache
from yarl import URL

from router.config import Config
from router.dispatch import Dispatcher
from router.http.memory import Memory
from router.http.tls import trusting
from router.http.upstream import Connections
from router.logs import log
from router.pool.client import PodClient
from router.pool.ejection import Ejection
from router.pool.lobby import Lobby
from router.pool.pod import Endpoint, Pod
from router.pool.probes import Prober
from router.pool.quarantine import Quarantine
from router.pool.visits import Fault, Visit, Visits
from scorer.engine import Engine

# However many unknown names clients send, pods are asked for their models no faster than this.
_MODEL_LOOKS_PER_SECOND: Final = 64
_FIRST_LOOK_SECONDS: Final = 2.0
_MOST_DEPARTED_MODELS: Final = 4096


@dataclass(frozen=True, slots=True)
class _AnyModelBut:
    others: frozenset[str]

    def __contains__(self, model: object) -> bool:
        return model not in self.others


class Pool:
    def __init__(self, config: Config, dispatcher: Dispatcher, memory: Memory) -> None:
        self.pods: dict[URL, Pod] = {}
        self.owners: dict[Engine, Pod] = {}
        self.lobby = Lobby(config.scheduler)
        self._dispatcher, tls = dispatcher, trusting(config.pod_ca_file)
        self._connect = partial(Connections, config=config, tls=tls, memory=memory)
        self.client = PodClient(config, tls)
        self._prober = Prober(self.client, config.probe_interval, self)
        self._visits, self._ejection = Visits(), Ejection()
        self._quarantine = Quarantine(self._visits)
        self._watches: dict[Pod, tuple[asyncio.Task[None], asyncio.Event]] = {}
        """A pod that has left is watched until its requests have ended, in case it dies under them."""
        self._looks: list[asyncio.Task[None]] = []
        self._rechecks: dict[Pod, asyncio.Task[None]] = {}
        self._next_look_at = -math.inf
        self._departed_models: LRUCache[str, bool] = LRUCache(_MOST_DEPARTED_MODELS)

    def __len__(self) -> int:
        return len(self.pods)

    @property
    def ready(self) -> list[Pod]:
        return [pod for pod in self.pods.values() if pod.ready]

    def update(self, endpoints: Iterable[Endpoint]) -> None:
        """Make these the whole pool. Requests open on a pod that leaves go on to their end."""
        listed = {endpoint.url: endpoint for endpoint in endpoints}
        for url in self.pods.keys() - listed.keys():
            pod = self.pods.pop(url)
            log("pod removed", pod=pod.name)
            self._departed_models.update(dict.fromkeys(pod.models, True))
            pod.leave()
            self._stop_watching(pod)
        for url, endpoint in listed.items():
            if url not in self.pods:
                pod = Pod(endpoint, self._connect(url), self._dispatcher, self.owners, self.lobby.wake)
                self.pods[url], met = pod, asyncio.Event()
                log("pod added", pod=pod.name)
                self._watches[pod] = asyncio.create_task(self._prober.watch(pod, met)), met
            self.pods[url].listed_as(endpoint)

    async def first_look(self) -> None:
        """Wait, briefly, until every pod has been probed once."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_LOOK_SECONDS):
                for _, met in list(self._watches.values()):
                    await met.wait()

    def lacks(self, model: str | None) -> bool:
        """Whether a model surely does not exist, as opposed to having no pod just now."""
        return (
            model is not None
            and model not in self._departed_models
            and any(pod.ready for pod in self.pods.values())
            and all(pod.catalogue.models and model not in pod.models for pod in self.pods.values())
        )

    async def refresh_models(self) -> None:
        """Look for adapters loaded since the last look, unless that was a moment ago."""
        if (now := monotonic()) >= self._next_look_at and (pods := self.ready):
            self._next_look_at = now + len(pods) / _MODEL_LOOKS_PER_SECOND
            self._looks = [asyncio.create_task(self._prober.list_models(pod)) for pod in pods]
        if pending := [look for look in self._looks if not look.done()]:
            await asyncio.wait(pending, timeout=1.0)

    def begin_visit(self, pod: Pod, digest: int, request_id: str) -> Visit:
        visit = self._visits.begin(pod, digest, request_id)
        self._quarantine.sent(visit)
        return visit

    def end_visit(self, visit: Visit, served: bool, fault: Fault | None) -> None:
        pod = visit.pod
        self._visits.end(visit, fault)
        if served:
            self._ejection.served(pod, self._visits.served(visit.digest))
            self._quarantine.served(visit)
        elif fault:
            self._ejection.failed(visit, self._visits.failed.get(visit.digest, []))
            if fault is not Fault.BUSY and pod not in self._rechecks:
                self._rechecks[pod] = asyncio.create_task(self._prober.check_health(pod))
                self._rechecks[pod].add_done_callback(lambda _: self._rechecks.pop(pod))

    async def rechecked(self, pods: Iterable[Pod]) -> None:
        """Wait, briefly, for the health checks that follow failures on these pods."""
        if checks := [self._rechecks[pod] for pod in pods if pod in self._rechecks]:
            await asyncio.wait(checks, timeout=1.0)

    async def screen(self, digest: int) -> Pod | None:
        """`Quarantine.check`, once it is known whether the request's last failure was a pod's death."""
        if self._rechecks:
            await self.rechecked(visit.pod for visit in self._visits.failed.get(digest, ()))
        return self._quarantine.check(digest)

    def sweep(self, now: float) -> None:
        for pod in list(self._watches):
            pod.connections.close_idle(now - pod.kind.keepalive_seconds)
            self._stop_watching(pod)

    async def close(self) -> None:
        self.sweep(math.inf)
        tasks = [task for task, _ in self._watches.values()] + self._looks + list(self._rechecks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.client.close()

    def models_changed(self) -> None:
        """A pod that will not list its models is taken to serve all but the other pods' base models."""
        bases = frozenset(pod.page.model for pod in self.pods.values() if pod.page and pod.page.model)
        for pod in self.pods.values():
            pod.serve(pod.catalogue.models or (_AnyModelBut(bases - pod.models) if pod.models else None))

    def pod_died(self, pod: Pod) -> None:
        # A pod that was told to go did not crash.
        if pod.engines:
            self._quarantine.pod_died(pod, len(self.ready))

    def _stop_watching(self, pod: Pod) -> None:
        if not pod.engines and pod not in self._visits.open:
            self._watches.pop(pod)[0].cancel()
            pod.connections.close_idle(math.inf)
