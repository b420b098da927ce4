"""Suit glibc's malloc to a run: quick where it can keep what a step has freed, and lean where a model is sharded."""

import ctypes
import gc
from collections.abc import Iterable

from torch import nn

# From glibc's malloc.h.
_M_MMAP_THRESHOLD, _M_MMAP_MAX = -3, -4
_LARGE_BLOCK = 2**20
# With smaller models, faulting the pages in again would cost more than the gaps do.
_LARGE_MODELS = 2**26


def tune_for_set_up(is_sharded: bool) -> None:
    """glibc seldom reuses the gaps that gathered weights leave, and they add up to several models."""
    if is_sharded:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK)


def tune_for_steps(is_sharded: bool, models: Iterable[nn.Module]) -> None:
    """glibc maps each large block anew, so a gradient or an activation of that size faults in all its pages."""
    size = sum(each.numel() * each.element_size() for model in models for each in model.parameters())
    if not (is_sharded and size >= _LARGE_MODELS):
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)


def give_memory_back() -> None:
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # glibc keeps what was freed
