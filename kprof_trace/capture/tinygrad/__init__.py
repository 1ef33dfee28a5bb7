"""Records tinygrad."""
