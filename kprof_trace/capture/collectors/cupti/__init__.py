"""Our own collector of an NVIDIA GPU's work. It needs no torch."""
