"""What `compile=true` does in the built-in experiments."""

from typing import Any

import torch
from torch import nn


def compile_for_training(module: nn.Module, *, any_rows: bool = False) -> None:
    """Evaluation and sampling stay as they are: each of their many shapes would be compiled for a few calls.

    With `any_rows`, the first input may have another length in each call.
    """
    plain = module.forward
    compiled = torch.compile(plain)
    if any_rows:
        from torch._dynamo.decorators import mark_unbacked  # private, so only the runs that need it depend on it

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return plain(*args, **kwargs)
        if any_rows:
            mark_unbacked(args[0], 0)
        return compiled(*args, **kwargs)

    module.forward = forward
