"""mip-NeRF's learning rate: a sine warm-up laid over an exponential decay."""

import math
from dataclasses import dataclass

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from toolkit.experiments.ranges import Positive, Whole

FIRST_STEP_FACTOR = 0.01


@dataclass(frozen=True)
class Rates:
    lr: Positive
    final_lr: Positive
    warmup_steps: Whole


def make_schedule(optimizer: Optimizer, rates: Rates, steps: int) -> LambdaLR:
    def factor(step: int) -> float:
        final_factor = rates.final_lr / rates.lr
        return rate_factor(step, steps=max(steps, 1), warmup_steps=rates.warmup_steps, final_factor=final_factor)

    return LambdaLR(optimizer, factor)


def rate_factor(step: int, *, steps: int, warmup_steps: int, final_factor: float) -> float:
    """The multiple of the initial rate to use after `step` of `steps` updates."""
    warmed = math.sin(math.pi / 2 * step / warmup_steps) if step < warmup_steps else 1.0
    return (FIRST_STEP_FACTOR + (1 - FIRST_STEP_FACTOR) * warmed) * math.pow(final_factor, step / steps)
