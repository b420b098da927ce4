"""mip-NeRF's learning rate: a sine warm-up laid over an exponential decay."""

import math

FIRST_STEP_FACTOR = 0.01


def rate_factor(step: int, *, steps: int, warmup_steps: int, final_factor: float) -> float:
    """The multiple of the initial rate to use after `step` of `steps` updates."""
    warmed = math.sin(math.pi / 2 * step / warmup_steps) if step < warmup_steps else 1.0
    return (FIRST_STEP_FACTOR + (1 - FIRST_STEP_FACTOR) * warmed) * math.pow(final_factor, step / steps)
