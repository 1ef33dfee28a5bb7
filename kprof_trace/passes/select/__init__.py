"""Cuts a timeline down, and makes it lighter."""
