"""Small tensors that every pass needs. Making them anew would be a good part of a small micro-batch's time."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor


def constant(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Keeps the tensor for each set of arguments. Compiled code has its own way of keeping it."""
    kept = cache(make)
    return lambda *arguments: (make if torch.compiler.is_compiling() else kept)(*arguments)
