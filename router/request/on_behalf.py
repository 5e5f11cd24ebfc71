"""What the router asks pods in a client's name, so that its own replies match theirs."""

import asyncio
import contextlib
from time import monotonic
from typing import Any, Final

import msgspec
from cachetools import LRUCache, TTLCache
from xxhash import xxh3_128_intdigest

from router.engines.interface import Answer
from router.http.headers import Headers
from router.pool.client import FAILURES
from router.pool.pool import Pool
from router.refusals import Outcome, Refusal
from router.request.routes import STEERING_HEADERS
from router.tenants.roster import CREDENTIAL_HEADERS, Caller

_NOT_ASKED_WITH: Final = (*STEERING_HEADERS, b"accept-encoding", b"content-", b"x-request-id", b"trace")
_KEY_TRUSTED_SECONDS: Final = 5
_CORS_FRESH_SECONDS: Final = 60
_CORS_PATIENCE_SECONDS: Final = 1.0
_MOST_REMEMBERED: Final = 1024
_LONGEST_ORIGIN: Final = 512


class _ModelList(msgspec.Struct):
    data: list[dict[str, Any]]


class OnBehalf:
    def __init__(self, pool: Pool, pod_key: str | None) -> None:
        self._pool = pool
        self.credentials = {"Authorization": f"Bearer {pod_key}"} if pod_key else {}
        """What pods get in place of a key that the router has checked."""
        self._refused: TTLCache[int, bool] = TTLCache(_MOST_REMEMBERED, _KEY_TRUSTED_SECONDS)
        self._cors: LRUCache[tuple[str, bool], tuple[float, dict[str, str]]] = LRUCache(_MOST_REMEMBERED)

    def headers_of(self, caller: Caller, headers: Headers) -> Headers:
        """A client's headers, as pods may see them."""
        if not caller.account.keyed:
            return headers
        own = [(name.encode(), value.encode()) for name, value in self.credentials.items()]
        return Headers(headers.passed_on(CREDENTIAL_HEADERS) + own)

    async def list_models(self, headers: Headers, only: str | None) -> tuple[int, bytes]:
        """The pods' lists, merged. Of two entries for one model, the one with the longer context is given."""
        await self._pool.refresh_models()
        answers, entries = await self._lists(headers), []
        for answer in answers:
            with contextlib.suppress(*FAILURES):
                entries += msgspec.json.decode(answer.body, type=_ModelList).data
        models: dict[str, dict[str, Any]] = {}
        for entry in entries:
            name = str(entry.get("id"))
            models[name] = max(models.get(name, entry), entry, key=_context_limit)
        if only in models:
            return 200, msgspec.json.encode(models[only])
        if models and only:
            raise unknown_model(only)
        if models:
            return 200, msgspec.json.encode({"object": "list", "data": list(models.values())})
        if refusal := next((answer for answer in answers if answer.status >= 400), None):
            return refusal.status, refusal.body
        raise Refusal(503, Outcome.NO_POD, "No pod is ready to list its models.")

    async def is_refused(self, headers: Headers) -> bool:
        """Whether the pods turn this client away. It must then not learn which models exist."""
        key = xxh3_128_intdigest(repr(headers.passed_on(_NOT_ASKED_WITH)).encode())
        if (refused := self._refused.get(key)) is None:
            statuses = {answer.status for answer in await self._lists(headers)}
            refused = 200 not in statuses and not statuses.isdisjoint((401, 403))
            if statuses:
                self._refused[key] = refused
        return refused

    async def cors_headers(self, client: Headers) -> dict[str, str]:
        """What the pods add to a reply for this client's origin. With no pod, the last answer stands."""
        key = origin, with_cookie = client.get(b"origin")[:_LONGEST_ORIGIN], bool(client.get(b"cookie"))
        fresh_until, headers = self._cors.get(key, (0.0, {}))
        if monotonic() > fresh_until and (pods := self._pool.ready):
            asked = [(b"Origin", origin.encode("latin-1"))] + [(b"Cookie", b"a=b")] * with_cookie
            with contextlib.suppress(*FAILURES):
                async with asyncio.timeout(_CORS_PATIENCE_SECONDS):
                    given = (await self._pool.client.ask(pods[0], "version", asked)).headers.items()
                headers = {
                    n: v
                    for n, v in given
                    if n.lower().startswith(("access-control-", "vary")) and v.isascii()
                }
            self._cors[key] = monotonic() + _CORS_FRESH_SECONDS, headers
        return headers

    async def _lists(self, headers: Headers) -> list[Answer]:
        """From one pod for each distinct catalogue."""
        ready = sorted(self._pool.ready, key=lambda pod: not pod.ejected)
        pods = {pod.catalogue if pod.catalogue.models else pod: pod for pod in ready}
        asked = (
            self._pool.client.ask(pod, "v1/models", headers.passed_on(_NOT_ASKED_WITH))
            for pod in pods.values()
        )
        return [
            each for each in await asyncio.gather(*asked, return_exceptions=True) if isinstance(each, Answer)
        ]


def unknown_model(model: str) -> Refusal:
    return Refusal(404, Outcome.UNKNOWN_MODEL, f"The model `{model[:256]}` does not exist.")


def _context_limit(entry: dict[str, Any]) -> int:
    return limit if isinstance(limit := entry.get("max_model_len"), int) else 0
