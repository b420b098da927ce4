"""The seeds that a set-up gives the global generators. The run seeds those anew at each step, so it takes them in."""

import hashlib
import inspect
from numbers import Integral
from types import CodeType, FrameType
from typing import Any

import numpy as np

from toolkit.core.own_code import OwnCode
from toolkit.core.seeds import RandomStreams
from toolkit.parallel.world import World


class OwnSeed:
    def __init__(self, streams: RandomStreams, own_code: OwnCode) -> None:
        self._streams, self._own_code = streams, own_code
        self._seeds: list[object] = []
        self._lines_with_the_rank: set[tuple[CodeType, int]] = set()
        self._is_open = True

    def note_rank(self, reader: FrameType) -> None:
        """One rank cannot see that a seed would differ on others, except by the line that gives it."""
        if self._is_open:
            self._lines_with_the_rank.add((reader.f_code, reader.f_lineno))

    def note(self, caller: FrameType, seed: Any) -> None:
        """It counts if the experiment gives it, or passes that very number to a function such as `set_seed`.

        What a library seeds for its own ends may depend on its caches, and is no part of the experiment.
        """
        if not self._is_open or self._streams.place.is_aside:
            return
        frame, called = caller, None
        while not self._own_code.has_namespace(frame.f_globals):
            if frame.f_back is None:
                return
            frame, called = frame.f_back, frame
        if (frame.f_code, frame.f_lineno) in self._lines_with_the_rank:
            return
        if called is None or (isinstance(seed, Integral) and seed in _whole_numbers_passed_to(called)):
            self._seeds.append(seed if isinstance(seed, str | bytes) else np.asarray(seed).tolist())

    def close(self) -> str | None:
        """Returns a notice if the config has chosen a seed, and the set-up has given only others."""
        was_open, self._is_open, seed = self._is_open, False, self._streams.place.seed
        if not (was_open and seed and self._seeds) or seed in self._seeds:
            return None
        return (
            f"The experiment seeds its generators with {self._seeds[-1]!r}, and the config has seed={seed}. If the "
            "first is a fixed number, every seed gets the same initial weights, so remove that call."
        )

    def enter_streams(self, world: World, call: str) -> None:
        """All ranks take rank 0's, which are those that a run on one rank has."""
        own = hashlib.sha256(repr(self._seeds).encode()).hexdigest()[:32] if self._seeds else ""
        self._streams.place.own_seed = world.gather(call, own)[0]


def _whole_numbers_passed_to(frame: FrameType) -> list[Integral]:
    names, more, more_by_name, values = inspect.getargvalues(frame)
    passed = [*map(values.get, names), *values.get(more or "", ()), *values.get(more_by_name or "", {}).values()]
    return [each for each in passed if isinstance(each, Integral) and not isinstance(each, bool)]
