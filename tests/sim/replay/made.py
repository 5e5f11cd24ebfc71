"""Small traces, and the command line run in the test's own process."""

import json

from sim.traces.trace import Limits, Request, TraceBuilder


def trace_of(*requests, block=16):
    """Each request is (time, block ids), or that and its output tokens."""
    builder = TraceBuilder("made", Limits())
    builder.expect(block, closed_loop=False)
    for at, ids, *output in requests:
        builder.add(Request(at, len(ids) * block, output[0] if output else 1), list(ids), scope=None)
    return builder.build()


def blocks(first, count):
    return list(range(first, first + count))


def mooncake_line(ms, ids, tokens=None, output=1):
    return {
        "timestamp": ms,
        "input_length": tokens or 512 * len(ids),
        "output_length": output,
        "hash_ids": ids,
    }


def turn(ids, think=0, **more):
    return {"type": "n", "in": 64 * len(ids) + 5, "out": 10, "hash_ids": ids, "think_time": think} | more


def conversation(*entries):
    return {"block_size": 64, "hash_id_scope": "local", "requests": list(entries)}


def write(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
