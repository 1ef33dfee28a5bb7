import os
import sys

if __name__ == "__main__":
    if not sys.flags.safe_path:
        sys.path[0] = os.devnull  # or a `random.py` in the current folder would stand in for the standard one
    from kprof_trace.cli import main

    main()
