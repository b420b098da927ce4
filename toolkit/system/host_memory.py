"""Suit glibc's malloc to a run: quick where it can keep what a step has freed, and lean where a model is sharded."""

import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit.system.cpython import collect_garbage
from toolkit.system.linux import M_MMAP_MAX, M_MMAP_THRESHOLD, trim_malloc, tune_malloc

if TYPE_CHECKING:
    from torch import nn

_LARGE_BLOCK = 2**20
# With smaller models, faulting the pages in again would cost more than the gaps do.
_LARGE_MODELS = 2**26


def tune_for_set_up(is_sharded: bool) -> None:
    """glibc seldom reuses the gaps that gathered weights leave, and they add up to several models."""
    if is_sharded:
        tune_malloc(M_MMAP_THRESHOLD, _LARGE_BLOCK)


def tune_for_steps(leaves_gaps: bool, models: Iterable["nn.Module"]) -> None:
    """glibc maps each large block anew, so a gradient or an activation of that size faults in all its pages."""
    size = sum(each.numel() * each.element_size() for model in models for each in model.parameters())
    if not (leaves_gaps and size >= _LARGE_MODELS):
        tune_malloc(M_MMAP_MAX, 0)


class HeapCeiling:
    """Freed memory stays for the next block, until it exceeds an allowance above the most that was ever in use."""

    def __init__(self) -> None:
        self._most_in_use = 0

    def enforce(self, allowance: int) -> None:
        """Left alone, the gaps between gathered blocks add up to several models."""
        if _resident() > self._most_in_use + max(allowance, _LARGE_MODELS):
            trim_malloc()
            self._most_in_use = max(self._most_in_use, _resident())


def give_memory_back() -> None:
    collect_garbage()
    trim_malloc()


def _resident() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
