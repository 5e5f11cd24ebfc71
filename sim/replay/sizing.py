"""How much load a pool can take, and how large a pool a load needs."""

from collections.abc import Callable
from typing import Final

ATTAINMENT: Final = 0.9
"""A pool copes if this share of requests meets the SLO."""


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
