"""Tensors that no rank holds whole, and how each is put together on one rank."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from toolkit.parallel.world import World


@dataclass(frozen=True)
class Shard:
    """This rank's part of a tensor. Rank r has the elements from `cuts[r]` up to `cuts[r + 1]`, in memory order."""

    # On the meta device, with the whole tensor's shape, dtype and dense strides.
    like: Tensor
    cuts: tuple[int, ...]
    values: Tensor

    @property
    def lengths(self) -> list[int]:
        return [end - start for start, end in pairwise(self.cuts)]

    def part_of(self, whole: Tensor, rank: int) -> Tensor:
        """The elements of `whole` that a rank has. If its strides are `like`'s, nothing else of it is read."""
        axes = sorted(range(whole.dim()), key=lambda axis: -self.like.stride()[axis])
        return whole.permute(axes).reshape(-1)[self.cuts[rank] : self.cuts[rank + 1]]


def owners_of(shards: Sequence[Shard], size: int) -> list[int]:
    """For each tensor the rank that puts it together: one that has all of it, or else one that has few others."""
    owners, loads = [0] * len(shards), [0] * size
    for number in sorted(range(len(shards)), key=lambda each: (_is_cut(shards[each]), -shards[each].like.nbytes)):
        shard = shards[number]
        owners[number] = loads.index(min(loads)) if _is_cut(shard) else shard.lengths.index(shard.cuts[-1])
        loads[owners[number]] += shard.like.nbytes
    return owners


def to_owners(
    world: World, shards: Sequence[Shard], owners: Sequence[int], reuse: bool = False
) -> Iterator[tuple[int, Tensor]]:
    """The number and the whole of each tensor that this rank owns. All ranks must go through it to its end.

    One tensor arrives at a time. One that this rank had all of is a view of its `values`. With `reuse`, each
    overwrites the one before it: malloc would keep the memory of all of them, although they are freed in turn.
    """
    rooms: dict[str, Tensor] = {}

    def room(purpose: str, size: int) -> Tensor:
        if purpose in rooms and len(rooms[purpose]) >= size:
            return rooms[purpose][:size]
        made = torch.empty(size, dtype=torch.uint8, device=world.device)
        if reuse:
            rooms[purpose] = made
        return made

    for number, (shard, owner) in enumerate(zip(shards, owners, strict=True)):
        if owner == world.rank and shard.lengths[owner] == shard.cuts[-1]:
            yield number, _shaped(shard.values, shard)
    for turn in _turns(shards, owners):
        sent = [_bytes(shards[turn[rank]].values) if rank in turn else None for rank in range(world.size)]
        own = shards[turn[world.rank]] if world.rank in turn else None
        lengths = [length * own.like.element_size() for length in own.lengths] if own else [0] * world.size
        sizes = [0 if each is None else len(each) for each in sent]
        received, joined = room("received", sum(lengths)), room("sent", sum(sizes))
        torch.cat([each.to(world.device) for each in sent if each is not None], out=joined)
        world.all_to_all(received, joined, lengths, sizes)
        del joined
        if own:
            yield turn[world.rank], _shaped(received.view(own.like.dtype), own)


def from_owners(world: World, shards: Sequence[Shard], owners: Sequence[int], wholes: Mapping[int, Tensor]) -> None:
    """The way back for what `to_owners` gave: each rank's `values` become its part of the owner's tensor."""
    for turn in _turns(shards, owners):
        own = shards[turn[world.rank]] if world.rank in turn else None
        parts = [_bytes(shards[turn[rank]].values) if rank in turn else None for rank in range(world.size)]
        lengths = [0 if each is None else len(each) for each in parts]
        received = torch.empty(sum(lengths), dtype=torch.uint8, device=world.device)
        if own:
            sent = _bytes(wholes[turn[world.rank]])
            world.all_to_all(received, sent, lengths, [each * own.like.element_size() for each in own.lengths])
        else:
            world.all_to_all(received, received[:0], lengths, [0] * world.size)
        for part, arrived in zip(parts, received.split(lengths), strict=True):
            if part is not None:
                part.copy_(arrived)


def _turns(shards: Sequence[Shard], owners: Sequence[int]) -> list[dict[int, int]]:
    """In each exchange, the number of the one tensor that an owner gets. Those of like size travel together."""
    turns: list[dict[int, int]] = []
    for number in sorted(range(len(shards)), key=lambda each: -shards[each].like.nbytes):
        if shards[number].lengths[owners[number]] != shards[number].cuts[-1]:
            if all(owners[number] in turn for turn in turns):
                turns.append({})
            next(turn for turn in turns if owners[number] not in turn)[owners[number]] = number
    return turns


def _is_cut(shard: Shard) -> bool:
    return shard.cuts[-1] not in shard.lengths


def _bytes(values: Tensor) -> Tensor:
    return values.detach().as_strided((values.numel(),), (1,)).view(torch.uint8)


def _shaped(flat: Tensor, shard: Shard) -> Tensor:
    return flat.detach().as_strided(shard.like.shape, shard.like.stride())
