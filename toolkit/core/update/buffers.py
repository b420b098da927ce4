"""Keep buffers (BatchNorm's statistics, spectral norm's vectors) free of how the work is spread over ranks."""

import zlib
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from toolkit.core.tensors import Layout, clones, copy_all, layout_of
from toolkit.core.variables.snapshot import Snapshot
from toolkit.parallel.world import World
from toolkit.system.pytorch import buffer_table, unsaved_buffers


@dataclass(frozen=True)
class Slot:
    module: nn.Module
    key: str
    name: str
    is_registered: bool

    @property
    def is_batch_norm(self) -> bool:
        return any("BatchNorm" in kind.__name__ or kind.__name__ == "_NormBase" for kind in type(self.module).__mro__)


class Buffers:
    """The persistent buffers of every module in the run: one learner's loss may well run another's model."""

    def __init__(self) -> None:
        self._all: dict[tuple[int, str], Slot] = {}
        self.slots: list[Slot] = []

    def __bool__(self) -> bool:
        return bool(self.slots)

    def watch(self, models: dict[str, nn.Module]) -> None:
        """A layer that has left them may still be run, so it counts as adopted."""
        self._all = {key: replace(slot, is_registered=False) for key, slot in self._all.items()}
        for name, model in models.items():
            for path, module in model.named_modules(prefix=name):
                self._all |= _slots_of(module, path, is_registered=True)
        self.refresh()

    def forget(self) -> None:
        self._all, self.slots = {}, []

    def adopt(self, reached: Snapshot, world: World) -> None:
        """Those of modules that the run was not given, and which a loss can reach on every rank."""
        modules = (each for each in reached.of_type(nn.Module) if buffer_table(each))
        new = (
            each
            for each in modules
            if any((id(buffer_table(each)), key) not in self._all for key in persistent_buffers(each))
        )
        strays = {(name := reached.name_of(each)): _slots_of(each, name, is_registered=False) for each in new}
        by_rank = world.gather("a look at the models", list(strays))
        for name in by_rank[0]:
            if all(name in names for names in by_rank):
                self._all |= strays[name]
        self.refresh()

    def refresh(self) -> None:
        """A frozen model in eval mode changes no buffer, and copying its many would be a waste."""
        self.slots = [slot for slot in self._all.values() if slot.is_registered or slot.module.training]

    def has_slot(self, table: Any, key: Any) -> bool:
        return isinstance(key, str) and (slot := self._all.get((id(table), key))) is not None and slot in self.slots

    def current(self) -> list[Tensor | None]:
        return [buffer_table(slot.module)[slot.key] for slot in self.slots]

    def layouts(self) -> int:
        return layouts_digest(self.current())

    def copy(self) -> list[Tensor | None]:
        if not (current := self.current()):
            return []
        copies = iter(clones([each for each in current if each is not None]))
        return [None if each is None else next(copies) for each in current]

    def set(self, values: list[Tensor | None]) -> None:
        targets, sources = [], []
        for slot, value in zip(self.slots, values, strict=True):
            buffer = buffer_table(slot.module)[slot.key]
            if buffer is None or value is None or buffer.shape != value.shape or buffer.requires_grad:
                buffer_table(slot.module)[slot.key] = None if value is None else value.detach().clone()
            else:
                targets.append(buffer)
                sources.append(value)
        if targets:
            copy_all(targets, sources)

    def by_slot(self) -> dict[Slot, Tensor | None]:
        """A copy that still fits after `slots` has changed."""
        return dict(zip(self.slots, self.copy(), strict=True))

    def set_by_slot(self, values: dict[Slot, Tensor | None]) -> None:
        self.set([values.get(slot, now) for slot, now in zip(self.slots, self.current(), strict=True)])

    def of_rank_zero(self, values: list[Tensor | None], digests: list[int], world: World) -> list[Tensor | None]:
        """Rank 0's `values`, in one broadcast. `digests` has each rank's `layouts_digest` of its own."""
        if world.size == 1 or not any(digests):
            return values
        layouts = _layouts(values)
        if len({*digests}) > 1:
            layouts = world.gather("an update's buffers", layouts if world.rank == 0 else [])[0]
        present = [value for value in values if value is not None]
        arrived = iter(world.broadcast(present, [layout for layout in layouts if layout]))
        return [next(arrived) if layout else None for layout in layouts]


def layouts_digest(values: list[Tensor | None]) -> int:
    """It is 0 only where there are no buffers."""
    return 1 + zlib.crc32(repr(_layouts(values)).encode()) if values else 0


def persistent_buffers(module: nn.Module) -> list[str]:
    """The others are caches. Undoing one would leave it at odds with the attributes that describe it."""
    return [key for key, _ in buffer_table(module).items() if key not in unsaved_buffers(module)]


def _layouts(values: list[Tensor | None]) -> list[Layout | None]:
    return [None if value is None else layout_of(value) for value in values]


def _slots_of(module: nn.Module, path: str, is_registered: bool) -> dict[tuple[int, str], Slot]:
    keys = persistent_buffers(module)
    return {(id(buffer_table(module)), key): Slot(module, key, f"{path}.{key}", is_registered) for key in keys}
