"""Benchmarks that run on the simulator. `make bench` prints them all as Markdown."""
