"""Host memory for a checkpoint's copy of the state, used again by each save."""

import contextlib
import mmap
from collections import defaultdict

import torch
from torch import Tensor

_LARGE = 2**20
# Linux's numbers, since conda-forge's Python lacks the names.
_MADV_FREE, _MADV_HUGEPAGE = 8, 14


class Staging:
    """Faulting in new memory takes several times as long as the copy, and the run waits for both."""

    def __init__(self) -> None:
        self._spare: dict[int, list[mmap.mmap]] = defaultdict(list)
        self._in_use: list[mmap.mmap] = []

    def copy(self, tensor: Tensor) -> Tensor:
        """A contiguous copy on the CPU, valid until `release`."""
        if tensor.layout != torch.strided or tensor.nbytes < _LARGE:
            return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        spare = self._spare[tensor.nbytes]
        self._in_use.append(spare.pop() if spare else _new_block(tensor.nbytes))
        return torch.frombuffer(self._in_use[-1], dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach())

    def release(self) -> None:
        self._spare.clear()
        while self._in_use:
            block = self._in_use.pop()
            _advise(block, _MADV_FREE)  # the kernel may take the pages back whenever it is short of memory
            self._spare[len(block)].append(block)


def _new_block(size: int) -> mmap.mmap:
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    _advise(block, _MADV_HUGEPAGE)
    return block


def _advise(block: mmap.mmap, advice: int) -> None:
    with contextlib.suppress(OSError):  # not every kernel takes every hint
        block.madvise(advice)
