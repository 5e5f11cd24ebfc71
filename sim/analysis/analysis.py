"""Everything that `analyze` finds in a trace. docs/analyze.md defines each figure."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Final

import numpy as np
from msgspec import Struct

from scorer.errors import UserError
from sim.analysis.breakers import Breaker, examine
from sim.analysis.money import Bill, Rules, bill_of
from sim.analysis.reuse import Ints, Reuse, reuse_of
from sim.analysis.texts import Texts
from sim.traces.api_log import add_logged, logged_requests, read_api_log
from sim.traces.files import blame
from sim.traces.load import load_trace, recognised_files
from sim.traces.trace import Limits, Trace, TraceBuilder
from sim.traces.workloads import WORKLOADS

_SMALLEST_CACHE: Final = 1024
_ALWAYS_TRIED: Final = 65_536
_TTLS: Final = (1, 3, 10, 30, 60, 300, 600, 1800, 3600, 6 * 3600, 24 * 3600)
_FIRST_TURNS: Final = (1, 2, 3, 4, 5, 6, 11, 21, 51, 101, math.inf)


class AtSize(Struct, frozen=True):
    cache_tokens: int
    hit_rate: float


class AtTtl(Struct, frozen=True):
    ttl_seconds: int
    hit_rate: float


class AtTurns(Struct, frozen=True):
    first_turn: int
    last_turn: int
    requests: int
    prompt_tokens: int
    hit_rate: float


class Repeats(Struct, frozen=True):
    requests: int
    prompt_tokens: int
    output_tokens: int


class Analysis(Struct, frozen=True, kw_only=True):
    trace: str
    requests: int
    skipped: int
    prompt_tokens: int
    output_tokens: int
    seconds: float
    has_text: bool
    has_times: bool
    best_hit_rate: float
    by_cache_size: list[AtSize]
    by_ttl: list[AtTtl]
    by_turn: list[AtTurns]
    breakers: list[Breaker]
    examined_requests: int
    repeated_non_prefix_tokens: int | None
    exact_repeats: Repeats
    costs: list[Bill]


def analyze_trace(
    sources: Sequence[str],
    limits: Limits,
    rules: dict[str, Rules],
    concurrency: int | None = None,
    block_tokens: int | None = None,
    seed: int = 0,
) -> Analysis:
    with tempfile.TemporaryFile() as spool:
        texts = Texts(spool)

        trace = _load(sources, limits, seed, texts)
        if len(texts) not in (0, len(trace.requests)):
            raise UserError("logs with text and traces without it cannot be analyzed together")
        reuse, block = reuse_of(trace, concurrency), block_tokens or trace.block_tokens
        best = reuse.hits(block)
        findings = None
        if texts:
            order = np.argsort(texts.times, kind="stable")
            reuse = _with_facts_of(texts, order, reuse)
            findings = examine(texts, order, reuse, int(best.sum()))

    total, outputs = int(reuse.prompt_tokens.sum()), np.array([r.output_tokens for r in reuse.requests])
    repeated = reuse.repeated
    return Analysis(
        trace=trace.name,
        requests=len(trace.requests),
        skipped=trace.skipped,
        prompt_tokens=total,
        output_tokens=int(outputs.sum()),
        seconds=float(reuse.times.max()),
        has_text=bool(texts),
        has_times=texts.timed or not texts,
        best_hit_rate=int(best.sum()) / total,
        by_cache_size=[AtSize(size, int(reuse.hits(block, size).sum()) / total) for size in _sizes(reuse)],
        by_ttl=[AtTtl(ttl, int(reuse.hits(block, ttl=ttl).sum()) / total) for ttl in _TTLS],
        by_turn=_by_turn(reuse, best),
        breakers=findings.breakers if findings else [],
        examined_requests=findings.examined_requests if findings else 0,
        repeated_non_prefix_tokens=findings.repeated_tokens if findings else None,
        exact_repeats=Repeats(
            int(repeated.sum()), int(reuse.prompt_tokens[repeated].sum()), int(outputs[repeated].sum())
        ),
        costs=[bill_of(reuse, name, each) for name, each in rules.items()],
    )


def _load(sources: Sequence[str], limits: Limits, seed: int, texts: Texts) -> Trace:
    """As `load_trace`, but a log's text is kept as it goes by."""
    if not all(Path(source).exists() and source not in WORKLOADS for source in sources):
        return load_trace(sources, limits, seed)
    builder = TraceBuilder(", ".join(Path(source).name or source for source in sources), limits)
    for read, name, lines in chain.from_iterable(recognised_files(Path(source)) for source in sources):
        if read is not read_api_log:
            read(name, lines, builder)
            continue
        for logged in logged_requests(name, lines):
            with blame(name, logged.line):
                if add_logged(logged, builder) is not None:
                    texts.add(logged, builder.last_at)
    return builder.build()


def _with_facts_of(texts: Texts, order: Ints, reuse: Reuse) -> Reuse:
    """Text tells turns and repeats exactly, where block ids only suggest them."""
    repeated = np.ones(len(order), bool)
    repeated[np.unique(np.array(texts.digests)[order], return_index=True)[1]] = False
    turns = np.array(texts.turns)[order]
    return replace(reuse, repeated=repeated, turns=turns if turns.max() > 1 else reuse.turns)


def _sizes(reuse: Reuse) -> list[int]:
    """Powers of two, at least up to the first that loses nothing."""
    needed = int((reuse.distance + reuse.tokens + reuse.reply_tokens).max(initial=_ALWAYS_TRIED))
    return [1 << bits for bits in range(_SMALLEST_CACHE.bit_length() - 1, (needed - 1).bit_length() + 1)]


def _by_turn(reuse: Reuse, hits: Ints) -> list[AtTurns]:
    rows = []
    for first, beyond in pairwise(_FIRST_TURNS):
        within = (reuse.turns >= first) & (reuse.turns < beyond)
        if tokens := int(reuse.prompt_tokens[within].sum()):
            last = int(reuse.turns[within].max())
            rows.append(
                AtTurns(int(first), last, int(within.sum()), tokens, int(hits[within].sum()) / tokens)
            )
    return rows
