"""What the stand-ins' sums share.

They add with `index_add_`. In deterministic mode its CUDA kernel sorts the indices, and then adds in that order.
"""

import torch

# The most numbers in one temporary tensor. It fixes the order of sums, so changing it changes results.
_PIECE = 2**25


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which to add numbers of this one."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point or dtype.is_complex else dtype


def pieces(count: int, numbers_each: int) -> list[slice]:
    """Cut `count` items into runs whose temporary tensors stay small."""
    length = max(1, _PIECE // max(1, numbers_each))
    return [slice(start, start + length) for start in range(0, count, length)]
