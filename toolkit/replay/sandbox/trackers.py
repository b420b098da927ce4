"""Keep a replay's steps from the trackers that the program itself logs to.

It stands alone, since a recorded script's interpreter loads it too, and need not have toolkit installed.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
import tempfile
from typing import Any

# Tells a script, and whatever a replay starts, what `run.repeating` tells an experiment.
REPEATING = "TOOLKIT_REPEATING"
# A temporary folder of the sandbox, for the trackers that cannot be switched off.
_SCRATCH = "{scratch}"
_VARIABLES = {
    "WANDB_MODE": "disabled",
    "MLFLOW_TRACKING_URI": f"file://{_SCRATCH}/mlflow",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "COMET_AUTO_LOG_DISABLE": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
}
# A program's own argument would win over a variable. By module: each function, and the arguments that it gets instead.
_ARGUMENTS: dict[str, dict[str, dict[str, Any]]] = {
    "wandb": {"init": {"mode": "disabled"}},
    "mlflow": {
        "set_tracking_uri": {"uri": _VARIABLES["MLFLOW_TRACKING_URI"]},
        "MlflowClient.__init__": dict.fromkeys(("tracking_uri", "registry_uri"), _VARIABLES["MLFLOW_TRACKING_URI"]),
    },
    "neptune": {"Run.__init__": {"mode": "debug"}},
    "aim": {"Run.__init__": {"repo": f"{_SCRATCH}/aim", "run_hash": None}},
}


def switch_off() -> None:
    os.environ.update({name: _placed(value) for name, value in _VARIABLES.items()} | {REPEATING: "1"})
    sys.meta_path.insert(0, _AfterImport())


def _placed(value: Any) -> Any:
    return value.format(scratch=f"{tempfile.gettempdir()}/toolkit-trackers") if isinstance(value, str) else value


def _overrule(module: Any) -> None:
    """A module of the program's own may have a tracker's name, and none of its functions."""
    for path, forced in _ARGUMENTS[module.__name__].items():
        kind, _, name = path.rpartition(".")
        owner = getattr(module, kind, None) if kind else module
        if owner and inspect.isfunction(usual := getattr(owner, name, None)):
            setattr(owner, name, _with_arguments(usual, forced))


def _with_arguments(usual: Any, forced: dict[str, Any]) -> Any:
    signature = inspect.signature(usual)

    @functools.wraps(usual)
    def overruled(*arguments: Any, **options: Any) -> Any:
        call = signature.bind(*arguments, **options)
        call.arguments.update({name: _placed(value) for name, value in forced.items() if name in signature.parameters})
        return usual(*call.args, **call.kwargs)

    return overruled


class _AfterImport:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _ARGUMENTS:
            return None
        others = (each for each in sys.meta_path if not isinstance(each, _AfterImport))
        spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and spec.origin:
            usual = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                usual(module)
                _overrule(module)

            spec.loader.exec_module = exec_module
        return spec
