"""Teardown latency, side by side with the alternatives. Run `python -m benchmarks --help`."""
