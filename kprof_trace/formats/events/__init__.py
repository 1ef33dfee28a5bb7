"""The event API, through which any runtime can report its work."""
