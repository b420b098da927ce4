"""Random streams keyed by position in the run, never by rank, so that no generator's state is ever saved."""

import copy
import hashlib
import itertools
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from toolkit.core.device import generator_of
from toolkit.system.numpy_random import words_of
from toolkit.system.pytorch import generator_state

# As they are before a rank intercepts them.
_seed_python, _seed_numpy = random.seed, np.random.seed

# For each maker of unseeded generators, the line at which it made each.
Made = dict[str, list[str]]


def key_words(seed: object, key: tuple[object, ...], count: int) -> np.ndarray:
    """`count` 32-bit words that depend on nothing but `seed` and `key`."""
    return np.frombuffer(hashlib.shake_128(repr((seed, *key)).encode()).digest(4 * count), dtype="<u4")


class Place:
    """Where in the run the generators were last seeded, and which others have been made there since."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        # A hash of the seeds that the experiment's set-up gave, or empty.
        self.own_seed = ""
        self.is_aside = False
        # By key, what was made since the ranks last met.
        self.not_compared: dict[tuple[object, ...], Made] = {}
        self.move_to(())

    def move_to(self, key: tuple[object, ...]) -> None:
        self.key, self.made_in_threads = key, itertools.count()
        self.made: Made = {}

    def take_not_compared(self) -> dict[tuple[object, ...], Made]:
        made, self.not_compared = self.not_compared, {}
        return made


class RandomStreams:
    """Seeds the global Python, numpy and torch generators."""

    def __init__(self, seed: int, device: torch.device, fills_first_word: bool = False) -> None:
        self.place, self._fills_first_word = Place(seed), fills_first_word
        self._gpu = generator_of(device)
        self._torch_state, self._torch_seed, self._torch_words = generator_state()
        self._spare_numpy: list[np.random.MT19937] = []

    @property
    def root(self) -> object:
        """What all streams, and the order of samples, are derived from."""
        place = self.place
        return (place.seed, place.own_seed) if place.own_seed else place.seed

    def without_gpu(self) -> "RandomStreams":
        """The same streams, for a worker, which cannot touch the GPU."""
        streams = copy.copy(self)
        streams._gpu = None
        return streams

    def seed(self, *key: object) -> None:
        self.place.move_to(key)
        words = key_words(self.root, key, 10 + 624)
        _seed_python(words[:4].tobytes(), version=2)
        _seed_numpy(words[4:8])
        if self._fills_first_word and isinstance(twister := get_bit_generator(), np.random.MT19937):
            # numpy leaves this word the same for every seed, and draws with its top bit alone. But `datasets` takes
            # it as the seed of a shuffle or a split that is given none.
            words_of(twister)[0] |= words[4]
        wide_seed = int.from_bytes(words[8:10].tobytes(), "little") >> 1
        # manual_seed keeps 32 bits, so keys would start to collide after about 65,000 streams. Fill the whole state.
        self._torch_seed[0] = wide_seed
        self._torch_words[:] = words[10:]
        torch.default_generator.set_state(self._torch_state)
        if self._gpu is not None:
            self._gpu.manual_seed(wide_seed)

    def position(self) -> int:
        """A hash of where all the generators stand."""
        twister = get_bit_generator()
        numpy_state = words_of(twister).tobytes() if isinstance(twister, np.random.MT19937) else b""
        torch_states = (
            each.get_state().numpy().tobytes() for each in (torch.default_generator, self._gpu) if each is not None
        )
        return hash((random.getstate()[1], *map(zlib.crc32, (numpy_state, *torch_states))))

    def position_after_seeding(self, *key: object) -> int:
        with self.aside():
            self.seed(*key)
            return self.position()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Work that differs between ranks. Afterwards the generators are where they were, alike on every rank.

        Only numpy's spare normal number is dropped, which every rank does too.
        """
        generators = [torch.default_generator] + ([] if self._gpu is None else [self._gpu])
        python_state, torch_states = random.getstate(), [each.get_state() for each in generators]
        # Swapping numpy's generator is a hundred times quicker than saving and restoring its state.
        outer, spare = get_bit_generator(), (self._spare_numpy or [np.random.MT19937(0)]).pop()
        set_bit_generator(spare)
        place = self.place
        before = place.key, place.made, place.made_in_threads, place.is_aside
        place.move_to((*place.key, "aside"))
        place.is_aside = True
        try:
            yield
        finally:
            place.key, place.made, place.made_in_threads, place.is_aside = before
            set_bit_generator(outer)
            self._spare_numpy.append(spare)
            random.setstate(python_state)
            for generator, state in zip(generators, torch_states, strict=True):
                generator.set_state(state)
