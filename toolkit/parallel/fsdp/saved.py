"""What torch itself holds of a block that has been freed. Either kind would add up to the whole model.

Autograd saves weights for the backward pass. We save where they lie instead, and gather them again when needed.
Autocast keeps a half-precision copy of each weight until the forward pass ends. Its cache cannot be cleared on the way,
since the gradient of a weight that is used twice would then round otherwise. So we empty the copies, and refill them.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from toolkit.parallel.fsdp.absent import stand_in_for
from toolkit.system.pytorch import (
    base_of,
    cast_from,
    replace_saved_tensors_hooks,
    saved_tensors_hooks_in_force,
    version_of,
)

if TYPE_CHECKING:
    from toolkit.parallel.fsdp.sharder import Sharder


class _Pack(partial[Any]):
    """A hook for saved tensors that knows of sharded weights."""


def saving_places(
    sharder: "Sharder", place_of_lent: Callable[[Tensor], Callable[[], Tensor] | None] = lambda tensor: None
) -> saved_tensors_hooks:
    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        return _place_of(tensor, sharder) or place_of_lent(tensor) or _as_it_is(tensor)

    return saved_tensors_hooks(_Pack(pack), lambda fetch: fetch())


def give_other_hooks_views(sharder: "Sharder") -> None:
    """Gradient checkpointing's hook may keep a parameter itself, and find it empty later. A view keeps its block."""
    hooks = saved_tensors_hooks_in_force()
    if hooks is not None and not isinstance(hooks[0], _Pack):
        pack, unpack = hooks
        with_views = _Pack(lambda tensor: pack(tensor.detach() if sharder.block_of(tensor) else tensor))
        replace_saved_tensors_hooks(with_views, unpack)


def _place_of(tensor: Tensor, sharder: "Sharder") -> Callable[[], Tensor] | None:
    if type(tensor) not in (Tensor, nn.Parameter, sharder.absent) or tensor.layout != torch.strided or tensor.is_nested:
        return None
    if sharder.block_of(tensor):
        return lambda: _gathered(tensor, sharder)
    geometry = (tensor.shape, tensor.stride(), tensor.storage_offset())
    if tensor.is_conj() or tensor.is_neg():
        return None
    if (place := sharder.flat_behind(tensor)) is not None:
        block, number = place
        return lambda: sharder.wholes_of(block)[number].as_strided(*geometry)
    base = base_of(tensor)
    original, layout, dtype = cast_from(base), (base.shape, base.stride()), tensor.dtype
    if original is None or not sharder.block_of(original) or (base.device, base.dtype) != (original.device, dtype):
        return None

    def cast_again() -> Tensor:
        cast = torch.empty_strided(*layout, dtype=dtype, device=original.device)
        return cast.copy_(_gathered(original, sharder)).as_strided(*geometry)

    return cast_again if version_of(base) == 0 else None


def _gathered(parameter: Tensor, sharder: "Sharder") -> Tensor:
    sharder.bring([parameter])
    return parameter.detach()


def _as_it_is(tensor: Tensor) -> Callable[[], Tensor]:
    """With hooks, torch no longer checks for edits itself."""
    kept, version = tensor.detach(), version_of(tensor)

    def fetch() -> Tensor:
        if version_of(kept) != version:
            raise RuntimeError(
                f"A tensor of shape {tuple(kept.shape)} that the backward pass needs was changed by an in-place "
                "operation. Use the operation's other form, such as x = x + y in place of x += y."
            )
        return kept

    return fetch


class Casts:
    """A block's copies in autocast's cache. They lose their elements with the block, and get them back with it."""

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
