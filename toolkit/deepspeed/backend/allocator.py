"""glibc seldom reuses the gaps that ZeRO's buckets and gathered weights leave, and they add up to several models."""

import ctypes
import os
from collections.abc import Iterable

from torch import nn

# From glibc's malloc.h.
_M_MMAP_THRESHOLD = -3
_LARGE_BLOCK = 2**20
# With smaller models, faulting the pages in again would cost more than the gaps do.
_LARGE_MODELS = 2**26


def return_freed_blocks() -> None:
    """From now on, a large tensor's memory goes back to the kernel as soon as it is freed."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK)


def suit_allocator_to(models: Iterable[nn.Module]) -> None:
    if sum(each.nbytes for model in models for each in model.parameters()) >= _LARGE_MODELS:
        return_freed_blocks()
    else:  # as the launcher has set it
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, int(os.environ.get("MALLOC_MMAP_THRESHOLD_", _LARGE_BLOCK)))
