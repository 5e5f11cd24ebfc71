"""Each variant of our policy that the ablation runs, as overrides of `Settings`."""

from typing import Any

_WITHOUT = {
    "First come, first served in the line": "cheapest-first",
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
