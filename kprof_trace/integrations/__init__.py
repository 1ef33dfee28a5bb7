"""Thin layers on the public API, for other tools. Each module imports its tool, and nothing else imports them."""
