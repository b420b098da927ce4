"""Prefix sums that are deterministic on CUDA, which `torch.cumsum` is not in every release."""

import torch
from torch import Tensor

from toolkit.experiments.nerf.constants import constant


def sums_before(values: Tensor) -> Tensor:
    """For each entry of the last axis, the sum of the entries before it."""
    with torch.autocast(values.device.type, enabled=False):
        return values @ _is_before(values.shape[-1], values.dtype, values.device)


@constant
def _is_before(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ones(count, count, dtype=dtype, device=device).triu(diagonal=1)
