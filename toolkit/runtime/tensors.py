"""Tensors as bytes, and tensors inside nested containers."""

import copy
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16}
# What torch's own allocator gives. Some kernels round differently at other addresses.
_ALIGNMENT = 64


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of `value` with `function` applied to each tensor in its mappings, sequences and dataclasses."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = map_tensors(function, item)
        return mapped
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(instance, field.name, map_tensors(function, getattr(value, field.name)))
        return instance
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found


def aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.layout == torch.strided and tensor.data_ptr() % _ALIGNMENT else tensor


def as_bytes(tensor: Tensor) -> Tensor:
    """The tensor's elements in row-major order, as a flat uint8 tensor on the same device."""
    flat = tensor.detach().resolve_conj().contiguous().view(-1)
    # A tensor with one element or none counts as contiguous at any stride, which a view of bytes does not accept.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def from_bytes(content: Tensor, dtype: torch.dtype, shape: Iterable[int], device: torch.device | str) -> Tensor:
    tensor = torch.empty(tuple(shape), dtype=dtype, device=device)
    as_bytes(tensor).copy_(content)
    return tensor


def tensor_digest(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}\n".encode())
    digest.update(as_bytes(tensor).cpu().numpy().data)
    return digest.hexdigest()


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Each tensor's bits summed as integers modulo 2**32. Such a sum has no order, and is made on the device."""
    sums = []
    for tensor in tensors:
        width = tensor.element_size()
        integers = (as_bytes(tensor) if width > 4 else tensor).view(_INTEGER_OF_WIDTH.get(width, torch.int32))
        sums.append(integers.sum(dtype=torch.int32))
    return torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []
