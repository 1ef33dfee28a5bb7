"""A callback for `pytorch_lightning`."""

from pytorch_lightning import Callback

from kprof_trace.integrations.lightning_hooks import LightningHooks

__all__ = ["KprofCallback"]


class KprofCallback(LightningHooks, Callback):  # type: ignore[misc]
    """Records `fit()`, with one step for each update of the weights. It takes the arguments of `record`."""
