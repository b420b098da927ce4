"""The few places at which Python, numpy and torch take a seed, or ask the system for one. No type is replaced."""

import ctypes
import functools
import gc
import os
import random
import sys
from types import FrameType
from typing import Any

import numpy as np
import torch

from toolkit.core.hazards.own_seed import OwnSeed
from toolkit.core.hazards.unseeded import Unseeded, invents_its_seed

# Their frames lie between the code that wants a generator seeded and the functions below.
_GO_BETWEENS = {__name__, "random", "torch.random", "torch.cuda", "torch.cuda.random"}
_GO_BETWEENS |= {"torch._compile", "torch._dynamo.eval_frame"}  # they wrap torch.manual_seed


def intercept_seeding(unseeded: Unseeded, own_seed: OwnSeed) -> None:
    _in_python(unseeded, own_seed)
    _in_numpy(unseeded, own_seed)
    _in_torch(unseeded, own_seed)
    os.register_at_fork(before=unseeded.before_fork, after_in_child=unseeded.after_fork_in_child)


def _in_python(unseeded: Unseeded, own_seed: OwnSeed) -> None:
    usual, shared = random.Random.seed, vars(random)["_inst"]

    @functools.wraps(usual)
    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        caller = _caller()
        if a is None or invents_its_seed(caller):
            usual(self, unseeded.seed_for(caller, 128))
            return
        usual(self, a, version)
        if self is shared:
            own_seed.note(caller, a)

    random.Random.seed = seed  # type: ignore[method-assign]
    random.seed = shared.seed


def _in_numpy(unseeded: Unseeded, own_seed: OwnSeed) -> None:
    usual = np.random.seed

    @functools.wraps(usual)
    def seed(seed: Any = None) -> None:
        usual(seed)
        if seed is not None:
            own_seed.note(_caller(), seed)

    vars(np.random)["seed"] = seed
    # Every unseeded generator of numpy, old or new, gets its entropy from a SeedSequence, which calls this.
    vars(np.random.bit_generator)["randbits"] = lambda bits: unseeded.seed_for(_caller(), bits)

    class Twisters:
        """`RandomState` makes an unseeded MT19937 even if it is given a seed, which must not shift other seeds."""

        def __call__(self) -> np.random.MT19937:
            return np.random.MT19937(unseeded.seed_for(_caller(), 128, perhaps_seeded=True))

        def __instancecheck__(self, instance: object) -> bool:
            return isinstance(instance, np.random.MT19937)

    vars(np.random.mtrand)["_MT19937"] = Twisters()


def _in_torch(unseeded: Unseeded, own_seed: OwnSeed) -> None:
    usual = torch.Generator.manual_seed

    def seed(self: torch.Generator) -> int:
        return usual(self, unseeded.seed_for(_caller(), 63)).initial_seed()

    def manual_seed(self: torch.Generator, seed: int) -> torch.Generator:
        usual(self, seed)
        if self is torch.default_generator:
            own_seed.note(_caller(), seed)
        return self

    # A compiled class refuses new attributes, so they go into the dict behind its read-only view.
    (methods,) = gc.get_referents(vars(torch.Generator))
    methods.update(seed=seed, manual_seed=manual_seed)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.Generator))


def _caller() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    return frame
