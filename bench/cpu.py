"""CPU time for each request, beside the Rust routers smg and vllm-router. Run it with `make bench-cpu`."""

import argparse
import sys
from statistics import median

import uvloop

from bench.replays.markdown import table, verdict
from bench.rig.load import CHAT, WORDS, Load, body, turns
from bench.rig.pods import instant_pods
from bench.rig.process import leave_last_core
from bench.rig.routers import OURS, pinned_router
from router.process import raise_file_limit

ROUTERS = (OURS, "smg", "vllm-router")
STREAMS = {"connections": 300, "streams": True}
# Each kind of work, how to make it, and the most that ours may cost as a share of the faster peer's.
WORK = [
    ("400 KB prompt, one message", lambda: body(messages=turns(400_000)), {}, 0.5),
    ("400 KB prompt, 200 messages", lambda: body(messages=turns(400_000, 200)), {}, 0.75),
    ("48 KB prompt", lambda: body(messages=turns(48_000)), {}, 1.0),
    ("2 KB prompt", lambda: body(messages=turns(2_000)), {}, 2.0),
    ("400 KB of plain words", lambda: body(messages=turns(400_000, source=WORDS)), {}, 0.5),
    ("48 KB of plain words", lambda: body(messages=turns(48_000, source=WORDS)), {}, 1.0),
    (
        "one streamed chunk, 300 streams",
        lambda: body(pace=[10_000, 0.025], stream=True, messages=turns(200)),
        STREAMS,
        1.25,
    ),
]


async def measure(name, work, seconds):
    """Each router gets new pods, so that none finds another's cache or counters."""
    async with instant_pods(8) as pods, pinned_router(pods, name=name) as router:
        costs = []
        for _, make_body, options, _ in work:
            async with Load(router.url + CHAT, make_body, **options) as load:
                costs.append(await load.cost(router.process.pid, seconds))
        return costs


async def main(routers, work, seconds, rounds):
    raise_file_limit()
    leave_last_core()
    runs = {name: [] for name in routers}
    for number in range(rounds):
        for name in routers:
            print(f"round {number + 1}: {name}", file=sys.stderr)
            runs[name].append(await measure(name, work, seconds))
    rows = []
    for place, (title, _, _, most) in enumerate(work):
        costs = {name: median(run[place].microseconds for run in runs[name]) for name in routers}
        rate = median(run[place].per_second for run in runs[routers[0]])
        row = [title, *(f"{cost:,.1f}" if cost < 100 else f"{cost:,.0f}" for cost in costs.values())]
        if peers := [cost for name, cost in costs.items() if name != OURS]:
            share = costs[OURS] / min(peers)
            row += [f"{share:.2f}", f"{most:g}, {verdict(share <= most)}"]
        rows.append([*row, f"{rate:,.0f}"])
    shares = ["Share of the faster peer's", "Target"] if len(routers) > 1 else []
    table(
        "CPU time beside the Rust routers",
        ["Work", *(f"{name} (µs)" for name in routers), *shares, "Our rate (per s)"],
        rows,
        f"The median of {rounds} runs of {seconds:g} s.",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=ROUTERS[1:], default=ROUTERS[1:])
    parser.add_argument("--only", default="", help="run the work whose name has this in it")
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    chosen = [each for each in WORK if given.only in each[0]]
    uvloop.run(main([OURS, *given.peers], chosen, given.seconds, given.rounds))
