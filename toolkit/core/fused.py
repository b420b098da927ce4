"""Copy many tensors in a kernel for each dtype, and not in one for each tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from toolkit.core.tensors import as_bytes

Layout = tuple[torch.dtype, tuple[int, ...]]
# Every dtype's size divides it.
_PADDING = 16


@torch.no_grad()
def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    alike: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        if _is_plain(target):
            group = alike.get(key := (target.dtype, target.is_cpu)) or alike.setdefault(key, ([], []))
            group[0].append(target)
            group[1].append(source)
        else:
            target.copy_(source)
    for group in alike.values():
        torch._foreach_copy_(*group)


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
            flat[self._spans[dtype]] = as_bytes(_flatten_dense_tensors(members))

    def views(self, flat: Tensor) -> list[Tensor]:
        found: dict[int, Tensor] = {}
        for dtype, places in self._places.items():
            pieces = flat[self._spans[dtype]].view(dtype).split([self._counts[place] for place in places])
            found |= {place: piece.view(self._layouts[place][1]) for place, piece in zip(places, pieces, strict=True)}
        return [found[place] for place in range(len(found))]


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
