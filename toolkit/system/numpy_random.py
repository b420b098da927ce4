"""numpy's generators: their state in memory, and where they get a seed if they are given none."""

import ctypes
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from toolkit.system.interfaces import interface

# A Mersenne Twister's words, and its position among them.
_WORDS = 624 + 1


@interface("numpy", "the memory of an MT19937", "seeding and comparing generators quickly", "Steps are slower.")
def _memory() -> bool:
    twister = np.random.MT19937(0)
    twister.random_raw(3)
    return _in_memory(twister).tobytes() == _ThroughState(twister).tobytes()


@lru_cache(16)
def words_of(twister: np.random.MT19937) -> Any:
    """A live view, to index or to read with `tobytes`. Asking numpy for the state takes longer than all of seeding."""
    return _in_memory(twister) if _memory.works else _ThroughState(twister)


def _in_memory(twister: np.random.MT19937) -> np.ndarray:
    memory: Any = (ctypes.c_uint32 * _WORDS).from_address(twister.ctypes.state_address)
    memory.owner = twister  # which must live as long as the view
    return np.frombuffer(memory, np.uint32)


class _ThroughState:
    def __init__(self, twister: Any) -> None:
        self._twister = twister

    def __getitem__(self, index: int) -> Any:
        return self._twister.state["state"]["key"][index]

    def __setitem__(self, index: int, word: int) -> None:
        state = self._twister.state
        state["state"]["key"][index] = word
        self._twister.state = state

    def tobytes(self) -> bytes:
        state = self._twister.state["state"]
        return np.append(state["key"], state["pos"]).astype(np.uint32).tobytes()


@interface(
    "numpy",
    "bit_generator.randbits and mtrand._MT19937",
    "seeding the generators that are made without a seed",
    "Give each of numpy's generators a seed, or the run will not repeat.",
)
def _entropy() -> bool:
    replace_entropy(lambda bits: 5, lambda: 7)
    is_new_seeded = np.random.default_rng().random() == np.random.default_rng(5).random()
    return is_new_seeded and np.random.RandomState().rand() == np.random.RandomState(np.random.MT19937(7)).rand()


def replace_entropy(random_bits: Callable[[int], int], seed_of_random_state: Callable[[], int]) -> None:
    """Every unseeded generator gets its entropy from a SeedSequence, which will call `random_bits`.

    `RandomState` makes an unseeded MT19937 even if it is given a seed, and so has a source of its own.
    """

    class Twisters:
        __instancecheck__ = np.random.MT19937.__instancecheck__

        def __call__(self) -> np.random.MT19937:
            return np.random.MT19937(seed_of_random_state())

    for module, name, stand_in in (("bit_generator", "randbits", random_bits), ("mtrand", "_MT19937", Twisters())):
        if hasattr(owner := getattr(np.random, module, None), name):
            setattr(owner, name, stand_in)
        else:
            _entropy.do_without(f"{module} has no {name}")
