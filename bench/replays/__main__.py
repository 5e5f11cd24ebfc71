import argparse
import os
import sys
from pathlib import Path

from bench.replays import fronts, grid, ledger, live, loads, neighbours, pools, published, scale
from bench.replays.contest import QUICK_BASELINES
from bench.replays.lab import Lab
from bench.sections import parse_with_sections
from scorer.errors import UserError
from sim.replay.run import POLICIES

QUICK = (grid.grid, ledger.accuracy)
FULL = (
    grid.grid,
    pools.workloads,
    loads.half,
    loads.overload,
    loads.patient,
    loads.agents,
    neighbours.batch,
    neighbours.flood,
    pools.engines,
    ledger.accuracy,
    ledger.convergence,
    ledger.tuning,
    published.published,
    scale.scale,
)
SECTIONS = {section.__name__: section for section in (*FULL, live.live, fronts.fronts)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.replays")
    parser.add_argument("traces", type=Path, help="the folder that holds mooncake/ and claude-code/")
    parser.add_argument("--quick", action="store_true", help="fewer sections, and five baselines")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--cells", default="", help="only the cells whose names have all these words")
    parser.add_argument(
        "--ours", default="default", choices=POLICIES, metavar="POLICY", help="hold a baseline to the targets"
    )
    options = parse_with_sections(parser, SECTIONS)
    lab = Lab(options.traces, options.processes, options.quick, options.cells.split(), options.ours)
    if options.quick:
        print(f"Quick mode: the baselines are only {', '.join(QUICK_BASELINES)}.\n")
    try:
        for section in [SECTIONS[name] for name in options.sections] or (QUICK if options.quick else FULL):
            section(lab)
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
