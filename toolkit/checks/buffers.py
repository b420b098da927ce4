"""Only micro-batch 0's buffers are kept. That is wrong for one that counts or averages the samples."""

import torch
from torch import Tensor

from toolkit.core.context import Context
from toolkit.core.plugins import Hook, Plugin
from toolkit.core.tensors import value_digest
from toolkit.core.update.micro_batches import sample_count
from toolkit.core.variables.lines import line_that_sets
from toolkit.core.variables.snapshot import Snapshot
from toolkit.core.work import UPDATE, Work
from toolkit.errors import ToolkitError

# What a micro-batch changed, by the buffer's place: the new value's digest, and whether that counted its samples.
Changes = dict[int, tuple[object, bool]]


class BufferCheck(Plugin):
    sees_every_call = False

    def __init__(self, context: Context) -> None:
        self._context = context

    def working(self, work: Work) -> Hook:
        if work.call != UPDATE:
            return
        yield None
        changes = _BufferChanges(self._context, self._context.buffers.copy())
        work.after_item.append(lambda index, item: changes.note(int(sample_count(item)) or 1))
        yield None
        by_rank = yield changes.seen
        changes.check([each for seen in by_rank for each in seen])


class _BufferChanges:
    """A buffer that every micro-batch changes alike, such as spectral norm's, is as the whole batch would leave it."""

    def __init__(self, context: Context, initial: list[Tensor | None]) -> None:
        self._context, self._initial = context, initial
        self._places = [place for place, slot in enumerate(context.buffers.slots) if not slot.is_batch_norm]
        self.seen: list[Changes] = []

    def note(self, sample_count: int) -> None:
        """Call it after each micro-batch."""
        if not self._places:
            return
        current = self._context.buffers.current()
        pairs = {place: (self._initial[place], current[place]) for place in self._places}
        self.seen.append(
            {
                place: (value_digest(new), _counts(old, new, sample_count))
                for place, (old, new) in pairs.items()
                if not _is_equal(old, new)
            }
        )

    def check(self, seen: list[Changes]) -> None:
        """Given what all ranks have seen."""
        for place in self._places if len(seen) > 1 else []:
            outcomes = {each.get(place, (None, False)) for each in seen}
            if len(outcomes) > 1 or outcomes.pop()[1]:
                slot = self._context.buffers.slots[place]
                code = Snapshot(self._context.own_code, {"module": type(slot.module)}, glance=True)
                raise ToolkitError(
                    f"The forward pass changes the buffer '{slot.name}' by the samples that it sees, and it would see "
                    f"only one of the batch's {len(seen)} micro-batches. Change it in the loop, from what run.map "
                    "returns for the whole batch, or make micro_batch_size equal to batch_size. If it is only a "
                    f"cache, register it with persistent=False.{line_that_sets(code, [slot.key])}"
                )


def _is_equal(old: Tensor | None, new: Tensor | None) -> bool:
    if old is None or new is None or old.layout != torch.strided:
        return (old is None) == (new is None)
    return torch.equal(old, new) or value_digest(old) == value_digest(new)  # NaN equals nothing


def _counts(old: Tensor | None, new: Tensor | None, sample_count: int) -> bool:
    if old is None or new is None or old.shape != new.shape or old.dtype == torch.bool or old.is_complex():
        return False
    added = new.detach().double() - old.double()
    return bool(((added >= 0) & (added % sample_count == 0)).all())
