"""glibc seldom reuses the gaps that ZeRO's buckets and gathered weights leave, and they add up to several models."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

# From glibc's malloc.h, with its default for the second.
_M_MMAP_THRESHOLD, _M_MMAP_MAX, _MOST_MAPPINGS = -3, -4, 65536
_LARGE_BLOCK = 2**20
# With a smaller model, faulting the pages in again would cost more than the gaps do.
_LARGE_MODEL = 2**26


def return_freed_blocks(model_bytes: int) -> None:
    """From now on, a large tensor's memory goes back to the kernel as soon as it is freed."""
    if model_bytes >= _LARGE_MODEL:
        _map_blocks_from(_LARGE_BLOCK)


@contextmanager
def leaving_no_gaps() -> Iterator[None]:
    """For building a model, whose size is not yet known."""
    _map_blocks_from(_LARGE_BLOCK)
    yield
    _map_blocks_from(int(os.environ.get("MALLOC_MMAP_THRESHOLD_", _LARGE_BLOCK)))


def _map_blocks_from(size: int) -> None:
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, size)
    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, _MOST_MAPPINGS)
