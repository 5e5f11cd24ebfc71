"""The speed and memory of `prefix-router replay`, start-up and reading included."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec

from bench.replays.lab import CLAUDE_CODE, CONVERSATION, MAX_TURNS, TRACE_FILES, Lab
from bench.replays.markdown import table, verdict

REPLAY = (sys.executable, "-m", "router", "replay", "--json")


class _Cost(NamedTuple):
    tokens: int
    seconds: float
    gigabytes: float

    def cells(self) -> list[str]:
        rate = self.tokens / self.seconds / 1e6
        return [
            f"{self.tokens / 1e6:,.0f} M",
            f"{self.seconds:.1f}",
            f"{rate:.0f} M",
            f"{self.gigabytes:.2f} GB",
        ]


def scale(lab: Lab) -> None:
    source = lab.traces / TRACE_FILES[CONVERSATION]
    once = _measure(source, "--speed", "2")
    with TemporaryDirectory() as folder:
        tenfold = _measure(_repeated(source, 10, Path(folder) / "long.jsonl"), "--speed", "2")
    agents = _measure(lab.traces / TRACE_FILES[CLAUDE_CODE], "--max-turns", str(MAX_TURNS))
    growth = tenfold.seconds / once.seconds
    rows = [
        [CONVERSATION, *once.cells(), f"≥ 15 M a second: {verdict(once.tokens / once.seconds >= 15e6)}"],
        [
            "The same, ten times as long",
            *tenfold.cells(),
            f"{growth:.1f} times as long (≤ 12), < 2 GB: {verdict(growth <= 12 and tenfold.gigabytes < 2)}",
        ],
        [f"{CLAUDE_CODE}, from its archive", *agents.cells(), ""],
    ]
    columns = ["Trace", "Prompt tokens", "CPU seconds", "Tokens a CPU second", "Peak memory", "Target"]
    table("The speed of a replay of our policy", columns, rows)


def _measure(trace: Path, *options: str) -> _Cost:
    with subprocess.Popen([*REPLAY, trace, *options], stdout=subprocess.PIPE) as process:
        assert process.stdout
        run = msgspec.json.decode(process.stdout.read())["runs"][0]
        usage = os.wait4(process.pid, 0)[2]
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return _Cost(run["prompt_tokens"], usage.ru_utime + usage.ru_stime, peak_bytes / 1e9)


def _repeated(source: Path, times: int, target: Path) -> Path:
    """Copies follow one another, and share no blocks."""
    rows = msgspec.json.Decoder().decode_lines(source.read_bytes())
    period, ids = rows[-1]["timestamp"] + 1000, 1 + max(max(row["hash_ids"]) for row in rows)
    with target.open("wb") as file:
        for copy in range(times):
            for row in rows:
                moved = {
                    "timestamp": row["timestamp"] + copy * period,
                    "hash_ids": [block + copy * ids for block in row["hash_ids"]],
                }
                file.write(msgspec.json.encode(row | moved) + b"\n")
    return target
