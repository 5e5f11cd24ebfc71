"""What the router's own benchmarks share: pods that cost little, load, and measuring a process."""
