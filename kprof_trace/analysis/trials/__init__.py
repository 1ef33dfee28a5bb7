"""Judges trials, which are runs with no profiler: their times, and whether their results hold."""
