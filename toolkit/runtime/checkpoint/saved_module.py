"""A learner's model or a tracked module, as a checkpoint holds it."""

from typing import Any

import torch
from torch import Tensor, nn

from toolkit.errors import ToolkitError, abbreviate
from toolkit.runtime.update.buffers import persistent_buffers


def split_state(module: nn.Module) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors of its own file, and the rest."""
    entries = module.state_dict()
    weights = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
    return weights, {
        "extra": {key: value for key, value in entries.items() if key not in weights},
        "training": modes_of(module),
        "requires_grad": [each.requires_grad for each in module.parameters()],
    }


def modes_of(module: nn.Module) -> list[bool]:
    return [each.training for each in module.modules()]


def buffers_of(module: nn.Module) -> dict[str, Tensor]:
    parts = module.named_modules()
    found = {
        f"{path}.{key}".lstrip("."): part._buffers[key] for path, part in parts for key in persistent_buffers(part)
    }
    return {name: buffer for name, buffer in found.items() if buffer is not None}


def make_room_for_buffers(module: nn.Module, weights: dict[str, Tensor], names: list[str], device: Any) -> None:
    """The loop may have added a buffer, or filled or grown one."""
    present, parts = buffers_of(module), dict(module.named_modules())
    for name in names:
        path, _, key = name.rpartition(".")
        if name in weights and path in parts and (name not in present or present[name].shape != weights[name].shape):
            parts[path]._buffers[key] = torch.empty_like(weights[name], device=device)


def restore_module(name: str, module: nn.Module, weights: dict[str, Tensor], state: dict[str, Any]) -> None:
    # Filled in place, since layers read their format versions from the dict's `_metadata`.
    entries = module.state_dict()
    entries.clear()
    entries.update(weights | state["extra"])
    try:
        module.load_state_dict(entries)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()
        raise ToolkitError(f"The checkpoint does not fit the model '{name}': {detail} Undo that change.") from None
    for part, training in zip(module.modules(), state["training"], strict=False):
        part.training = training
    for parameter, requires_grad in zip(module.parameters(), state["requires_grad"], strict=False):
        parameter.requires_grad_(requires_grad)


class Architecture:
    """A resume builds the model anew, so the loop must leave its parameters as the set-up made them."""

    def __init__(self, name: str, module: nn.Module, is_trained: bool) -> None:
        self._name, self._module = name, module
        # An optimizer goes on holding a parameter that was replaced.
        self._held = list(module.parameters()) if is_trained else []
        self._first = self._describe()

    def check(self, step: int) -> None:
        if differing := sorted({name for name, *_ in self._first ^ self._describe()}):
            raise ToolkitError(
                f"By step {step} the loop had added, removed or replaced parameters of '{self._name}' "
                f"({abbreviate(differing, 3)}), so no checkpoint would fit the model that the set-up makes. Give the "
                "model its final form before the loop, and change only values there. To prune, call "
                "prune.identity before the loop."
            )

    def _describe(self) -> set[tuple[Any, ...]]:
        return {
            # ZeRO stage 3 empties a parameter, and keeps its shape beside it.
            (name, getattr(each, "ds_shape", each.shape), each.dtype, id(each) if self._held else None)
            for name, each in self._module.named_parameters()
        }
