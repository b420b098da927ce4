"""A parameter whose elements lie spread over the ranks. Any use of them gathers it, and makes it a plain one again."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from toolkit.core.tensors import tensors_in

_ATTRIBUTES = {"shape", "dtype", "device", "layout", "ndim", "itemsize", "nbytes", "requires_grad", "grad_fn"}
_ATTRIBUTES |= {"is_leaf", "is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested", "is_quantized", "retains_grad"}
_METHODS = {"size", "dim", "numel", "nelement", "ndimension", "element_size", "is_floating_point", "is_complex"}
_METHODS |= {"__len__", "__hash__", "requires_grad_", "register_hook", "register_post_accumulate_grad_hook"}
_METHODS |= {"get_device", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"}
_METHODS |= {"_has_compatible_shallow_copy_type"}
_DESCRIPTIONS = {getattr(Tensor, name) for name in _ATTRIBUTES}


class Keeper(Protocol):
    def bring(self, parameters: list[Tensor]) -> None: ...

    def keeps_gradient_of(self, parameter: Tensor) -> bool: ...


class Absent(nn.Parameter):
    """Its shape, dtype and device are right. All of its elements are one NaN."""

    # Only the classes that `absent_class` makes have one.
    keeper: ClassVar[Keeper]

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not cls._needs_elements(func, args, kwargs or {}):
            return nn.Parameter.__torch_function__(func, types, args, kwargs or {})
        cls.keeper.bring([each for each in tensors_in((args, kwargs)) if isinstance(each, nn.Parameter)])
        return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self.keeper.bring([self])
        return copy.deepcopy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.keeper.bring([self])
        return self.__reduce_ex__(protocol)

    @classmethod
    def _needs_elements(cls, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
        name, attribute = getattr(func, "__name__", ""), getattr(func, "__self__", None)
        if name in ("__get__", "__set__"):
            if attribute is Tensor.grad:
                return cls.keeper.keeps_gradient_of(args[0])
            # Module.to assigns a parameter to itself where it has nothing to convert.
            return attribute not in _DESCRIPTIONS and not (name == "__set__" and args[0] is args[1])
        if name == "to":
            return _is_absent_and_converted(args, kwargs)
        return name not in _METHODS


def absent_class(keeper: Keeper) -> type[Absent]:
    """For the parameters that `keeper` gathers. An attribute of theirs would be copied and pickled with them."""
    return type(Absent.__name__, (Absent,), {"keeper": keeper})


def _is_absent_and_converted(args: Any, kwargs: dict[str, Any]) -> bool:
    """`x.to(parameter)` needs none of the parameter's elements, and neither does a `to` that changes nothing."""
    if not isinstance(args[0], Absent):
        return False
    small = torch.empty((0,) * args[0].dim(), dtype=args[0].dtype, device=args[0].device)
    return small.to(*args[1:], **kwargs) is not small


def stand_in_for(like: Tensor, device: torch.device) -> Tensor:
    filling = torch.nan if like.is_floating_point() or like.is_complex() else 0
    return torch.full((), filling, dtype=like.dtype, device=device).expand(like.shape)


def make_plain(parameter: nn.Parameter, elements: Tensor) -> None:
    parameter.__class__ = nn.Parameter
    parameter.data = elements


def make_absent(parameter: nn.Parameter, stand_in: Tensor, absent: type[Absent]) -> None:
    make_plain(parameter, stand_in)
    parameter.__class__ = absent
