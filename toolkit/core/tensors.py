"""Tensors as bytes, tensors inside nested containers, and many tensors at once."""

import copy
import dataclasses
import hashlib
import zlib
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from toolkit.system.pytorch import copy_each, flatten

Layout = tuple[torch.dtype, tuple[int, ...]]
SCALARS = (NoneType, bool, int, float, complex, str, bytes)
# What torch's own allocator gives. Some kernels round differently at other addresses.
_ALIGNMENT = 64
# Every dtype's size divides it.
_PADDING = 16


def map_tensors(function: Callable[[Tensor], Any], value: Any, movable: Callable[[Any], Any] | None = None) -> Any:
    """A copy of `value` with `function` applied to each tensor in its mappings, sequences and dataclasses.

    If given, `movable` is applied instead to each object that has a method `to`, but for mappings and modules.
    """
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = map_tensors(function, item, movable)
        return mapped
    if movable and callable(getattr(type(value), "to", None)) and not isinstance(value, torch.nn.Module):
        return movable(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item, movable) for item in value]
        if isinstance(value, PackedSequence) and isinstance(items[1], Tensor) and not items[1].is_cpu:
            items[1] = value.batch_sizes  # torch reads them on the host
        return _sequence_like(value, items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(instance, field.name, map_tensors(function, getattr(value, field.name), movable))
        return instance
    return value


def _sequence_like(original: list[Any] | tuple[Any, ...], items: list[Any]) -> Any:
    """Without a subclass's own constructor, which may take other arguments or check them."""
    kind = type(original)
    if kind in (list, tuple, torch.Size) or hasattr(kind, "n_sequence_fields"):  # such as what torch.max returns
        return kind(items)
    made: Any = list.__new__(kind) if issubclass(kind, list) else tuple.__new__(kind, items)
    if isinstance(made, list):
        list.extend(made, items)
    getattr(made, "__dict__", {}).update(getattr(original, "__dict__", {}))
    return made


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found


def aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.layout == torch.strided and tensor.data_ptr() % _ALIGNMENT else tensor


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def widened(tensor: Tensor) -> Tensor:
    """In fp32 at the least."""
    is_wide = tensor.dtype in (torch.float32, torch.float64)
    return tensor if is_wide else tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def unmapped(value: Any, device: torch.device) -> Any:
    """`value`, with a copy on `device` in place of each tensor that is a view of a file."""

    def own(tensor: Tensor) -> Tensor:
        is_mapped = tensor.layout == torch.strided and not tensor.untyped_storage().resizable()
        return tensor.to(device, copy=True) if is_mapped else tensor

    return map_tensors(own, value)


def inner_tensors(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """The tensor, or those that it wraps, as a quantized weight of torchao wraps its integers and scales."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return {name: tensor}
    parts = (inner_tensors(f"{name}.{key}", getattr(tensor, key)) for key in tensor.__tensor_flatten__()[0])
    return {key: inner for part in parts for key, inner in part.items()}


def in_memory_order(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous():
        return tensor
    return tensor.detach().permute(sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis]))


def span_of(tensor: Tensor) -> int:
    """How many elements of memory lie from its first to its last."""
    reaches = ((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return 1 + sum(reaches) if tensor.numel() else 0


def lies_within(part: object, whole: Tensor) -> bool:
    """Whether `part` is a plain tensor in the memory of `whole`, which must be one too."""
    if not isinstance(part, Tensor) or part.device != whole.device:
        return False
    if any(type(each) not in (Tensor, torch.nn.Parameter) or each.layout != torch.strided for each in (part, whole)):
        return False
    start = part.data_ptr() - whole.data_ptr()
    return 0 <= start <= span_of(whole) * whole.element_size() - span_of(part) * part.element_size()


def copy_with_strides(tensor: Tensor) -> Tensor:
    """Kernels are chosen by strides, and round differently. `clone` keeps only those of a dense tensor."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_contiguous() or not tensor.numel():
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    copied = tensor.detach().as_strided((span_of(tensor),), (1,)).clone()
    return copied.as_strided(tensor.shape, tensor.stride()).requires_grad_(tensor.requires_grad)


def unusual_strides(tensors: Mapping[str, Tensor]) -> dict[str, list[int]]:
    """Of the tensors that fill their memory, but not in row-major order."""
    permuted = {name: each for name, each in tensors.items() if not each.is_contiguous()}
    return {name: list(each.stride()) for name, each in permuted.items() if in_memory_order(each).is_contiguous()}


def with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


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


def value_digest(value: Any) -> object:
    """Of the numbers and text in `value`, for comparing it. Other objects have no spelling that two copies share."""
    if isinstance(value, Tensor):
        return tensor_digest(value) if value.layout == torch.strided and not value.is_nested else None
    if isinstance(value, np.ndarray | np.generic):
        return None if value.dtype.hasobject else zlib.crc32(value.tobytes())
    if isinstance(value, Mapping | list | tuple):
        return [value_digest(part) for part in (value.values() if isinstance(value, Mapping) else value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [value_digest(getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return repr(value) if isinstance(value, SCALARS) else None


@torch.no_grad()
def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """In a kernel for each dtype, and not in one for each tensor."""
    alike: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        if _is_plain(target):
            group = alike.get(key := (target.dtype, target.is_cpu)) or alike.setdefault(key, ([], []))
            group[0].append(target)
            group[1].append(source)
        else:
            target.copy_(source)
    for group in alike.values():
        copy_each(*group)


@torch.no_grad()
def clones(tensors: Sequence[Tensor]) -> list[Tensor]:
    copies = [torch.empty_like(each) if _is_plain(each) else each.clone() for each in tensors]
    plain = [place for place, each in enumerate(tensors) if _is_plain(each)]
    copy_all([copies[place] for place in plain], [tensors[place] for place in plain])
    return copies


def layout_of(tensor: Tensor) -> Layout:
    return tensor.dtype, tuple(tensor.shape)


class Packing:
    """How tensors with these layouts lie in one run of bytes."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self._layouts = layouts
        self._places: dict[torch.dtype, list[int]] = {}
        for place, (dtype, _) in enumerate(layouts):
            self._places.setdefault(dtype, []).append(place)
        self._counts = [torch.Size(shape).numel() for _, shape in layouts]
        self._spans: dict[torch.dtype, slice] = {}
        self.size = 0
        for dtype, places in self._places.items():
            end = self.size + dtype.itemsize * sum(self._counts[place] for place in places)
            self._spans[dtype], self.size = slice(self.size, end), end + -end % _PADDING

    @torch.no_grad()
    def write(self, tensors: Sequence[Tensor], flat: Tensor) -> None:
        for dtype, places in self._places.items():
            members = [
                each if each.device == flat.device else each.to(flat.device)
                for each in map(tensors.__getitem__, places)
            ]
            flat[self._spans[dtype]] = as_bytes(flatten(members))

    def views(self, flat: Tensor) -> list[Tensor]:
        found: dict[int, Tensor] = {}
        for dtype, places in self._places.items():
            pieces = flat[self._spans[dtype]].view(dtype).split([self._counts[place] for place in places])
            found |= {place: piece.view(self._layouts[place][1]) for place, piece in zip(places, pieces, strict=True)}
        return [found[place] for place in range(len(found))]


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
