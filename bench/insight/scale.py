"""`analyze` on 1 GB logs, through its command line."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.insight.logs import Writer, body, say

LOG_BYTES = 10**9
# Words of system prompt, words a turn, and turns a conversation.
SHAPES = {"1 KB requests": (100, 40, 1), "10 KB chats": (600, 200, 6), "300 KB agent turns": (5000, 2000, 40)}


def _write(path, system_words, turn_words, turns):
    writer = Writer(0)
    system, prose = writer.text(system_words), writer.text(2_000_000)

    def turn(role):
        # Short slices of a long text are unique together, and much quicker to make than new words.
        starts = (writer.random.randrange(len(prose) - 40) for _ in range(turn_words * 6 // 40))
        return say(role, "".join(prose[start : start + 40] for start in starts))

    with open(path, "w") as file:
        while file.tell() < LOG_BYTES:
            history = []
            for _ in range(turns):
                history += [turn("assistant")] * bool(history) + [turn("user")]
                file.write(json.dumps(body(f"Now: {writer.timestamp()}\n{system}", history)) + "\n")


def rows():
    yield "Log of 1 GB", "Requests", "Seconds", "CPU seconds", "Peak memory", "First breaker"
    for name, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "log.jsonl")
            _write(log, *shape)
            began = time.monotonic()
            child = subprocess.Popen(
                [sys.executable, "-m", "router", "analyze", log, "--json"], stdout=subprocess.PIPE
            )
            found = json.load(child.stdout)
            usage = os.wait4(child.pid, 0)[2]
        seconds = f"{time.monotonic() - began:.0f}", f"{usage.ru_utime + usage.ru_stime:.0f}"
        first = found["breakers"][0]
        lost = f"{first['kind']}, {first['lost_tokens'] / found['prompt_tokens']:.0%} of tokens"
        yield name, f"{found['requests']:,}", *seconds, f"{usage.ru_maxrss / 1024:,.0f} MiB", lost
