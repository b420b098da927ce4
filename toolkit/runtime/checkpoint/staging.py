"""Host memory for a checkpoint's copy of the state, used again by each save."""

import contextlib
import mmap

import torch
from torch import Tensor

_LARGE = 2**20
_ALIGNMENT = 64
# Linux's numbers, since conda-forge's Python lacks the names.
_MADV_FREE, _MADV_HUGEPAGE, _MADV_WIPEONFORK = 8, 14, 18


class Staging:
    """Faulting in new memory takes ten times as long as the copy, and the run would wait for both."""

    def __init__(self) -> None:
        self._block: mmap.mmap | None = None
        self._used = 0
        self._gpu: torch.device | None = None
        self._copied: torch.Event | None = None

    def begin(self, size: int) -> None:
        """Copies of `size` bytes in all are to come."""
        size += size // _LARGE * _ALIGNMENT
        if size >= _LARGE and (self._block is None or not size <= len(self._block) <= 2 * size):
            self._block = _new_block(size + size // 8)
        self._used = 0

    def copy(self, tensor: Tensor) -> Tensor:
        """A contiguous copy on the CPU, valid from `wait` until `release`."""
        tensor = tensor.detach()
        if tensor.is_cuda:
            self._gpu = tensor.device
        if tensor.is_cuda or tensor.nbytes < _LARGE:
            # From a GPU this goes to pinned memory, which torch keeps for the next time, and the host does not wait.
            return tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True, memory_format=torch.contiguous_format)
        assert self._block
        place = torch.frombuffer(self._block, dtype=tensor.dtype, count=tensor.numel(), offset=self._used)
        self._used += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        return place.view(tensor.shape).copy_(tensor)

    def end(self) -> None:
        self._copied = torch.cuda.current_stream(self._gpu).record_event() if self._gpu else None

    def wait(self) -> None:
        """For the thread that writes. The GPU makes the copies before the next step's work, in its own order."""
        if self._copied:
            self._copied.synchronize()

    def release(self) -> None:
        if self._block:
            _advise(self._block, _MADV_FREE)  # the kernel may take the pages back whenever it is short of memory


def _new_block(size: int) -> mmap.mmap:
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    _advise(block, _MADV_HUGEPAGE)
    _advise(block, _MADV_WIPEONFORK)  # or else a loader's new workers would make each page fault again
    return block


def _advise(block: mmap.mmap, advice: int) -> None:
    with contextlib.suppress(OSError):  # not every kernel takes every hint
        block.madvise(advice)
