"""The integer behind a step's fingerprint: a checksum of weights, made on their device."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from operator import attrgetter

import torch
from torch import Tensor

from toolkit.core.tensors import as_bytes, inner_tensors
from toolkit.system.pytorch import flatten

MODULUS = 2**32
# Odd, and of the greatest order, so that two positions less than 2**30 apart never share a factor.
_BASE = 0x9E3779B5
INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16}
# Words at a time: on a CPU what fits its cache, on a GPU enough to hide the launches. The result is the same.
_CHUNK = {"cpu": 2**17}
_GPU_CHUNK = 2**23


class Powers:
    """The factors that tell one position from another. They wrap around as the integers of `dtype` do."""

    def __init__(self, base: int, dtype: torch.dtype, count_on_cpu: int, count_on_gpu: int) -> None:
        self._base, self._dtype, self._modulus = base, dtype, 1 << 8 * dtype.itemsize
        self._count_on_cpu, self._count_on_gpu = count_on_cpu, count_on_gpu
        self._tables: dict[torch.device, Tensor] = {}

    def at(self, exponent: int) -> int:
        half = self._modulus // 2
        return (pow(self._base, exponent, self._modulus) + half) % self._modulus - half

    def on(self, device: torch.device) -> Tensor:
        """The first ones, in order."""
        if device not in self._tables:
            table = torch.ones(1, dtype=self._dtype, device=device)
            while len(table) < (self._count_on_cpu if device.type == "cpu" else self._count_on_gpu):
                table = torch.cat([table, table * self.at(len(table))])
            self._tables[device] = table
        return self._tables[device]


_POWERS = Powers(_BASE, torch.int32, _CHUNK["cpu"], _GPU_CHUNK)


def checksum(tensors: Iterable[Tensor], start: int = 0) -> int:
    """The sum of each word times _BASE ** its position, which counts from `start` through all the tensors.

    The checksums of the parts of a model, each with its own `start`, add up to that of the whole.
    """
    return read_checksums([begin_checksum([(tensors, start)])])[0]


@torch.no_grad()
def begin_checksum(parts: Iterable[tuple[Iterable[Tensor], int]]) -> list[Tensor]:
    """The terms of the checksum of several parts, each with its start. The host does not wait for them."""
    # For each device, its chunks laid over one another, each times the factor of its first word.
    columns: dict[torch.device, Tensor] = {}
    for tensors, start in parts:
        for chunk in _chunks(_unwrapped(tensors)):
            # A flipped sign bit would cancel every other one, unless it reached the lower bits too.
            mixed, factor = (chunk >> 16).add_(chunk), _POWERS.at(start)
            earlier = columns.get(chunk.device)
            if earlier is not None and len(earlier) >= len(chunk):
                (earlier if len(earlier) == len(chunk) else earlier[: len(chunk)]).add_(mixed, alpha=factor)
            else:
                columns[chunk.device] = mixed if factor == 1 else mixed.mul_(factor)
                if earlier is not None:
                    mixed[: len(earlier)].add_(earlier)
            start += len(chunk)
    return [each.mul_(_POWERS.on(device)[: len(each)]).sum(dtype=torch.int32) for device, each in columns.items()]


def read_checksums(begun: list[list[Tensor]]) -> list[int]:
    """In one wait for the device."""
    terms = iter(_read([term for each in begun for term in each]))
    return [sum(islice(terms, len(each))) % MODULUS for each in begun]


def words_in(count: int, dtype: torch.dtype) -> int:
    """The positions that `count` elements take."""
    return count * max(1, dtype.itemsize // 4)


def format_1_checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Each tensor's plain sum. A run of format 1 keeps these, so that its recorded fingerprints can be compared."""
    return _read([_words(tensor).sum(dtype=torch.int32) for tensor in _unwrapped(tensors)])


def _unwrapped(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        yield from inner_tensors("", tensor).values()


def _words(tensor: Tensor) -> Tensor:
    width = tensor.element_size()
    return (as_bytes(tensor) if width > 4 else tensor).view(INTEGER_OF_WIDTH.get(width, torch.int32))


def _chunks(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Small tensors are joined and large ones cut, so that the number of kernels follows the bytes."""
    for (device, dtype), alike in groupby(tensors, key=attrgetter("device", "dtype")):
        most = _CHUNK.get(device.type, _GPU_CHUNK) // words_in(1, dtype)
        waiting: list[Tensor] = []
        count = 0
        for tensor in alike:
            if waiting and count + tensor.numel() > most:
                yield from _cut(waiting, device)
                waiting, count = [], 0
            waiting.append(tensor)
            count += tensor.numel()
        yield from _cut(waiting, device)


def _cut(tensors: list[Tensor], device: torch.device) -> Iterator[Tensor]:
    words, most = _words(flatten(tensors)), _CHUNK.get(device.type, _GPU_CHUNK)
    for piece in words.split(most) if words.numel() > most else [words]:
        yield piece.int()


def _read(sums: list[Tensor]) -> list[int]:
    if len(sums) < 2:
        return [int(each) for each in sums]
    return torch.stack([each.to(sums[0].device) for each in sums]).tolist()
