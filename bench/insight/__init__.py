"""Measures what docs/hit-rate.md, docs/analyze.md and docs/capture.md report."""
