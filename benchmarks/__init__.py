"""Siftlake beside its baselines. See docs/benchmarks.md."""
