import argparse
from pathlib import Path

import uvloop

from bench.replicas import faults, log, picker, scaling, sharing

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
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(SECTIONS)}")
    parser.add_argument("--traces", type=Path, help="the folder of public traces, for the section offline")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()}; choose from {', '.join(SECTIONS)}")
    for name in options.sections or SECTIONS:
        if name in LIVE:
            uvloop.run(LIVE[name]())
        else:
            sharing.offline(options.traces)


if __name__ == "__main__":
    main()
