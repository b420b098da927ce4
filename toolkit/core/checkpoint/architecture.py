"""A resume builds each model as the set-up did. So a checkpoint notes how the loop has changed its parameters."""

from collections.abc import Mapping

import torch
from torch import nn

from toolkit.core.variables.weights import Layout, empty, layout_of
from toolkit.errors import ToolkitError, abbreviate


class Architecture:
    """Which module holds which parameter is among the loop's variables. This has the parameters' shapes."""

    def __init__(self, name: str, module: nn.Module, sharded_by: str | None) -> None:
        self.name, self._module, self._sharded_by = name, module, sharded_by
        # They are held, so that their ids stay theirs.
        self._held = list(module.parameters())
        self._classes = [(path, part, type(part)) for path, part in module.named_modules(prefix=name)]
        self._first = self._describe()

    def check(self, step: int) -> bool:
        """Returns whether it has changed."""
        if not (differing := self._differing()):
            return False
        if self._sharded_by:
            raise ToolkitError(
                f"By step {step} the loop had added, removed, replaced or resized parameters of '{self.name}' "
                f"({abbreviate(differing, 3)}), which backend={self._sharded_by} cannot follow. Use backend=exact."
            )
        for path, part, kind in self._classes:
            if type(part) is not kind:
                raise self._refusal(step, f"changed the class of '{path}', as a parametrization does")
        held = set(map(id, self._held))
        for name, each in self._module.named_parameters(self.name):
            if id(each) not in held and (type(each) is not nn.Parameter or vars(each) or each.layout != torch.strided):
                raise self._refusal(step, f"made '{name}', which is sparse, of a subclass, or has attributes")
        return True

    def layouts(self) -> dict[str, Layout]:
        """Of the parameters that are not as the set-up made them."""
        differing = set(self._differing())
        return {name: layout_of(each) for name, each in self._module.named_parameters() if name in differing}

    def _refusal(self, step: int, deed: str) -> ToolkitError:
        return ToolkitError(
            f"By step {step} the loop had {deed}. No checkpoint could bring that back. Do it before a run.steps loop, "
            "or between two."
        )

    def _differing(self) -> list[str]:
        return sorted({name for name, *_ in self._first ^ self._describe()})

    def _describe(self) -> set[tuple[str, torch.Size, torch.dtype, int]]:
        return {(name, each.shape, each.dtype, id(each)) for name, each in self._module.named_parameters()}


def resize(module: nn.Module, layouts: Mapping[str, Layout]) -> None:
    """In place, so that whatever holds a parameter goes on holding it. Its values are yet to be loaded."""
    for name, each in module.named_parameters():
        if name in layouts and layout_of(each) != layouts[name]:
            each.grad = None
            each.data = empty(layouts[name], each.device)
