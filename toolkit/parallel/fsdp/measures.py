"""The norm and the checksum of sharded tensors, with the bits that the whole tensors would give."""

from collections.abc import Sequence
from itertools import chain
from typing import cast

import torch
from torch import Tensor

from toolkit.core.checksum import MODULUS, begin_checksum, format_1_checksums, read_checksums, words_in
from toolkit.core.tensors import inner_tensors
from toolkit.parallel.shards import Shard, owners_of, to_owners
from toolkit.parallel.world import World
from toolkit.system.pytorch import norm_of_each


def total_norm(world: World, gradients: list[Shard]) -> Tensor:
    """Each tensor's norm is taken whole on one rank. In torch's `get_total_norm`, that number then stands for it."""
    own = [torch.zeros((), dtype=torch.float64, device=world.device)] * len(gradients)
    local: dict[int, Tensor] = {}
    for number, whole in to_owners(world, gradients, owners_of(gradients, world.size), reuse=True):
        if whole.numel() == len(gradients[number].values):
            local[number] = whole
        else:  # it is a copy, so it should go before the next one comes
            own[number] = norm_of_each([whole])[0]
    for number, norm in zip(local, norm_of_each(list(local.values())), strict=True):
        own[number] = norm
    everyones = torch.empty(world.size, len(own), dtype=torch.float64, device=world.device)
    if own:
        world.all_gather(everyones.view(-1), torch.stack(own).double())
    norms = {dtype: everyones.sum(0).to(dtype) for dtype in {each.like.dtype for each in gradients}}
    stand_ins = [norms[each.like.dtype][number] for number, each in enumerate(gradients)]
    return torch.nn.utils.get_total_norm(stand_ins).to(world.device)


def checksums(world: World, models: Sequence[Sequence[Tensor | Shard]]) -> list[int]:
    """One for each model's weights, in one read and at most one exchange. All ranks must call it."""
    found = read_checksums([terms for weights in models for terms in _begin(world, weights)])
    of_wholes, of_shards = found[::2], found[1::2]
    is_sharded = any(isinstance(each, Shard) for weights in models for each in weights)
    by_rank = world.gather("a fingerprint", of_shards) if is_sharded else []
    return [sum(terms) % MODULUS for terms in zip(of_wholes, *by_rank, strict=True)]


def plain_sums(world: World, weights: Sequence[Tensor | Shard]) -> list[int]:
    """What a run of format 1 has in a checksum's place. All ranks must call it."""
    if not any(isinstance(each, Shard) for each in weights):
        return format_1_checksums(each for each in weights if isinstance(each, Tensor))
    # A whole tensor among the shards counts once.
    own = (each.values if isinstance(each, Shard) else each.new_zeros(1) if world.rank else each for each in weights)
    by_rank = world.gather("a fingerprint", format_1_checksums(own))
    return [(sum(parts) + MODULUS // 2) % MODULUS - MODULUS // 2 for parts in zip(*by_rank, strict=True)]


def _begin(world: World, weights: Sequence[Tensor | Shard]) -> tuple[list[Tensor], list[Tensor]]:
    """The checksum's terms for the tensors that every rank has, and for this rank's part of the others."""
    if all(isinstance(each, Tensor) for each in weights):
        return begin_checksum([(cast(Sequence[Tensor], weights), 0)]), []
    wholes: dict[int, Tensor] = {}
    pieces: dict[int, Tensor] = {}
    permuted: dict[int, Shard] = {}
    start = 0
    for weight in weights:
        if isinstance(weight, Tensor):
            for part in inner_tensors("", weight).values():
                wholes[start] = part
                start += words_in(part.numel(), part.dtype)
            continue
        if not weight.like.is_contiguous():  # its elements count in the order of its axes, and not of memory
            permuted[start] = weight
        elif len(weight.values):
            pieces[start + words_in(weight.cuts[world.rank], weight.like.dtype)] = weight.values
        start += words_in(weight.like.numel(), weight.like.dtype)
    starts, shards = list(permuted), list(permuted.values())
    arriving = (([whole], starts[at]) for at, whole in to_owners(world, shards, owners_of(shards, world.size)))
    return begin_checksum(_runs(wholes)), begin_checksum(chain(_runs(pieces), arriving))


def _runs(by_start: dict[int, Tensor]) -> list[tuple[list[Tensor], int]]:
    """Tensors that follow one another share their kernels."""
    runs: list[tuple[list[Tensor], int]] = []
    end = None
    for start, tensor in by_start.items():
        if start != end:
            runs.append(([], start))
        runs[-1][0].append(tensor)
        end = start + words_in(tensor.numel(), tensor.dtype)
    return runs
