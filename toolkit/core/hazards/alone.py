"""A library that would share out work by itself is told that it has one process. The run does the sharing."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from toolkit.core.device import HOST, take_card

_ONE_PROCESS = {"LOCAL_RANK": "-1"}
_ONE_PROCESS |= dict.fromkeys(("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"), "1")


@contextmanager
def with_variables(values: dict[str, str]) -> Iterator[None]:
    """Those of them that the environment has."""
    usual = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update({name: values[name] for name in usual})
    try:
        yield
    finally:
        os.environ.update(usual)


def leave_accelerate_alone(device: torch.device) -> None:
    """Making `TrainingArguments` would join the ranks a second time, or take the first GPU on each of them."""
    changes = {"accelerate.state": _in_accelerate, "transformers.training_args": _in_transformers}
    sys.meta_path.insert(0, _AfterImport({name: functools.partial(each, device) for name, each in changes.items()}))
    for name in changes.keys() & sys.modules.keys():
        changes[name](device, sys.modules[name])


def _in_accelerate(device: torch.device, module: ModuleType) -> None:
    usual = module.PartialState.__init__

    @functools.wraps(usual)
    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        with with_variables(_ONE_PROCESS):
            usual(self, *arguments, **options)
        self.device = device

    module.PartialState.__init__ = __init__
    module.PartialState.destroy_process_group = lambda self, group=None: None


def _in_transformers(device: torch.device, module: ModuleType) -> None:
    setting_up = vars(module.TrainingArguments).get("_setup_devices")
    if not isinstance(setting_up, functools.cached_property):
        return
    usual = setting_up.func

    def set_up(self: Any) -> torch.device:
        usual(self)
        self._n_gpu = int(device != HOST)
        return device if device == HOST else take_card(device.index)

    setting_up.func = set_up


class _AfterImport:
    def __init__(self, changes: dict[str, Callable[[ModuleType], None]]) -> None:
        self._changes = changes

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._changes:
            return None
        spec: Any = next(
            filter(None, (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)), None
        )
        if spec and spec.origin:
            usual = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                usual(module)
                self._changes[name](module)

            spec.loader.exec_module = exec_module
        return spec
