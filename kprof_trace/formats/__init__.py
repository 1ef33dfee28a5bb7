"""Reads and writes files. `registry` lists the formats, and `protocol` says what each one's package provides."""
