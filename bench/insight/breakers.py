"""Whether `analyze` finds each planted cache breaker, and nothing in clean logs."""

import tempfile
from pathlib import Path

from bench.insight.logs import CLEAN, PLANTED, Writer, write_log
from sim.analysis.analysis import analyze_trace
from sim.traces.trace import Limits

SEEDS = range(100, 120)


def breakers_in(make, seed, folder, requests=200):
    log = write_log(Path(folder, "log.jsonl"), make(Writer(seed), requests))
    return analyze_trace([log], Limits(), {}).breakers


def ranks_first(found, kind, path):
    return bool(found) and found[0].kind.endswith(kind) and found[0].path.startswith(path)


def rows():
    yield "Log", "Expected", f"Right, of {len(SEEDS)} seeds"
    with tempfile.TemporaryDirectory() as folder:
        for name, (make, kind, path) in PLANTED.items():
            right = sum(ranks_first(breakers_in(make, seed, folder), kind, path) for seed in SEEDS)
            yield name, "ranks first", right
        for name, make in CLEAN.items():
            yield name, "no breaker", sum(not breakers_in(make, seed, folder) for seed in SEEDS)
