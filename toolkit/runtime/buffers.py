"""Keep buffers (BatchNorm's statistics, spectral norm's vectors) free of how the work is spread over ranks."""

import torch
from torch import Tensor, nn

from toolkit.runtime.world import World


class Buffers:
    """The persistent buffers of every module in the run: one learner's loss may well run another's model."""

    def __init__(self) -> None:
        self._slots: dict[tuple[int, str], nn.Module] = {}

    def __bool__(self) -> bool:
        return bool(self._slots)

    def watch(self, model: nn.Module) -> None:
        for module in model.modules():
            # The other buffers are caches. Undoing one would leave it at odds with the attributes that describe it.
            for name in module._buffers:
                if name not in module._non_persistent_buffers_set:
                    self._slots[id(module), name] = module

    def current(self) -> list[Tensor | None]:
        return [module._buffers[name] for (_, name), module in self._slots.items()]

    def copy(self) -> list[Tensor | None]:
        return [None if buffer is None else buffer.detach().clone() for buffer in self.current()]

    @torch.no_grad()
    def set(self, values: list[Tensor | None]) -> None:
        for ((_, name), module), value in zip(self._slots.items(), values, strict=True):
            buffer = module._buffers[name]
            if buffer is None or value is None or buffer.shape != value.shape or buffer.requires_grad:
                module._buffers[name] = None if value is None else value.clone()
            else:
                buffer.copy_(value)

    def set_from_rank_zero(self, values: list[Tensor | None], world: World) -> None:
        mine = [None if value is None else (value.dtype, tuple(value.shape)) for value in values]
        layouts = world.gather("an update's buffers", mine if world.rank == 0 else [])[0]
        present = [value for value in values if value is not None]
        arrived = iter(world.broadcast(present, [layout for layout in layouts if layout]))
        self.set([next(arrived) if layout else None for layout in layouts])
