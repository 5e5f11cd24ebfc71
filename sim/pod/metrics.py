"""/metrics, with vLLM's names and labels."""

import itertools
import time
from collections.abc import Iterator

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from sim.pod.backend import BACKEND, Backend
from sim.pod.live import FIRST_TOKEN_BUCKETS, LiveEngine

routes = web.RouteTableDef()
# vLLM gives the offload tier's size in GiB. This is the default profile's 128 KiB a token.
_TOKENS_PER_GIB = 8192

# A family's name and type, the sample's suffix, its own labels, and its value.
_Sample = tuple[str, str, str, dict[str, str], float]


@routes.get("/metrics")
async def metrics(request: web.Request) -> web.Response:
    page = generate_latest(_PodCollector(request.app[BACKEND]))
    return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


class _PodCollector(Collector):
    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def collect(self) -> list[Metric]:
        families: dict[str, Metric] = {}
        for name, kind, suffix, labels, value in self._samples():
            if name not in families:
                families[name] = Metric(name, "As in vLLM.", kind)
            families[name].add_sample(name + suffix, labels, value)
        return list(families.values())

    def _samples(self) -> Iterator[_Sample]:
        backend = self.backend
        yield "process_start_time_seconds", "gauge", "", {}, backend.started_at
        for rank, engine in enumerate(backend.engines):
            shared = {"engine": str(rank), "model_name": backend.config.model}
            for name, kind, suffix, labels, value in _engine_samples(engine):
                yield f"vllm:{name}", kind, suffix, shared | labels, value
            yield "vllm:cache_config_info", "gauge", "", {"engine": str(rank), **self._cache_config()}, 1
        if backend.adapters:
            yield "vllm:lora_requests_info", "gauge", "", self._adapters_in_use(), time.time()

    def _cache_config(self) -> dict[str, str]:
        config, engine = self.backend.config, self.backend.engines[0].model
        settings = {
            "block_size": engine.block_size,
            "cache_dtype": "auto",
            "enable_prefix_caching": True,
            "kv_cache_size_tokens": engine.num_gpu_blocks * engine.block_size,
            "kv_offloading_size": config.profile.offload_tokens / _TOKENS_PER_GIB or None,
            "mamba_cache_mode": "none",
            # As in vLLM, every engine reports the sum over all of them.
            "num_gpu_blocks": engine.num_gpu_blocks * config.data_parallel,
            "num_gpu_blocks_override": config.blocks,
            "sliding_window": None,
        }
        return {name: str(value) for name, value in settings.items()}

    def _adapters_in_use(self) -> dict[str, str]:
        adapters = self.backend.adapters
        jobs = [job for engine in self.backend.engines for job in engine.jobs if job.model in adapters]
        running = {job.model for job in jobs if job.sequences[0].request.admission}
        waiting = {job.model for job in jobs if not job.sequences[0].request.admission}
        return {
            "max_lora": str(len(adapters)),
            "running_lora_adapters": ",".join(sorted(running)),
            "waiting_lora_adapters": ",".join(sorted(waiting)),
        }


def _engine_samples(engine: LiveEngine) -> Iterator[_Sample]:
    stats = engine.stats()
    yield "num_requests_running", "gauge", "", {}, stats.running
    yield "num_requests_waiting", "gauge", "", {}, stats.waiting
    yield "num_requests_waiting_by_reason", "gauge", "", {"reason": "capacity"}, stats.waiting
    yield "kv_cache_usage_perc", "gauge", "", {}, stats.pinned_share
    for name, value in (
        ("prefix_cache_queries", stats.queries),
        ("prefix_cache_hits", stats.hits),
        ("external_prefix_cache_queries", stats.external_queries),
        ("external_prefix_cache_hits", stats.external_hits),
        ("num_preemptions", stats.preemptions),
        ("prompt_tokens", engine.prompt_tokens),
        ("prompt_tokens_cached", engine.cached_tokens),
        ("generation_tokens", engine.generated_tokens()),
    ):
        yield name, "counter", "_total", {}, value
    local = engine.cached_tokens - engine.external_tokens
    for name, source, value in (
        ("prompt_tokens_by_source", "local_compute", engine.prompt_tokens - engine.cached_tokens),
        ("prompt_tokens_by_source", "local_cache_hit", local),
        ("prompt_tokens_by_source", "external_kv_transfer", engine.external_tokens),
        ("prompt_tokens_cached_by_source", "device", local),
        ("prompt_tokens_cached_by_source", "host", engine.external_tokens),
    ):
        yield name, "counter", "_total", {"source": source}, value
    for reason, value in engine.finished.items():
        yield "request_success", "counter", "_total", {"finished_reason": reason}, value
    name = "time_to_first_token_seconds"
    for bound, count in zip(
        FIRST_TOKEN_BUCKETS, itertools.accumulate(engine.first_token_counts), strict=True
    ):
        yield name, "histogram", "_bucket", {"le": floatToGoString(bound)}, count  # type: ignore[no-untyped-call]
    yield name, "histogram", "_count", {}, stats.first_tokens
    yield name, "histogram", "_sum", {}, engine.first_token_seconds
