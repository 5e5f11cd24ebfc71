"""How much load a pool can take, and how large a pool a load needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Final

import msgspec

from scorer.errors import UserError
from sim.replay.figures import Figures
from sim.replay.run import replay
from sim.replay.setup import Setup
from sim.traces.trace import Trace

ATTAINMENT: Final = 0.9
"""A pool copes if this share of requests meets the SLO."""
CACHE_RATIOS: Final = (0.5, 1, 2, 4)


@dataclass(frozen=True, slots=True)
class PoolSize:
    """The fewest pods that cope with a cache of this size. If none do, the figures are of the most tried."""

    cache_tokens: int
    pods: int | None
    slo_attainment: float
    hit_rate: float


def most_pods(setup: Setup) -> int:
    return max(64, 4 * setup.pods)


def fewest_pods(trace: Trace, setup: Setup, cache_tokens: int) -> PoolSize:
    profile = msgspec.structs.replace(setup.profile, cache_tokens=cache_tokens)
    setup = replace(setup, profile=profile, concurrency=setup.slots(trace))

    @cache
    def figures(pods: int) -> Figures:
        return replay(trace, "default", replace(setup, pods=pods)).figures

    def attainment(pods: int) -> float:
        # A request too long for this cache is a miss, or a small cache would look better for it.
        run = figures(pods)
        return run.slo_attainment * run.requests / (run.requests + run.skipped - trace.skipped)

    limit = most_pods(setup)
    try:
        pods = 1 + highest_passing(lambda pods: attainment(pods) < ATTAINMENT, setup.pods, limit)
    except UserError:  # no request fits
        return PoolSize(cache_tokens, None, 0.0, 0.0)
    tried = min(pods, limit)
    return PoolSize(cache_tokens, pods if pods <= limit else None, attainment(tried), figures(tried).hit_rate)


def highest_passing(passes: Callable[[int], bool], guess: int, limit: int) -> int:
    """The last of 1..limit that passes, or 0, if all before it pass. The search starts near `guess`."""
    low, high = 0, limit + 1
    probe, stride = min(max(guess, 1), limit), max(1, guess // 16)
    while high - low > 1:
        if passes(probe):
            low, probe = probe, probe + stride
        else:
            high, probe = probe, probe - stride
        stride *= 2
        if not low < probe < high:
            probe = (low + high) // 2
    return low
