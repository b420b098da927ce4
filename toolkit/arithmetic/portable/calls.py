"""What happens between the dispatcher and a portable kernel: the choice by dtype, and the refusals."""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from toolkit.arithmetic.kernels.dispatch import StandIn, with_outputs
from toolkit.arithmetic.portable.table import Kernel, Takes, natively, refuse, this_thread
from toolkit.system.operators import draws_random_numbers, is_within_autocast, schema_of

_HALVES = (torch.float16, torch.bfloat16)


def serving(name: str, original: Any, kernel: Kernel | None) -> StandIn:
    """The dispatcher's kernel for an operation. Most are never called, so the rest is made at the first call."""
    torchs = natively(original.call_boxed)
    prepared = cache(lambda: _prepared(name, kernel) if kernel else _refusing(name, torchs))

    def call(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        takes_two_tensors, ours = prepared()
        if takes_two_tensors and not (isinstance(args[0], Tensor) and isinstance(args[1], Tensor)):
            args = _as_tensors(args[0], args[1]) + args[2:]
        if this_thread.is_native:
            return original.call_boxed(keys, *args, **kwargs)
        result = ours(*args, **kwargs) if kernel else ours(keys, *args, **kwargs)
        return torchs(keys, *args, **kwargs) if result is NotImplemented else result

    return call


def _prepared(name: str, kernel: Kernel) -> tuple[bool, StandIn]:
    schema, (function, takes) = schema_of(name), kernel
    if takes is Takes.OUTPUT:
        return False, _filling(function)
    if takes not in (Takes.ANYTHING, Takes.GRAPH):
        function = _by_dtype(_title(name), function, takes)
    return _takes_two_tensors(schema), with_outputs(schema, function)


def _refusing(name: str, torchs: StandIn) -> tuple[bool, StandIn]:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if draws_random_numbers(name) or list(_fractional(args)):
            refuse(_title(name))
        if list(_fractional(result := torchs(keys, *args, **kwargs))):
            refuse(_title(name))
        return result

    return _takes_two_tensors(schema_of(name)), kernel


def _by_dtype(title: str, function: StandIn, takes: Takes) -> StandIn:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if getattr(args[0], "dtype", None) is torch.float32 and kwargs.get("dtype") in (None, torch.float32):
            return function(*args, **kwargs)
        if (asked := kwargs.get("dtype")) is not None:
            args, kwargs = (args[0].to(asked), *args[1:]), kwargs | {"dtype": None}
            if not _is_fractional(asked):
                return NotImplemented
        tensors = list(_fractional(args))
        dtypes = {each.dtype for each in [each for each in tensors if each.dim()] or tensors}
        if not dtypes:
            if takes is not Takes.NUMBERS and not any(isinstance(each, float) for each in args):
                return NotImplemented
            return function(*_converted(args, lambda each: each.to(torch.get_default_dtype())), **kwargs)
        if dtypes <= {torch.float32, torch.float64}:
            return function(*args, **kwargs)
        odd = min(dtypes - {torch.float32, torch.float64}, key=str)
        if odd not in _HALVES or takes is Takes.FLOATS:
            refuse(f"{title} in {str(odd).removeprefix('torch.')}", "Use float32")
        if is_within_autocast():
            refuse("torch.autocast", "Leave it out")
        result = function(*_converted(args, lambda each: each.float() if each.dtype in _HALVES else each), **kwargs)
        return result.to(odd) if len(dtypes) == 1 and isinstance(result, Tensor) else result

    return kernel


def _filling(function: StandIn) -> StandIn:
    def kernel(*args: Any, out: Tensor, **kwargs: Any) -> Any:
        if (result := function(out, *args, **kwargs)) is NotImplemented:
            return result
        return (out if out.numel() == result.numel() else out.resize_(result.shape)).copy_(result.view(out.shape))

    return kernel


def _title(name: str) -> str:
    return f"The operation {name.removeprefix('aten::').partition('.')[0]}"


def _takes_two_tensors(schema: Any) -> bool:
    return [str(each.type) for each in schema.arguments[:2] if not each.kwarg_only] == ["Tensor", "Tensor"]


def _as_tensors(first: Any, second: Any) -> tuple[Tensor, Tensor]:
    """torch hands a Python kernel the 2 of `x + 2` as a number, but its own kernels take only a tensor."""
    if getattr(first, "dtype", None) is torch.float32 and isinstance(second, float | int):
        return first, _number(repr(second), second, torch.float32)
    dtype = torch.result_type(first, second)
    if dtype in _HALVES and any(isinstance(each, Tensor) and each.dim() for each in (first, second)):
        dtype = torch.float32
    first, second = (each if isinstance(each, Tensor) else _number(repr(each), each, dtype) for each in (first, second))
    return first, second


@lru_cache(256)
def _number(spelling: str, value: complex, dtype: torch.dtype) -> Tensor:
    """The spelling keeps 0.0 and -0.0 apart."""
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu").to(dtype)


def _is_fractional(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _fractional(values: Any) -> Iterator[Tensor]:
    for each in values if isinstance(values, list | tuple) else [values]:
        if isinstance(each, list | tuple):
            yield from _fractional(each)
        elif isinstance(each, Tensor) and _is_fractional(each.dtype):
            yield each


def _converted(args: tuple[Any, ...], convert: Callable[[Tensor], Tensor]) -> list[Any]:
    return [convert(each) if isinstance(each, Tensor) else each for each in args]
