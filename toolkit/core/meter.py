"""Measure the steps by the host's clock and counters. Nothing here waits for a GPU or for another rank."""

import re
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from toolkit.core.data.loader import Loader
from toolkit.record.performance import Performance

# A rank's seconds in next(loader) so far, and its peak memory in bytes.
Usage = tuple[float, int]
# torch builds a dict of all its statistics to give one, which is too slow for every step.
_SECONDS_BETWEEN_LOOKS = 0.25


class Meter:
    def __init__(self, device: torch.device, loaders: Sequence[Loader]) -> None:
        self._device, self._loaders = device, loaders
        self._began, self._next_look, self._peak = 0.0, 0.0, 0

    def start(self) -> None:
        for loader in self._loaders:  # the set-up may have taken batches
            loader.samples_served, loader.seconds_waited = 0, 0.0
        self._began = time.perf_counter()

    def own_usage(self, is_last: bool) -> Usage:
        if (now := time.perf_counter()) >= self._next_look or is_last:
            self._next_look = now + _SECONDS_BETWEEN_LOOKS
            self._peak = max(self._peak, self._peak_memory())  # the experiment may reset torch's own peak
        return sum([loader.seconds_waited for loader in self._loaders]), self._peak

    def so_far(self, steps: int, by_rank: Sequence[Usage]) -> Performance:
        waits, peaks = zip(*by_rank, strict=True)
        samples = sum([loader.samples_served for loader in self._loaders])
        return Performance(steps, time.perf_counter() - self._began, samples, max(waits), max(peaks))

    def _peak_memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        # getrusage would give the peak of the program that started this one. gVisor tells only the present figure.
        found = re.findall(rb"Vm(?:HWM|RSS):\s*(\d+)", Path("/proc/self/status").read_bytes())
        return max(map(int, found), default=0) * 1024
