"""Facts about operators, runtimes and collectives, which hold whichever profiler saw them."""
