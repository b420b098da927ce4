"""After an update the loop may read `.grad`, as it can on the default backend. It is gathered with its block."""

from torch import Tensor

from toolkit.runtime.distributed.world import World
from toolkit.runtime.sharding.block import Block
from toolkit.runtime.sharding.flat import Flat


class LastGradients:
    def __init__(self, world: World) -> None:
        self._world = world
        # This rank's part of each flat's gradient, and for each of its parameters whether it has one.
        self._parts: dict[Flat, tuple[Tensor, list[bool]]] = {}
        self._shown: set[Block] = set()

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

    def gather(self, block: Block, show: bool) -> None:
        """All ranks must call it."""
        for flat in (each for each in block.flats if each in self._parts):
            (part, touched), whole = self._parts[flat], flat.new_whole()
            self._world.start_all_gather(whole, part)()
            for parameter, view, has_one in zip(flat.parameters, flat.views_of(whole), touched, strict=True):
                if show and has_one:
                    parameter.grad = view
        if show:
            self._shown.add(block)

    def hide(self, block: Block) -> None:
        """The block must be present."""
        if block in self._shown:
            self._shown.remove(block)
            for parameter in block.parameters:
                parameter.grad = None
