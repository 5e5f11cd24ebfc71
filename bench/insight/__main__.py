import argparse
from pathlib import Path

from bench.insight import breakdown, breakers, capture, overhead, scale
from bench.replays.markdown import table

SECTIONS = {
    each.__name__.rpartition(".")[2]: each for each in (breakers, breakdown, capture, overhead, scale)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.insight")
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(SECTIONS)}")
    parser.add_argument("--traces", type=Path, help="the folder that holds mooncake/ and claude-code/")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()}; choose from {', '.join(SECTIONS)}")
    for section in [SECTIONS[name] for name in options.sections or SECTIONS]:
        columns, *rows = section.rows(options.traces) if section is breakdown else section.rows()
        table(section.__doc__, columns, rows)


if __name__ == "__main__":
    main()
