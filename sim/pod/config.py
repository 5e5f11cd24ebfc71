from dataclasses import dataclass, field

from sim.engine import Profile


@dataclass(frozen=True)
class PodConfig:
    model: str = "m"
    block_size: int = 16
    blocks: int | None = None  # vLLM's num_gpu_blocks, per engine; None takes it from the profile
    time_scale: float = 1.0  # multiplies modelled time; 0 answers at once
    profile: Profile = field(default_factory=Profile)
    data_parallel: int = 1
    max_model_len: int = 131_072  # lowered to what the cache holds
    max_queued: int | None = None
    report_cached_tokens: bool = True
    store_responses: bool = False
    api_key: str | None = None
    loras: tuple[str, ...] = ()
