"""Coverage-guided fuzzing of the three parsers. Run `python -m fuzz --help`."""
