"""Runs a benchmark's sections, each of which prints Markdown."""

import argparse
import sys

import uvloop

from bench.rig.process import leave_last_core
from bench.sections import parse_with_sections
from router.process import raise_file_limit


def run_sections(description, *sections):
    by_name = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser(description=description)
    names = parse_with_sections(parser, by_name).sections or list(by_name)
    raise_file_limit()
    leave_last_core()
    results = []
    for name in names:
        print(f"{name}...", file=sys.stderr)
        results.append(uvloop.run(by_name[name]()))
    return results
