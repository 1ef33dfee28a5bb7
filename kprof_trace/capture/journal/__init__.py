"""Reads what `_native/record/journal.h` writes, for the native engine and the flight recorder alike."""
