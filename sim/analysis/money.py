"""What a trace's prompts would cost at a provider, with its prompt cache and without."""

import math
from typing import Final

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from scorer.errors import UserError
from sim.analysis.reuse import Reuse


class Rules(Struct, frozen=True, kw_only=True):
    price: float = 1.0
    """Dollars for a million uncached prompt tokens."""
    read_multiplier: float | None
    write_multiplier: float = 1.0
    min_tokens: int = 0
    step_tokens: int = 1
    ttl_seconds: float = math.inf
    """Counted from a prefix's last use."""
    as_of: str | None = "2027-01"


def _openai(read: float, write: float = 1.0) -> Rules:
    return Rules(
        read_multiplier=read, write_multiplier=write, min_tokens=1024, step_tokens=128, ttl_seconds=300
    )


PRESETS: Final = {
    "deepseek-v4-flash": Rules(price=0.14, read_multiplier=0.02, min_tokens=64),
    "openai-gpt-4o": _openai(0.5),
    "openai-o3": _openai(0.25),
    "openai-gpt-5": _openai(0.1),
    "openai-gpt-5.6": _openai(0.1, 1.25),
    "anthropic-5m": Rules(read_multiplier=0.1, write_multiplier=1.25, min_tokens=2048, ttl_seconds=300),
    "anthropic-1h": Rules(read_multiplier=0.1, write_multiplier=2.0, min_tokens=2048, ttl_seconds=3600),
    "gemini-2.5": Rules(read_multiplier=None, min_tokens=2048, ttl_seconds=300),
    "custom": Rules(read_multiplier=None, as_of=None),
}


class Bill(Struct, frozen=True):
    name: str
    rules: Rules
    uncached_cost: float
    cached_cost: float
    saving: float
    caching_costs_more: bool
    read_tokens: int
    written_tokens: int


def rules_named(names: list[str], **overrides: float | None) -> dict[str, Rules]:
    """With no names, every preset that is complete. An override of None leaves the preset's value."""
    given = {field: value for field, value in overrides.items() if value is not None}
    complete = [name for name, rules in PRESETS.items() if rules.read_multiplier is not None]
    chosen = {}
    for name in ",".join(names).lower().replace(" ", "").split(",") if names else complete:
        family = [name] if name in PRESETS else [each for each in PRESETS if each.startswith(name + "-")]
        if not family:
            raise UserError(f"unknown --pricing {name!r}; choose from {', '.join(PRESETS)}")
        for each in family:
            chosen[each] = replace(PRESETS[each], **given)
            if chosen[each].read_multiplier is None:
                raise UserError(
                    f"--pricing {each} needs --read-multiplier: a cached token's share of the price"
                )
    return chosen


def bill_of(reuse: Reuse, name: str, rules: Rules) -> Bill:
    """Every prompt asks for all of itself to be cached, and pays for writing whatever was not read."""
    assert rules.read_multiplier is not None
    spans = np.stack([reuse.shared(rules.ttl_seconds), reuse.prompt_tokens])
    spans -= spans % rules.step_tokens
    read, cacheable = (spans * (spans >= rules.min_tokens)).sum(axis=1).tolist()
    total, written = int(reuse.prompt_tokens.sum()), cacheable - read
    billed = total + read * (rules.read_multiplier - 1) + written * (rules.write_multiplier - 1)
    uncached, cached = total * rules.price / 1e6, billed * rules.price / 1e6
    return Bill(name, rules, uncached, cached, uncached - cached, billed > total, read, written)
