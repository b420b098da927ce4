"""Autograd saves weights for the backward pass. Save where they lie instead, and gather them again when needed."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from toolkit.parallel.fsdp.absent import Absent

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
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is not None and not isinstance(hooks[0], _Pack):
        pack, unpack = hooks
        with_views = _Pack(lambda tensor: pack(tensor.detach() if sharder.block_of(tensor) else tensor))
        # Whoever pushed the hooks will pop these in their place.
        torch._C._autograd._pop_saved_tensors_default_hooks()
        torch._C._autograd._push_saved_tensors_default_hooks(with_views, unpack)


def _place_of(tensor: Tensor, sharder: "Sharder") -> Callable[[], Tensor] | None:
    if type(tensor) not in (Tensor, nn.Parameter, Absent) or tensor.layout != torch.strided or tensor.is_nested:
        return None
    if sharder.block_of(tensor):
        return lambda: _gathered(tensor, sharder)
    geometry = (tensor.shape, tensor.stride(), tensor.storage_offset())
    if tensor.is_conj() or tensor.is_neg():
        return None
    if (place := sharder.flat_behind(tensor)) is not None:
        block, number = place
        return lambda: sharder.wholes_of(block)[number].as_strided(*geometry)
    base = tensor if tensor._base is None else tensor._base
    original, layout, dtype = cast_from(base), (base.shape, base.stride()), tensor.dtype
    if original is None or not sharder.block_of(original) or (base.device, base.dtype) != (original.device, dtype):
        return None

    def cast_again() -> Tensor:
        cast = torch.empty_strided(*layout, dtype=dtype, device=original.device)
        return cast.copy_(_gathered(original, sharder)).as_strided(*geometry)

    return cast_again if base._version == 0 else None


def _gathered(parameter: Tensor, sharder: "Sharder") -> Tensor:
    sharder.bring([parameter])
    return parameter.detach()


def cast_from(tensor: Tensor) -> Tensor | None:
    node: Any = tensor.grad_fn
    is_cast = type(node).__name__ == "ToCopyBackward0"
    return getattr(node.next_functions[0][0], "variable", None) if is_cast else None


def _as_it_is(tensor: Tensor) -> Callable[[], Tensor]:
    """With hooks, torch no longer checks for edits itself."""
    kept, version = tensor.detach(), tensor._version

    def fetch() -> Tensor:
        if kept._version != version:
            raise RuntimeError(
                f"A tensor of shape {tuple(kept.shape)} that the backward pass needs was changed by an in-place "
                "operation. Use the operation's other form, such as x = x + y in place of x += y."
            )
        return kept

    return fetch
