import argparse
from pathlib import Path

import uvloop

from bench.replicas import faults, log, picker, scaling, sharing
from bench.sections import parse_with_sections

LIVE = {
    "live": sharing.live,
    "faults": faults.faults,
    "log": log.log,
    "scaling": scaling.scaling,
    "picker": picker.picker,
}
SECTIONS = (*LIVE, "offline")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.replicas")
    parser.add_argument("--traces", type=Path, help="the folder of public traces, for the section offline")
    options = parse_with_sections(parser, SECTIONS)
    for name in options.sections or SECTIONS:
        if name in LIVE:
            uvloop.run(LIVE[name]())
        else:
            sharing.offline(options.traces)


if __name__ == "__main__":
    main()
