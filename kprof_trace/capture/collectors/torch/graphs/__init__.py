"""CUDA graphs: their captures, which may come long before the window, and the replays that are of each."""
