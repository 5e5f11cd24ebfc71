import argparse
from pathlib import Path

from bench.insight import breakdown, breakers, capture, overhead, scale
from bench.replays.markdown import table
from bench.sections import parse_with_sections

SECTIONS = {
    each.__name__.rpartition(".")[2]: each for each in (breakers, breakdown, capture, overhead, scale)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.insight")
    parser.add_argument("--traces", type=Path, help="the folder that holds mooncake/ and claude-code/")
    options = parse_with_sections(parser, SECTIONS)
    for section in [SECTIONS[name] for name in options.sections or SECTIONS]:
        columns, *rows = section.rows(options.traces) if section is breakdown else section.rows()
        table(section.__doc__, columns, rows)


if __name__ == "__main__":
    main()
