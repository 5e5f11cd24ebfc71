"""What keeps retries from making things worse: a budget, and a memory of requests that crash pods."""

from time import monotonic
from typing import Final

from cachetools import TTLCache
from xxhash import xxh3_128_intdigest

from router.errors import Refusal
from router.logs import warn
from router.pod import Pod

MOST_RETRIES: Final = 2
# Retries may add a fifth to the pool's load, with a reserve for bursts.
_RETRIES_PER_REQUEST: Final = 0.2
_RETRY_RESERVE: Final = 200.0
QUARANTINE_SECONDS: Final = 300
_MOST_SUSPECTS: Final = 4096


class Budget:
    def __init__(self) -> None:
        self._left = _RETRY_RESERVE

    def earn(self) -> None:
        if self._left < _RETRY_RESERVE:
            self._left += _RETRIES_PER_REQUEST

    def spend(self) -> bool:
        allowed = self._left >= 1
        self._left -= allowed
        return allowed


class Quarantine:
    """Many requests are on a pod when it dies. One that then moves to a second pod, which dies too, is
    probably the cause, and neither the router's retries nor its client's may take it to a third."""

    def __init__(self) -> None:
        self._suspects: TTLCache[int, tuple[str, float]] = TTLCache(_MOST_SUSPECTS, QUARANTINE_SECONDS)
        self._barred: TTLCache[int, bool] = TTLCache(_MOST_SUSPECTS, QUARANTINE_SECONDS)
        self._in_use_until = 0.0

    def pod_died(self, pod: Pod, body: bytes, sent_at: float, request_id: str) -> None:
        digest, now = xxh3_128_intdigest(body), monotonic()
        self._in_use_until = now + QUARANTINE_SECONDS
        first_pod, died_at = self._suspects.setdefault(digest, (pod.name, now))
        if first_pod != pod.name and died_at <= sent_at:
            warn("request quarantined", id=request_id, pods=[first_pod, pod.name])
            self._barred[digest] = True

    def check(self, body: bytes) -> int | None:
        """Refuse a barred body. While there are suspects, give its digest."""
        if monotonic() > self._in_use_until:
            return None
        digest = xxh3_128_intdigest(body)
        if digest in self._barred:
            message = (
                "Two pods in turn went down while serving this request, "
                f"so it is refused for {QUARANTINE_SECONDS // 60} minutes."
            )
            raise Refusal(422, "quarantined", message)
        return digest

    def succeeded(self, digest: int) -> None:
        self._suspects.pop(digest, None)
