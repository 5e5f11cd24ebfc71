"""Everything about a replay but the trace and the policy."""

from dataclasses import dataclass, field
from enum import StrEnum

from msgspec.structs import replace

from scorer.errors import UserError
from sim.engine.profile import Profile
from sim.engine.scheduler import Engine
from sim.traces.trace import Trace

CONVERSATIONS_PER_POD = 5


class Feedback(StrEnum):
    """What a reply tells the router, besides its own length."""

    CACHED = "cached"  # prompt tokens, and how many were cached
    COUNTS = "counts"  # prompt tokens
    COUNTERS = "counters"  # nothing: only the pod's metrics speak


@dataclass(frozen=True, slots=True)
class Slo:
    ttft: float = 5.0
    token_seconds: float = 0.1  # the mean for tokens after the first


@dataclass(frozen=True, slots=True, kw_only=True)
class Setup:
    pods: int = 8
    profile: Profile = field(default_factory=Profile)
    pod_speeds: tuple[float, ...] = (1.0,)
    """Relative to the profile, and repeated over the pods."""
    block_tokens: int | None = None
    """None takes the trace's."""
    speed: float = 1.0
    concurrency: int | None = None
    """Set for a timestamped trace, it keeps this many requests in flight and ignores their times."""
    feedback: Feedback = Feedback.COUNTS
    unstreamed_share: float = 0.0
    bypass_share: float = 0.0
    """Requests that go straight to a random pod. The figures leave them out."""
    advertised_ratio: float = 1.0
    """The cache size that pods report, over the true one."""
    slo: Slo = Slo()
    seed: int = 0

    def slots(self, trace: Trace) -> int | None:
        """How many conversations run at once, or None if requests arrive by the clock."""
        return self.concurrency or (CONVERSATIONS_PER_POD * self.pods if trace.closed_loop else None)

    def engines(self, trace: Trace) -> list[Engine]:
        block_tokens = self.block_tokens or trace.block_tokens
        if self.profile.cache_tokens < block_tokens:
            raise UserError(f"a cache of {self.profile.cache_tokens} tokens holds no block of {block_tokens}")
        speeds = (self.pod_speeds[pod % len(self.pod_speeds)] for pod in range(self.pods))
        return [Engine(_faster(self.profile, speed), block_tokens) for speed in speeds]


def _faster(profile: Profile, speed: float) -> Profile:
    timings = (name for name in profile.__struct_fields__ if name.endswith("_seconds"))
    return replace(profile, **{name: getattr(profile, name) / speed for name in timings})
