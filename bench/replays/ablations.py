"""Each variant of our policy that the ablation runs, as overrides of `Settings`."""

from typing import Any

from bench.replays.lab import CLAUDE_CODE, SYNTHETIC, Case
from sim.replay.setup import Setup

_WITHOUT = {
    "First come, first served in the line": "cheapest-first",
    "No yielding to cheap requests": "yielding",
    "No head start for decodes": "pacing",
    "No overflow queues": "overflow",
    "No recall": "recall",
    "No protection from cache collapse": "protection",
    "No price on eviction": "eviction",
    "No spreading of common prefixes": "spreading",
    "No learned speeds": "speeds",
}
ABLATIONS: dict[str, dict[str, Any]] = {
    "No waiting line": {"max_wait": 0.0},
    **{name: {"without": frozenset({mechanism})} for name, mechanism in _WITHOUT.items()},
}

# Overload goodput on like pods does not show what these are for.
HOME_GROUND = {
    "eviction": ("Claude Code, 38 at once", Case(CLAUDE_CODE).at(38), "hit_rate"),
    "protection": ("Claude Code, 63 at once", Case(CLAUDE_CODE).at(63), "hit_rate"),
    "spreading": ("Built-in `agent`", Case("agent"), "imbalance"),
    "speeds": (
        "Mooncake synthetic at speed 1.5, half the pods at quarter speed",
        Case(SYNTHETIC, setup=Setup(pod_speeds=(1.0, 0.25))).at(1.5),
        "e2e_mean",
    ),
}
