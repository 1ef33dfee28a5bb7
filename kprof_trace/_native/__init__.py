"""The byte-level loops, in C++. `__init__.pyi` describes them.

The extension is installed beside the package, not inside it, so that Python finds it even when
started in a source checkout.
"""

from _kprof_native import *  # noqa: F403
