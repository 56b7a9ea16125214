"""Benchmarks: asv suites, and `python -m benchmarks.compare` for the table against the peers."""
