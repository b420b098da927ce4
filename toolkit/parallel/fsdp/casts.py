"""Autocast keeps a half-precision copy of each weight until the forward pass ends, which adds up to the whole model.

Its cache cannot be cleared on the way, since the gradient of a weight that is used twice would then round otherwise.
"""

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from toolkit.parallel.fsdp.absent import stand_in_for


class Casts:
    """A block's copies in that cache. They lose their elements with the block, and get them back with it."""

    def __init__(self) -> None:
        self._emptied: dict[int, tuple[nn.Parameter, Tensor]] = {}

    def empty(self, parameters: list[nn.Parameter]) -> None:
        is_caching = torch.is_autocast_enabled(parameters[0].device.type) and torch.is_autocast_cache_enabled()
        for each in parameters if is_caching and not torch.is_inference_mode_enabled() else ():
            if each.requires_grad and each.dtype == torch.float32 and each.dim() > 1:
                self._emptied[id(each)] = (each, _cached_copy_of(each))
        for _, cast in self._emptied.values():
            cast.data = stand_in_for(cast, cast.device)

    def refill(self) -> None:
        for parameter, cast in self._emptied.values():
            cast.data = parameter.detach().to(cast.dtype)

    def forget(self) -> None:
        if self._emptied:
            self._emptied = {}
            torch.clear_autocast_cache()


def _cached_copy_of(parameter: nn.Parameter) -> Tensor:
    """Nothing shows the cache, but an operation under autocast saves its entry for the backward pass."""
    saved: list[Tensor] = []
    slope = torch.ones(1, dtype=torch.get_autocast_dtype(parameter.device.type), device=parameter.device)
    with torch.enable_grad(), saved_tensors_hooks(saved.append, lambda nothing: nothing):
        torch.prelu(parameter, slope.requires_grad_())
    return next(each for each in saved if each.numel() == parameter.numel() and each is not slope)
