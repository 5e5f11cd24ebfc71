"""/v1/models, merged over the pool."""

import asyncio
from collections.abc import Mapping

import msgspec
from multidict import CIMultiDict

from router.core import Core
from router.errors import Refusal
from router.exchange import Exchange
from router.probes import FAILURES, ModelList, fetch
from router.wire import passed_on


async def list_models(core: Core, exchange: Exchange, client_headers: Mapping[str, str]) -> tuple[int, bytes]:
    """Pods are asked with the client's own credentials, one pod for each distinct list."""
    pool = core.pool
    await pool.refresh_models()
    pods = {pod.models or pod: pod for pod in sorted(pool.ready, key=lambda pod: not pod.ejected)}
    raw = ((name.encode(), value.encode(errors="replace")) for name, value in client_headers.items())
    headers = CIMultiDict((name.decode(), value.decode()) for name, value in passed_on(raw))
    headers.popall("Accept-Encoding", None)
    asked = (fetch(pool.keyless_session, pod, "v1/models", headers) for pod in pods.values())
    models: dict[str, object] = {}
    refusal = None
    for answer in await asyncio.gather(*asked, return_exceptions=True):
        if isinstance(answer, tuple):
            try:
                listed = msgspec.json.decode(answer[1], type=ModelList).data
                models = {str(model.get("id")): model for model in listed} | models
            except FAILURES:
                refusal = answer if answer[0] >= 400 else refusal
    exchange.outcome = "ok" if models else "rejected"
    if models:
        return 200, msgspec.json.encode({"object": "list", "data": list(models.values())})
    if refusal:
        return refusal
    raise Refusal(503, "no_pod", "No pod is ready to list its models.")
