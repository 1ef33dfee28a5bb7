"""tinygrad's profiles."""
