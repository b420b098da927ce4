"""When ZeRO frees a gathered weight, autograd still holds its transpose and autocast its half-precision copy.

By the end of a forward pass, either would add up to the whole model.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.core.tensors import address_of, tensors_in
from toolkit.parallel.deepspeed.slices import Slice
from toolkit.parallel.fsdp.saved import Casts
from toolkit.system.pytorch import base_of, cast_from, version_of


def place_of(slices: dict[int, Slice], tensor: Tensor) -> Callable[[], Tensor] | None:
    """If `tensor` is a view of a weight or of its cast: what makes it again in the backward pass."""
    is_plain = type(tensor) in (Tensor, nn.Parameter, _Uncast) and tensor.layout == torch.strided
    if not is_plain or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return None
    base = base_of(tensor)
    own = slices.get(id(base)) or (slices.get(id(cast_from(base))) if version_of(base) == 0 else None)
    if own is None or address_of(base) != address_of(tensor) or base.dtype != tensor.dtype or not base.is_contiguous():
        return None
    shape, strides, start = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()
    device, dtype = tensor.device, tensor.dtype

    def again() -> Tensor:
        whole = _whole(own).to(device, dtype)
        return whole.as_strided(shape, strides, whole.storage_offset() + start)

    return again


def _whole(own: Slice) -> Tensor:
    """ZeRO has gathered it, unless it was used outside its module. That is so on all ranks or on none."""
    if _is_gathered(own.parameters[0]):
        return own.parameters[0].data
    own.world.meet()
    own.world.all_gather(whole := own.new_whole(), own.values)
    return whole


def _is_gathered(parameter: Any) -> bool:
    return bool(parameter.ds_status.name == "AVAILABLE")


class _Uncast(nn.Parameter):
    """A parameter whose copy in autocast's cache has no elements. It gets them back when it is next used."""

    half_copy: Casts

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_use = getattr(func, "__name__", "") not in ("__get__", "__set__", "__hash__")
        for each in tensors_in((args, kwargs)) if is_use else ():
            if isinstance(each, cls) and _is_gathered(each):
                vars(each)["half_copy"], casts = None, each.half_copy
                each.__class__ = nn.Parameter  # type: ignore[assignment]
                casts.refill()
        return nn.Parameter.__torch_function__(func, types, args, kwargs or {})


def free_casts_with(parameter: Any) -> None:
    """From now on, whenever ZeRO frees this parameter."""
    parameter.partition = partial(_free, parameter, parameter.partition)


def _free(parameter: Any, partition: Callable[..., None], *arguments: Any, **options: Any) -> None:
    is_cast = type(parameter) is nn.Parameter and torch.is_autocast_enabled(parameter.device.type)
    if is_cast and _is_gathered(parameter):
        parameter.half_copy = Casts()
        parameter.half_copy.empty([parameter])
        parameter.__class__ = _Uncast
    kind, parameter.__class__ = type(parameter), nn.Parameter
    partition(*arguments, **options)
    parameter.__class__ = kind
