"""The few places at which Python, numpy and torch take a seed, or ask the system for one. No type is replaced."""

import functools
import os
import random
from types import FrameType
from typing import Any

import numpy as np
import torch

from toolkit.core.hazards.own_seed import OwnSeed
from toolkit.core.hazards.unseeded import Unseeded, invents_its_seed
from toolkit.system import cpython
from toolkit.system.numpy_random import replace_entropy

# Their frames lie between the code that wants a generator seeded and the functions below.
_GO_BETWEENS = {__name__, replace_entropy.__module__, "random", "torch.random", "torch.cuda", "torch.cuda.random"}
_GO_BETWEENS |= {"torch._compile", "torch._dynamo.eval_frame"}  # they wrap torch.manual_seed


def intercept_seeding(unseeded: Unseeded, own_seed: OwnSeed) -> None:
    _in_python(unseeded, own_seed)
    _in_numpy(unseeded, own_seed)
    _in_torch(unseeded, own_seed)
    os.register_at_fork(before=unseeded.before_fork, after_in_child=unseeded.after_fork_in_child)


def _in_python(unseeded: Unseeded, own_seed: OwnSeed) -> None:
    usual, shared = random.Random.seed, random.getstate.__self__  # type: ignore[attr-defined]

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
    # `RandomState` asks even if it is given a seed, which must not shift other seeds.
    replace_entropy(
        lambda bits: unseeded.seed_for(_caller(), bits), lambda: unseeded.seed_for(_caller(), 128, perhaps_seeded=True)
    )


def _in_torch(unseeded: Unseeded, own_seed: OwnSeed) -> None:
    usual = torch.Generator.manual_seed

    def seed(self: torch.Generator) -> int:
        return usual(self, unseeded.seed_for(_caller(), 63)).initial_seed()

    def manual_seed(self: torch.Generator, seed: int) -> torch.Generator:
        usual(self, seed)
        if self is torch.default_generator:
            own_seed.note(_caller(), seed)
        return self

    if not all(cpython.set_on_native_type(torch.Generator, each.__name__, each) for each in (seed, manual_seed)):
        _in_torchs_function(own_seed)


def _in_torchs_function(own_seed: OwnSeed) -> None:
    """It sees less than the generator's own methods do, but it is what nearly all programs call."""
    usual = torch.manual_seed

    @functools.wraps(usual)
    def manual_seed(seed: Any) -> torch.Generator:
        generator = usual(seed)
        own_seed.note(_caller(), int(seed))
        return generator

    torch.manual_seed = torch.random.manual_seed = manual_seed


def _caller() -> FrameType:
    frame = cpython.caller()
    while frame.f_back and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    return frame
