"""Keeps a trial out of experiment trackers and model hubs, whose records the sandbox cannot hold."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kprof_trace.capture.process.imports import ImportWatcher
from kprof_trace.capture.process.patches import Patches

_HUB_UPLOADS = ("create_commit", "upload_large_folder", "create_tag", "create_branch")


def variables(scratch: Path) -> dict[str, str]:
    store = (scratch.absolute() / "mlruns").as_uri()  # the one sort of store that needs no other package
    return {
        "WANDB_MODE": "disabled",
        "MLFLOW_TRACKING_URI": store,
        "MLFLOW_REGISTRY_URI": store,
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "COMET_MODE": "offline",
        "COMET_START_ONLINE": "0",
        "NEPTUNE_MODE": "debug",
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "disabled",
    }


def silence() -> None:
    """Override what a script says itself, which those variables would give way to."""
    imports, patches, kept = ImportWatcher(), Patches(), {name: os.environ.get(name) for name in variables(Path())}

    def restore() -> None:
        os.environ.update({name: value for name, value in kept.items() if value})

    def with_mode(module: str, function: str, mode: str) -> None:
        def call(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            restore()
            return original(*arguments, **keywords | {"mode": mode})

        imports.when_imported(module, lambda: patches.wrap(sys.modules[module], function, call))

    def mlflow_store(original: Callable[..., Any], *_: Any, **__: Any) -> Any:
        return original(kept["MLFLOW_TRACKING_URI"])

    def hub() -> None:
        api = sys.modules["huggingface_hub.hf_api"].HfApi
        for name in vars(api).keys() & _HUB_UPLOADS:
            patches.wrap(api, name, lambda *_, **__: None)

    with_mode("wandb", "init", "disabled")
    with_mode("swanlab", "init", "disabled")
    with_mode("neptune", "init_run", "debug")
    name = "mlflow.tracking._tracking_service.registry"
    imports.when_imported(
        name, lambda: patches.wrap(sys.modules[name].TrackingStoreRegistry, "get_store", mlflow_store)
    )
    imports.when_imported("huggingface_hub.hf_api", hub)
