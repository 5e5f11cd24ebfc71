"""vLLM's probes, headers and errors."""

import re
from collections.abc import Mapping
from typing import Final

import msgspec

from router.engines.interface import Ask, Catalogue, Page
from router.engines.vllm.metrics import read_page
from router.engines.vllm.replies import VllmReply
from scorer.prompt.formats import Api

# Before 0.12 the rank header is ignored, and before 0.14 a request id that is still running is refused.
_OLDEST_VERSION: Final = (0, 14)
_RELEASE: Final = re.compile(rb'"version": ?"((\d{1,4})\.(\d{1,4})\.\d{1,4})')
_TOO_LONG: Final = re.compile(rb"context length|model length|max_model_len")
_WANTS_KEY: Final = (401, 403)


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class Vllm:
    port = 8000
    keepalive_seconds = 4.0  # It closes them after 5.
    fixes: Mapping[str, str] = {
        "prefix_caching_off": "Start vLLM with --enable-prefix-caching.",
        "asleep": "Call the pod's /wake_up when it should serve again.",
        "outdated": "Use vLLM {}.{} or newer. Older ones may ignore the choice of a data-parallel rank, and "
        "refuse a request whose id is still running.".format(*_OLDEST_VERSION),
        "no_metrics": "Let the router read /metrics, and start vLLM without --disable-log-stats.",
        "cached_tokens_off": "Start vLLM with --enable-prompt-tokens-details.",
        "unequal_caches": "Unless it is meant, give them the same GPU, --gpu-memory-utilization and "
        "--kv-cache-dtype. Keep --ledger-tokens at auto, which sizes each ledger for its pod.",
        "cache_wiped": "Find what calls /reset_prefix_cache or /sleep, or updates the weights.",
    }

    read_page = staticmethod(read_page)

    async def health(self, ask: Ask) -> str:
        status = (await ask("health")).status
        if status < 300 or status in (*_WANTS_KEY, 429):
            return ""
        # It may be an engine that lacks this route, or no engine at all.
        if status < 500:
            if (await ask("v1/models")).status in (200, *_WANTS_KEY):
                return ""
            if await self.metrics(ask, 0.0):
                return ""
        return f"status {status}"

    async def catalogue(self, ask: Ask) -> Catalogue:
        answer = await ask("v1/models")
        if answer.status in _WANTS_KEY:
            raise PermissionError
        listed = msgspec.json.decode(answer.body, type=_Models, strict=False).data
        limit = max((model.max_model_len or 0 for model in listed), default=0)
        return Catalogue(frozenset(model.id for model in listed) or None, limit if limit > 0 else None)

    async def metrics(self, ask: Ask, taken_at: float) -> Page | None:
        answer = await ask("metrics")
        page = read_page(answer.body, taken_at) if answer.status == 200 else None
        return page if page and page.engines else None

    async def outdated_version(self, ask: Ask) -> str | None:
        release = _RELEASE.search((await ask("version")).body)
        # A build from source without tags calls itself 0.1.
        if release and (0, 1) < (int(release[2]), int(release[3])) < _OLDEST_VERSION:
            return release[1].decode()
        return None

    def rank_headers(self, position: int) -> dict[str, str]:
        """Under --data-parallel-hybrid-lb the metrics give global ranks, but the header takes local ones."""
        return {"X-data-parallel-rank": str(position)}

    def priority_headers(self, priority: int) -> dict[str, str]:
        return {"X-Vllm-Priority": str(-priority)}

    def watch_reply(self, api: Api, streamed: bool) -> VllmReply:
        return VllmReply(api, streamed)

    def says_too_long(self, error: bytes) -> bool:
        return _TOO_LONG.search(error) is not None
