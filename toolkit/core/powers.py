"""The factors with which a checksum tells one position from another."""

import torch
from torch import Tensor


class Powers:
    """Of `base`, wrapping around as the integers of `dtype` do."""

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
