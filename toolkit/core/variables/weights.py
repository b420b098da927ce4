"""The weights that a loop adds to its models, or takes from them. A model's own file holds those that it has now."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

# A shape, strides and a dtype's name, as JSON.
Layout = list[Any]


def layout_of(weight: Tensor) -> Layout:
    """With the strides that it has once gaps are closed. Kernels are chosen by strides, and round differently."""
    strides = torch.empty_like(weight, device="meta").stride()
    return [list(weight.shape), list(strides), str(weight.dtype).removeprefix("torch.")]


def empty(layout: Layout, device: torch.device) -> Tensor:
    shape, strides, dtype = layout
    return torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=device)


class Weights:
    """Made as the loop begins."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._first = {id(each): each for module in modules.values() for each in module.parameters()}

    def new(self, known: Container[Any]) -> dict[str, nn.Parameter]:
        """Those that the set-up did not make, each under a name that no variable has."""
        named = {id(each): (f"the weight {name}", each) for name, each in self._named() if each not in known}
        return dict(named.values())

    def departed(self) -> list[nn.Parameter]:
        """Those of the set-up that no model has any more. The experiment may still use one, or put it back."""
        present = {id(each) for _, each in self._named()}
        return [each for key, each in self._first.items() if key not in present]

    def _named(self) -> list[tuple[str, nn.Parameter]]:
        return [pair for name, module in self._modules.items() for pair in module.named_parameters(name)]


@dataclass(frozen=True)
class Either:
    things: Container[Any]
    ids: Container[int]

    def __contains__(self, thing: object) -> bool:
        return id(thing) in self.ids or thing in self.things
