"""mip-NeRF's learning rate: a sine warm-up laid over a decay."""

import math
from dataclasses import dataclass
from typing import Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from toolkit.experiments.ranges import Positive, Whole

FIRST_STEP_FACTOR = 0.01
# The share of the steps, at the end, in which a linear decay happens.
LINEAR_SHARE = 0.7

Decay = Literal["exponential", "linear"]


@dataclass(frozen=True)
class Rates:
    lr: Positive
    final_lr: Positive
    warmup_steps: Whole


def make_schedule(optimizer: Optimizer, rates: Rates, steps: int, decay: Decay = "exponential") -> LambdaLR:
    def factor(step: int) -> float:
        final_factor, warmup_steps = rates.final_lr / rates.lr, rates.warmup_steps
        return rate_factor(step, steps=max(steps, 1), warmup_steps=warmup_steps, final_factor=final_factor, decay=decay)

    return LambdaLR(optimizer, factor)


def rate_factor(
    step: int, *, steps: int, warmup_steps: int, final_factor: float, decay: Decay = "exponential"
) -> float:
    """The multiple of the initial rate to use after `step` of `steps` updates."""
    warmed = math.sin(math.pi / 2 * step / warmup_steps) if step < warmup_steps else 1.0
    if decay == "linear":
        decayed = final_factor + (1 - final_factor) * min(1.0, (1 - step / steps) / LINEAR_SHARE)
    else:
        decayed = math.pow(final_factor, step / steps)
    return (FIRST_STEP_FACTOR + (1 - FIRST_STEP_FACTOR) * warmed) * decayed
