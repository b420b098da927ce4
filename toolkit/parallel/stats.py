"""What a rank tells the others of an update. It travels with the gradient, so it needs no collective of its own."""

import pickle
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# The length of the pickled facts, and the count of the numbers.
_HEAD = struct.Struct("qq")


@dataclass(frozen=True)
class DeviceStats:
    """The host knows `facts`. The `numbers` are on the device until they are read."""

    facts: Any
    numbers: Tensor

    def read(self, extra: Sequence[Tensor] = ()) -> tuple["Stats", list[float]]:
        """Its numbers and the `extra` ones, in one wait for the device."""
        values = (torch.cat([self.numbers, *map(_flat, extra)]) if extra else self.numbers).tolist()
        count = len(values) - len(extra)
        return Stats(self.facts, values[:count]), values[count:]

    def as_bytes(self, capacity: int) -> Tensor:
        """Exactly `capacity` bytes, on the device. Of stats that do not fit, they hold only the size."""
        facts, numbers = pickle.dumps(self.facts), self.numbers.view(torch.uint8)
        head = _HEAD.pack(len(facts), len(self.numbers))
        if _size_in(head) > capacity:
            facts, numbers = b"", numbers[:0]
        front = torch.frombuffer(bytearray((head + facts).ljust(capacity - len(numbers))), dtype=torch.uint8)
        # A copy from memory that is not pinned would wait for the GPU.
        front = front if numbers.is_cpu else front.pin_memory().to(numbers.device, non_blocking=True)
        return torch.cat([front, numbers])


@dataclass(frozen=True)
class Stats:
    """A rank's `DeviceStats`, once the host has read them."""

    facts: Any
    numbers: list[float]


def read_gathered(rows: Tensor, extra: Sequence[Tensor]) -> tuple[list[Stats] | int, list[float]]:
    """Each row's stats, or else the capacity that all would need; and the `extra` numbers. It is one wait."""
    capacity = rows.shape[1]
    parts = [rows.flatten(), *(_flat(each).view(torch.uint8) for each in extra)]
    content = (torch.cat(parts) if extra else parts[0]).cpu().numpy().tobytes()
    each_ranks = [content[start : start + capacity] for start in range(0, rows.numel(), capacity)]
    needed = max(map(_size_in, each_ranks))
    return needed if needed > capacity else list(map(_decode, each_ranks)), _last_numbers(content, len(extra))


def stacked(numbers: Sequence[Tensor]) -> Tensor:
    """A copy of single numbers, in one kernel if they are floats of one dtype. None of them is rounded."""
    dtype = numbers[0].dtype if numbers[0].is_floating_point() else None
    alike = (each if each.dtype == dtype else each.double() for each in map(Tensor.detach, numbers))
    return torch.stack([each.view(()) if each.dim() else each for each in alike])


def _flat(number: Tensor) -> Tensor:
    return number.double().view(1)


def _size_in(row: bytes) -> int:
    length, count = _HEAD.unpack_from(row)
    return int(_HEAD.size + length + 8 * count)


def _decode(row: bytes) -> Stats:
    length, count = _HEAD.unpack_from(row)
    facts = pickle.loads(row[_HEAD.size : _HEAD.size + length])  # from this run's own ranks, never from a file
    return Stats(facts, _last_numbers(row, count))


def _last_numbers(content: bytes, count: int) -> list[float]:
    return list(struct.unpack_from(f"{count}d", content, len(content) - 8 * count))
