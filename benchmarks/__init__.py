"""Measures kprof_trace beside its peers. Run `python -m benchmarks --help`."""
