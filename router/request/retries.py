"""Whether a failed attempt is followed by another, and where that may go.

A request is sent to at most three pods. One that is down and could not be reached does not count.
"""

from typing import Final

from cachetools import LRUCache

from router.pool.pod import Pod
from router.pool.visits import Fault
from router.request.exchange import Exchange

MOST_RETRIES: Final = 2
# Retries may add a fifth to a client's load, with a reserve for bursts.
_RETRIES_PER_REQUEST: Final = 0.2
_RETRY_RESERVE: Final = 200.0
_MOST_CLIENTS: Final = 4096
# Other errors, such as 501, will be the same anywhere.
_PASSING_STATUSES: Final = frozenset({429, 500, 502, 503, 504})


class Retries:
    def __init__(self) -> None:
        self._spent: LRUCache[int, float] = LRUCache(_MOST_CLIENTS)
        """By client, so that one whose requests always fail cannot use up the others' retries."""

    def earn(self, exchange: Exchange, address: str) -> None:
        if self._spent.currsize:
            client = _client(exchange, address)
            if (spent := self._spent.pop(client, 0.0) - _RETRIES_PER_REQUEST) > 0:
                self._spent[client] = spent

    async def allow(self, exchange: Exchange, error: bytes, address: str) -> bool:
        """If so, the request's placement has been narrowed to the pods that may do better."""
        pod, fault = exchange.pod, exchange.fault
        assert pod is not None
        if fault is None:
            return await _redirect(exchange, pod, error)
        if fault in (Fault.ERROR, Fault.BUSY) and exchange.status not in _PASSING_STATUSES:
            return False
        # Moving requests off a pod that is gone adds nothing to the pool's load.
        if not pod.ready or not pod.engines:
            return True
        if fault is Fault.UNREACHABLE:
            # It may have restarted in between, which is worth another try if it is the only pod.
            exchange.placement.tried += [pod] if exchange.placement.has_choice(besides=pod) else []
            return True
        exchange.placement.tried += [] if fault is Fault.STALE else [pod]
        return fault is not Fault.SILENT and self._spend(_client(exchange, address))

    def _spend(self, client: int) -> bool:
        spent = self._spent.get(client, 0.0) + 1
        if spent <= _RETRY_RESERVE:
            self._spent[client] = spent
        return spent <= _RETRY_RESERVE


def _client(exchange: Exchange, address: str) -> int:
    return hash((exchange.caller.tenant.id, address))


async def _redirect(exchange: Exchange, pod: Pod, error: bytes) -> bool:
    """Whether the pod refused only because it lacks something that another may have."""
    placement, own = exchange.placement, pod.catalogue
    if exchange.status == 400 and pod.kind.says_too_long(error):
        limit = own.context_limit or 0
        placement.allowed = lambda other: (other.catalogue.context_limit or limit + 1) > limit
    elif exchange.status != 404:
        return False
    elif exchange.arrival.prompt.previous_response_id:
        # Another replica may since have said where the response is.
        return placement.maker() not in (None, *pod.engines.values())
    else:
        await exchange.core.pool.refresh_models()
    placement.tried.append(pod)
    return placement.has_choice(besides=pod)
