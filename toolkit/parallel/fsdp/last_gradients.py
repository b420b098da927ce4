"""After an update the loop may read `.grad`, as it can on the default backend. It is gathered with its block."""

from itertools import compress

import torch
from torch import Tensor

from toolkit.parallel.fsdp.blocks import Block
from toolkit.parallel.fsdp.flat import Flat
from toolkit.parallel.routes import routes_of
from toolkit.parallel.world import World
from toolkit.system.pytorch import version_of


class LastGradients:
    def __init__(self, world: World) -> None:
        self._world = world
        # This rank's part of each flat's gradient, and for each of its parameters whether it has one.
        self._parts: dict[Flat, tuple[Tensor, list[bool]]] = {}
        # For each parameter of a block, by its id, the gradient that it was given and that tensor's version.
        self._shown: dict[Block, dict[int, tuple[Tensor, int]]] = {}

    def keep(self, flat: Flat, part: Tensor, touched: list[bool]) -> None:
        self._parts[flat] = (part, touched)

    def drop(self, block: Block) -> None:
        self.hide(block)
        for flat in block.flats:
            self._parts.pop(flat, None)

    def has(self, block: Block) -> bool:
        return any(flat in self._parts for flat in block.flats)

    def is_shown(self, block: Block) -> bool:
        return block in self._shown

    @torch.inference_mode(False)
    def gather(self, block: Block, show: bool) -> None:
        """All ranks must call it."""
        for flat in (each for each in block.flats if each in self._parts):
            (part, touched), whole = self._parts[flat], flat.new_whole()
            routes_of(self._world).start_gather(whole, part)()
            if show:
                given = self._shown.setdefault(block, {})
                for parameter, view in compress(zip(flat.parameters, flat.views_of(whole), strict=True), touched):
                    parameter.grad, given[id(parameter)] = view, (view, version_of(view))

    def hide(self, block: Block) -> None:
        """The block must be present. A gradient that the loop has cleared, replaced or edited stays as it left it."""
        given = self._shown.pop(block, {})
        for flat in block.flats:
            for place, parameter in enumerate(flat.parameters):
                if id(parameter) in given:
                    view, version = given[id(parameter)]
                    if parameter.grad is view and version_of(view) == version:
                        parameter.grad = None
                    else:
                        self._parts[flat][1][place] = False
