"""Plays a trace through a router and modelled engines, and compares its beliefs with the truth."""
