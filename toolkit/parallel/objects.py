"""Values for other ranks, whose tensors never leave the device."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from toolkit.core.tensors import Packing, copy_all, layout_of
from toolkit.parallel.world import TensorPickler, World


@dataclass(frozen=True)
class Serialized:
    """A copy of a value: a pickle, and beside it the tensors that were on the device."""

    pickled: bytes
    tensors: list[Tensor]

    @classmethod
    def of(cls, value: object, device: torch.device) -> "Serialized":
        """The tensors are made contiguous, so a value is laid out alike on the rank that made it and on the others."""
        stream, originals = io.BytesIO(), list[Tensor]()
        _Packer(stream, device, originals).dump(value)
        return cls(stream.getvalue(), _contiguous_copies(originals))

    def load(self) -> Any:
        return _Unpacker(self).load()


def gather_objects(world: World, purpose: str, own: dict[int, Serialized]) -> dict[int, Serialized]:
    """Every rank's, in one exchange between the hosts and one between the devices."""
    if world.size == 1:
        return own
    mine = {key: (each.pickled, list(map(layout_of, each.tensors))) for key, each in own.items()}
    by_rank = world.gather(purpose, mine)
    packings = [Packing([each for _, layouts in share.values() for each in layouts]) for share in by_rank]
    flats = torch.zeros(world.size, max(each.size for each in packings), dtype=torch.uint8, device=world.device)
    if flats.numel():
        packings[world.rank].write([each for value in own.values() for each in value.tensors], flats[world.rank])
        world.all_gather(flats.view(-1), flats[world.rank].clone())
    everyones = dict(own)
    for rank, share in enumerate(by_rank):
        if rank != world.rank:
            arrived = iter(_contiguous_copies(packings[rank].views(flats[rank])))
            for key, (pickled, layouts) in share.items():
                everyones[key] = Serialized(pickled, [next(arrived) for _ in layouts])
    return everyones


def _contiguous_copies(tensors: list[Tensor]) -> list[Tensor]:
    copies = [torch.empty(each.shape, dtype=each.dtype, device=each.device) for each in tensors]
    copy_all(copies, tensors)
    return copies


def _tensor_beside(place: int) -> Tensor:
    """Only its name is pickled. The unpacker puts the object's own look-up in its place."""
    raise NotImplementedError


class _Packer(TensorPickler):
    def __init__(self, stream: io.BytesIO, device: torch.device, tensors: list[Tensor]) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._device, self._tensors = device, tensors

    def reducer_override(self, value: object) -> Any:
        if not (isinstance(value, Tensor) and value.layout == torch.strided and value.device == self._device):
            return super().reducer_override(value)
        self._tensors.append(value.detach().as_subclass(Tensor).resolve_conj())
        return _tensor_beside, (len(self._tensors) - 1,)


class _Unpacker(pickle.Unpickler):
    """For this run's own ranks, never for a file."""

    def __init__(self, serialized: Serialized) -> None:
        super().__init__(io.BytesIO(serialized.pickled))
        self._tensors = serialized.tensors

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._tensors.__getitem__ if found is _tensor_beside else found
