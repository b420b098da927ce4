"""Reproducible PyTorch experiments: the same bits on any number of ranks, through any crash."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from toolkit.errors import ToolkitError

if TYPE_CHECKING:
    from toolkit.arithmetic.determinism import seed_everything
    from toolkit.commands.launch import launch
    from toolkit.config.deepspeed.patch import patch_deepspeed_config
    from toolkit.core.data.loader import Batch, Loader
    from toolkit.core.run import Run
    from toolkit.core.update.learner import Learner
    from toolkit.reader import RunRecord, find_runs, open_run

__version__ = "0.3.0"
__all__ = [
    "Batch",
    "Learner",
    "Loader",
    "Run",
    "RunRecord",
    "ToolkitError",
    "find_runs",
    "launch",
    "open_run",
    "patch_deepspeed_config",
    "seed_everything",
]

# Imported on first use, so that commands which only read records never wait for torch.
_HOMES = {
    "Batch": "toolkit.core.data.loader",
    "Learner": "toolkit.core.update.learner",
    "Loader": "toolkit.core.data.loader",
    "Run": "toolkit.core.run",
    "RunRecord": "toolkit.reader",
    "find_runs": "toolkit.reader",
    "launch": "toolkit.commands.launch",
    "open_run": "toolkit.reader",
    "patch_deepspeed_config": "toolkit.config.deepspeed.patch",
    "seed_everything": "toolkit.arithmetic.determinism",
}
_ADAPTERS = ("lightning", "transformers")


def __getattr__(name: str) -> Any:
    if name in _ADAPTERS:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'toolkit' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)
