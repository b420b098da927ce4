"""Cut a model into blocks: the sets of parameters that are gathered and freed together."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from toolkit.errors import ToolkitError, abbreviate, did_you_mean

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
# A repeated module with more of the model than this is cut further.
_LARGEST_SHARE = 1 / 3


@dataclass(frozen=True)
class Part:
    """A module, and the parameters that must be present while it runs."""

    name: str
    module: nn.Module
    parameters: list[nn.Parameter]


def find_parts(name: str, model: nn.Module, classes: list[str] | None) -> list[Part]:
    """The repeated modules, or those of the named `classes`, and the largest pieces of what lies around them."""
    blocks = _of_classes(model, classes or []) or _repeated(model)
    return [part for part in _cut(name, model, {id(each) for each in blocks}) if part.parameters]


def refuse_unknown_classes(classes: list[str], models: list[nn.Module]) -> None:
    present = {type(part).__name__ for model in models for part in model.modules() if _size(part)}
    for name in classes:
        if name not in present:
            raise ToolkitError(
                f"fsdp_blocks names {name}, but no learner's model has a module of that class with parameters."
                f"{did_you_mean(name, present)} Choose from: {abbreviate(sorted(present), 20)}."
            )


def _cut(name: str, module: nn.Module, blocks: set[int]) -> Iterator[Part]:
    holds_blocks = any(id(each) in blocks for each in module.modules() if each is not module)
    # TorchScript calls its children without Python, and a list or dict of modules is never called itself.
    is_closed = isinstance(module, torch.jit.ScriptModule) or not (holds_blocks or isinstance(module, _CONTAINERS))
    if is_closed or id(module) in blocks:
        yield Part(name, module, list(module.parameters()))
        return
    yield Part(name, module, list(module.parameters(recurse=False)))
    for key, child in module.named_children():
        yield from _cut(f"{name}.{key}", child, blocks)


def _repeated(model: nn.Module) -> list[nn.Module]:
    """Also the model's own children, so that one without any repeats is not gathered whole."""
    most, found = _size(model) * _LARGEST_SHARE, list(model.children())
    for container in model.modules():
        kinds = Counter(type(each) for each in container.children() if _size(each))
        if isinstance(container, _CONTAINERS):
            found += [each for each in container.children() if kinds[type(each)] > 1]
    declared = {name for each in model.modules() for name in getattr(each, "_no_split_modules", None) or ()}
    fitting = [each for each in found if _size(each) <= most or not any(map(_size, each.children()))]
    return [each for each in fitting if not isinstance(each, nn.ModuleList | nn.ModuleDict)] + _of_classes(
        model, list(declared)
    )


def _of_classes(model: nn.Module, classes: list[str]) -> list[nn.Module]:
    return [each for each in model.modules() if type(each).__name__ in classes]


def _size(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())
