"""Which pods a request may go to, and what happens when none of them can serve it."""

import math
from collections.abc import Callable
from time import monotonic
from typing import Final

from msgspec.structs import replace

from router.http.headers import Headers
from router.pool.pod import Pod
from router.refusals import Outcome, Refusal
from router.request.arrival import Arrival
from router.request.core import Core
from router.request.on_behalf import unknown_model
from scorer.classes import ServiceClass
from scorer.engine import Engine
from scorer.events import Request
from scorer.prompt.formats import Api

_BACK_OFF: Final = {"Retry-After": "5"}


class Placement:
    __slots__ = ("_arrival", "_core", "_headers", "_looked", "allowed", "request", "tried", "waited_seconds")

    def __init__(self, core: Core, arrival: Arrival, headers: Headers) -> None:
        self._core, self._arrival, self._headers = core, arrival, headers
        prompt, generates = arrival.prompt, arrival.route.api is not Api.OTHER
        model = None if not prompt.readable and core.pool.lacks(prompt.model) else prompt.model
        stream, max_tokens = (prompt.stream, prompt.max_tokens) if generates else (False, 1)
        self.request = Request(
            prompt.chain, model, stream, max_tokens, arrival.body_bytes, prompt.plain_usage, generates
        )
        self.allowed: Callable[[Pod], bool] | None = None
        self.tried: list[Pod] = []
        """Pods that failed it and stayed up."""
        self.waited_seconds = 0.0
        self._looked = False

    def maker(self) -> Engine | None:
        """Of the stored response that the request names. If that has left, any pod will say so."""
        stored = self._arrival.prompt.previous_response_id
        name = stored and self._core.stored_responses.maker(stored)
        if not name:
            return None
        owners = self._core.pool.owners.items()
        return next((engine for engine, pod in owners if engine.name == name and self._allows(pod)), None)

    def engines(self, preferred: Pod | None) -> list[Engine] | None:
        """None if any will do."""
        if maker := self.maker():
            return [maker]
        if preferred and self._can_go_to(preferred):
            return list(preferred.engines.values())
        if self.allowed:
            return [engine for engine, pod in self._core.pool.owners.items() if self.allowed(pod)]
        return None

    def has_choice(self, besides: Pod) -> bool:
        return any(pod is not besides and self._can_go_to(pod) for pod in self._core.pool.pods.values())

    async def wait_for_a_pod(self) -> None:
        """Call it when the scheduler has no engine. It returns when there may be one, or refuses."""
        core, pool, model = self._core, self._core.pool, self.request.model
        maker = self.maker()
        if (not maker or maker.ready) and any(pod.ready and pod.serves(model) for pod in pool.pods.values()):
            raise _no_pod()
        if model and pool.ready and not self._looked:
            self._looked = True
            await pool.refresh_models()
            if await core.on_behalf.is_refused(self._headers):
                self.request = replace(self.request, model=None)
            return
        if model and pool.lacks(model):
            raise unknown_model(model)
        await self.wait_for_change()

    async def wait_for_change(self) -> None:
        core, size = self._core, self._arrival.body_bytes
        if not core.config.scheduler.has_room_to_wait(core.waiting_requests, core.waiting_bytes, size):
            raise line_full()
        began, left = monotonic(), core.config.pod_wait - self.waited_seconds
        try:
            await core.pool.lobby.wait(size, left if left < math.inf else None)
        except TimeoutError:
            raise _no_pod() from None
        finally:
            self.waited_seconds += monotonic() - began

    def _allows(self, pod: Pod) -> bool:
        return self.allowed is None or self.allowed(pod)

    def _can_go_to(self, pod: Pod) -> bool:
        return pod.ready and pod.serves(self.request.model) and self._allows(pod) and pod not in self.tried


def line_full() -> Refusal:
    message = "The router's waiting line is full (--max-waiting)."
    return Refusal(429, Outcome.LINE_FULL, message, _BACK_OFF)


def expired(service_class: ServiceClass) -> Refusal:
    message = (
        f"No pod had room within {service_class.refuse_after:g} s, "
        f"which is as long as class {service_class.name} may wait (refuse_after)."
    )
    return Refusal(429, Outcome.EXPIRED, message, _BACK_OFF)


def _no_pod() -> Refusal:
    return Refusal(503, Outcome.NO_POD, "No pod is ready for this request (--pod-wait).")
