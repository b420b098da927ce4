"""Which sample stands at each position of a loader's endless stream: epoch after epoch, each one shuffled anew."""

from typing import Any

import numpy as np

from toolkit.core.seeds import key_words
from toolkit.errors import ToolkitError

# Up to this many samples an epoch's order is held whole. A larger one is computed a block at a time.
_BLOCK = 2**16
_ROUNDS = 6


class SampleOrder:
    """Memory, and the time to find a position, do not grow with the data set or with the position."""

    def __init__(self, size: int, shuffle: bool, seed: object, name: str) -> None:
        self._size, self._shuffle, self._seed, self._name = size, shuffle, seed, name
        self._cached: tuple[tuple[int, int], np.ndarray] | None = None

    def reseed(self, seed: object) -> None:
        self._seed, self._cached = seed, None

    def indices(self, position: int, count: int) -> list[int]:
        found: list[int] = []
        while len(found) < count:
            epoch, within_epoch = divmod(position + len(found), self._size)
            block, offset = divmod(within_epoch, _BLOCK)
            if self._cached is None or self._cached[0] != (epoch, block):
                self._cached = (epoch, block), self._block(epoch, block)
            found += self._cached[1][offset : offset + count - len(found)].tolist()
        return found

    def _block(self, epoch: int, block: int) -> np.ndarray:
        places = np.arange(block * _BLOCK, min((block + 1) * _BLOCK, self._size), dtype=np.uint64)
        if not self._shuffle:
            return places
        keys = key_words(self._seed, ("order", self._name, epoch), 2 * _ROUNDS).view("<u8")
        if self._size <= _BLOCK:
            return np.argsort(_mix(_mix(places ^ keys[0]) ^ keys[1]), kind="stable")
        # The cipher permutes a power of four. Applying it until a value is in range permutes the range itself.
        half_bits = ((self._size - 1).bit_length() + 1) // 2
        outside = np.ones(len(places), dtype=bool)
        while outside.any():
            places[outside] = _feistel(places[outside], keys, half_bits)
            outside = places >= self._size
        return places


class WeightedOrder:
    """Each position draws a sample anew, with replacement, in proportion to its weight."""

    def __init__(self, weights: Any, size: int, seed: object, name: str) -> None:
        values = np.asarray(weights, dtype=np.float64)
        if values.shape != (size,) or not (np.isfinite(values).all() and values.min() >= 0 and values.any()):
            raise ToolkitError(
                f"run.loader got weights of the shape {values.shape} for {size} samples. Give each sample one finite "
                "weight from 0 up, and some more than 0."
            )
        self._bounds, self._name = np.cumsum(values), name
        self.reseed(seed)

    def reseed(self, seed: object) -> None:
        self._keys = key_words(seed, ("draws", self._name), 4).view("<u8")

    def indices(self, position: int, count: int) -> list[int]:
        bits = _mix(_mix(np.arange(position, position + count, dtype=np.uint64) ^ self._keys[0]) ^ self._keys[1])
        # In (0, 1], so that a sample of no weight at either end is never found.
        uniform = ((bits >> np.uint64(11)) + np.uint64(1)) * 2.0**-53
        found: list[int] = np.searchsorted(self._bounds, uniform * self._bounds[-1]).tolist()
        return found


def _feistel(values: np.ndarray, keys: np.ndarray, half_bits: int) -> np.ndarray:
    shift, mask = np.uint64(half_bits), np.uint64(2**half_bits - 1)
    left, right = values >> shift, values & mask
    for key in keys:
        left, right = right, left ^ (_mix(right ^ key) & mask)
    return np.asarray(left << shift | right)


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer: a bijection in which each input bit sways every output bit."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ values >> np.uint64(31))
