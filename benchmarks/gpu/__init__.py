"""Benchmarks that need a real GPU: `python -m benchmarks.gpu FOLDER [PAIR ...]`."""
