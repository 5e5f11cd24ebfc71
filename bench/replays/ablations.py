"""Each variant of our policy that the ablation runs, as overrides of `Settings`."""

from typing import Any

ABLATIONS: dict[str, dict[str, Any]] = {
    "No waiting line": {"max_wait": 0.0},
}
