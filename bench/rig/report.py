"""Runs a benchmark's sections, each of which prints Markdown."""

import argparse
import sys

import uvloop

from bench.rig.process import leave_last_core
from router.process import raise_file_limit


def run_sections(description, *sections):
    by_name = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(by_name)}")
    names = parser.parse_args().sections or list(by_name)
    if unknown := set(names) - set(by_name):
        parser.error(f"unknown section {unknown.pop()}")
    raise_file_limit()
    leave_last_core()
    results = []
    for name in names:
        print(f"{name}...", file=sys.stderr)
        results.append(uvloop.run(by_name[name]()))
    return results
