"""`kprof run`: records a program that knows nothing of us."""
