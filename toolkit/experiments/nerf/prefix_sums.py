"""Prefix sums that are deterministic on CUDA, which `torch.cumsum` is not in every release."""

import torch
from torch import Tensor


def sums_before(values: Tensor) -> Tensor:
    """For each entry of the last axis, the sum of the entries before it."""
    count = values.shape[-1]
    is_before = values.new_ones(count, count).triu(diagonal=1)
    with torch.autocast(values.device.type, enabled=False):
        return values @ is_before
