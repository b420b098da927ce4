"""Host memory for a checkpoint's copy of the state, used again by each save."""

import mmap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Thread

import numpy as np
import torch
from torch import Tensor

from toolkit.core.device import is_on_gpu, mark_work_so_far
from toolkit.system.linux import MADV_FREE, MADV_HUGEPAGE, MADV_WIPEONFORK, advise

_LARGE = 2**20
_ALIGNMENT = 64
# One core cannot use all of the memory's bandwidth.
_COPYING_THREADS = 4


class Staging:
    """Faulting in new memory takes ten times as long as the copy, and the run would wait for both."""

    def __init__(self) -> None:
        self._block: mmap.mmap | None = None
        self._used = 0
        self._preparing: Thread | None = None
        self._gpu: torch.device | None = None
        self._wait_for_copies: Callable[[], None] | None = None

    def prepare(self, size: int) -> None:
        """Fault in about what the first checkpoint will take, while the first steps run."""

        def touch(block: mmap.mmap) -> None:
            np.frombuffer(block, np.uint8)[:: mmap.PAGESIZE] = 0
            self.release()

        if size >= _LARGE:
            self._block = _new_block(size)
            self._preparing = Thread(target=touch, args=[self._block], daemon=True)
            self._preparing.start()

    def begin(self, size: int) -> None:
        """Copies of `size` bytes in all are to come."""
        if self._preparing:
            self._preparing.join()
        size += size // _LARGE * _ALIGNMENT
        if self._block:
            self._block.resize(max(size, _LARGE))  # it keeps the pages that it has
        elif size >= _LARGE:
            self._block = _new_block(size)
        self._used = 0

    def copy(self, tensors: list[Tensor]) -> list[Tensor]:
        """Contiguous copies on the CPU, valid from `wait` until `release`."""
        copies, large = [], []
        for tensor in (each.detach() for each in tensors):
            if is_on_gpu(tensor):
                # torch pins this memory, and keeps it for the next time. The host does not wait.
                copies.append(tensor.to("cpu", non_blocking=True, memory_format=torch.contiguous_format))
                self._gpu = tensor.device
            elif tensor.nbytes < _LARGE:
                copies.append(tensor.clone(memory_format=torch.contiguous_format))
            else:
                copies.append(self._room_for(tensor))
                large.append((copies[-1], tensor))
        with ThreadPoolExecutor(_COPYING_THREADS) as threads:
            list(threads.map(lambda pair: Tensor.copy_(*pair), large))
        return copies

    def end(self) -> None:
        self._wait_for_copies = mark_work_so_far(self._gpu) if self._gpu else None

    def wait(self) -> None:
        """For the thread that writes. The GPU makes the copies before the next step's work, in its own order."""
        if self._wait_for_copies:
            self._wait_for_copies()

    def release(self) -> None:
        if self._block:
            advise(self._block, MADV_FREE)  # the kernel may take the pages back whenever it is short of memory

    def _room_for(self, tensor: Tensor) -> Tensor:
        assert self._block
        room = torch.frombuffer(self._block, dtype=tensor.dtype, count=tensor.numel(), offset=self._used)
        self._used += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        return room.view(tensor.shape)


def _new_block(size: int) -> mmap.mmap:
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    advise(block, MADV_HUGEPAGE)
    advise(block, MADV_WIPEONFORK)  # or else a loader's new workers would make each page fault again
    return block
