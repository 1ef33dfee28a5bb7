"""The real Perfetto engine and UI, offline. Each module also runs as `python -m tests.perfetto_tools.NAME`."""
