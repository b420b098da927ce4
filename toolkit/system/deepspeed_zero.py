"""What DeepSpeed's ZeRO optimizer keeps to itself. DeepSpeed is optional, so only the probe imports it."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from toolkit.system.interfaces import interface


@interface("deepspeed", "_grad_acc_hooks and _hp_mapping", "ZeRO stages 1 and 2")
def _zero() -> bool:
    """It looks for the names in the code that sets them, since starting an engine may take a compiler and minutes."""
    if not find_spec("deepspeed"):
        return True
    optimizer = import_module("deepspeed.runtime.zero.stage_1_and_2").DeepSpeedZeroOptimizer
    linking = import_module("deepspeed.utils").link_hp_params
    return "_grad_acc_hooks" in optimizer.__init__.__code__.co_names and "_hp_mapping" in linking.__code__.co_names


@_zero.required
def remove_gradient_hooks(optimizer: Any) -> None:
    """They would all-reduce each gradient as it appears."""
    for hook in optimizer._grad_acc_hooks:
        hook.remove()


@_zero.required
def fragment_of(parameter: Any) -> Any:
    """Where this rank's shard holds a part of the parameter. None if it holds none."""
    return parameter._hp_mapping
