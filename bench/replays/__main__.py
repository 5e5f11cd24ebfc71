import argparse
import os
import sys
from pathlib import Path

from bench.replays import goodput, ledger, live, published, scale
from bench.replays.contest import QUICK_BASELINES
from bench.replays.lab import Lab
from bench.sections import parse_with_sections
from scorer.errors import UserError

QUICK = (goodput.targets, goodput.curves, ledger.accuracy, ledger.convergence, published.published)
FULL = (
    *QUICK,
    ledger.tuning,
    goodput.robustness,
    goodput.workloads,
    goodput.ablation,
    scale.scale,
    live.live,
)
SECTIONS = {section.__name__: section for section in (*FULL, goodput.baselines)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.replays")
    parser.add_argument("traces", type=Path, help="the folder that holds mooncake/ and claude-code/")
    parser.add_argument("--quick", action="store_true", help="fewer sections, and five baselines")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--live-load", type=float, action="append", help="in multiples of C; repeatable")
    options = parse_with_sections(parser, SECTIONS)
    try:
        lab = Lab(options.traces, options.processes, options.quick, options.live_load or (0.8, 1.25))
    except UserError as error:
        sys.exit(str(error))
    if options.quick:
        print(f"Quick mode: the baselines are only {', '.join(QUICK_BASELINES)}.\n")
    for section in [SECTIONS[name] for name in options.sections] or (QUICK if options.quick else FULL):
        section(lab)


if __name__ == "__main__":
    main()
