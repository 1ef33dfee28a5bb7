"""One fuzzing process: loads the sanitized core, adds coverage to the Python readers, and runs a target."""

import importlib.util
import sys
import tempfile
from pathlib import Path

import atheris


def main(module_path: str, name: str, corpus: str, *flags: str) -> None:
    spec = importlib.util.spec_from_file_location("_kprof_native", module_path)
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])  # type: ignore[union-attr]
    from fuzz import targets

    with tempfile.TemporaryDirectory() as folder:
        seeds = targets.seeds(name, Path(folder))
        for index, seed in enumerate(seeds):
            (Path(corpus) / f"seed{index}").write_bytes(seed)
            targets.run(name, seed, Path(folder))  # this imports what loads on demand
        for module in [
            m for key, m in sys.modules.items() if key.startswith(("kprof_trace.formats", "kprof_trace.passes"))
        ]:
            members = [m for m in vars(module).values() if getattr(m, "__module__", None) == module.__name__]
            methods = [method for member in members if isinstance(member, type) for method in vars(member).values()]
            for function in members + methods:
                if hasattr(function, "__code__"):
                    atheris.instrument_func(function)
        atheris.Setup([name, corpus, *flags], lambda data: targets.run(name, data, Path(folder)))
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
