"""Which pods a request may go to, and what happens when none of them can serve it."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic
from typing import Final

from msgspec.structs import replace

from router.http.memory import Body
from router.pool.pod import Pod
from router.refusals import Outcome, Refusal
from router.request.arrival import Arrival
from router.request.core import Core
from router.request.on_behalf import unknown_model
from router.tenants.roster import Caller
from scorer.classes import ServiceClass
from scorer.engine import Engine
from scorer.events import Request
from scorer.prompt.formats import Api

# A response's id can reach another replica before the news of whose it is.
_REPLICA_LAG_SECONDS: Final = 0.25
_BACK_OFF: Final = {"Retry-After": "5"}


class Placement:
    __slots__ = (
        "_arrival",
        "_caller",
        "_core",
        "_held",
        "_looked",
        "allowed",
        "request",
        "tried",
        "waited_seconds",
    )

    def __init__(self, core: Core, arrival: Arrival, caller: Caller, held: Body) -> None:
        self._core, self._arrival, self._caller, self._held = core, arrival, caller, held
        prompt, generates = arrival.prompt, arrival.route.api is not Api.OTHER
        model = None if not prompt.readable and core.pool.lacks(prompt.model) else prompt.model
        stream, max_tokens = (prompt.stream, prompt.max_tokens) if generates else (False, 1)
        self.request = Request(
            prompt.chain,
            model,
            stream,
            max_tokens,
            arrival.body_bytes,
            prompt.plain_usage,
            generates,
            caller.service_class,
            caller.tenant,
            prompt.urgency,
        )
        self.allowed: Callable[[Pod], bool] | None = None
        self.tried: list[Pod] = []
        """Pods that failed it and stayed up."""
        self.waited_seconds = 0.0
        self._looked = False

    def maker(self) -> Engine | None:
        """Of the stored response that the request names. If that has left, any pod will say so."""
        stored = self._arrival.prompt.previous_response_id
        origin = stored and self._core.stored_responses.origin(stored)
        if not origin:
            return None
        name, owners = origin.engine, self._core.pool.owners.items()
        return next((engine for engine, pod in owners if engine.name == name and self._allows(pod)), None)

    async def check_owner(self) -> None:
        """Pods see one key for all tenants, so only the router can keep their stored responses apart."""
        stored, owner = self._arrival.prompt.previous_response_id, self._caller.owner
        if not stored:
            return
        origin_of = self._core.stored_responses.origin
        if owner and self._core.config.redis and not origin_of(stored):
            await asyncio.sleep(_REPLICA_LAG_SECONDS)
        origin = origin_of(stored)
        if owner != (origin.owner if origin else ""):
            raise Refusal(404, Outcome.REJECTED, f"Response with id '{stored[:256]}' not found.")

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
            if await core.on_behalf.is_refused(core.on_behalf.headers_of(self._caller, self._held.headers)):
                self.request = replace(self.request, model=None)
            return
        if model and pool.lacks(model):
            raise unknown_model(model)
        await self.wait_for_change()

    async def wait_for_change(self) -> None:
        core, size, tenant = self._core, self._arrival.body_bytes, self._caller.tenant
        has_room = core.config.scheduler.has_room_to_wait
        while not has_room(core.waiting_requests, core.waiting_bytes, size):
            if not (has_room(0, 0, size) and core.displace(tenant, size, line_full())):
                raise line_full()
        began, left = monotonic(), core.config.pod_wait - self.waited_seconds
        try:
            await core.pool.lobby.wait(tenant, self._held, size, left if left < math.inf else None)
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
