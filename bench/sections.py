from argparse import ArgumentParser, Namespace
from collections.abc import Collection


def parse_with_sections(parser: ArgumentParser, names: Collection[str]) -> Namespace:
    """Reads the command line, which may also name some of these sections."""
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(names)}")
    options = parser.parse_intermixed_args()
    if unknown := set(options.sections) - set(names):
        parser.error(f"unknown section {unknown.pop()}; choose from {', '.join(names)}")
    return options
