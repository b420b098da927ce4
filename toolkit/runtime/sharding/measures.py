"""The norm and the checksum of sharded tensors, with the bits that the whole tensors would give."""

import torch
from torch import Tensor

from toolkit.runtime.checksum import MODULUS, checksum, format_1_checksums, words_in
from toolkit.runtime.context import Context
from toolkit.runtime.distributed.shards import Shard, owners_of, to_owners
from toolkit.runtime.distributed.world import World


def total_norm(world: World, gradients: list[Shard]) -> Tensor:
    """Each tensor's norm is taken whole on one rank. In torch's `get_total_norm`, that number then stands for it."""
    own = [torch.zeros((), dtype=torch.float64, device=world.device)] * len(gradients)
    local: dict[int, Tensor] = {}
    for number, whole in to_owners(world, gradients, owners_of(gradients, world.size), reuse=True):
        if whole.numel() == len(gradients[number].values):
            local[number] = whole
        else:  # it is a copy, so it should go before the next one comes
            own[number] = torch._foreach_norm([whole])[0]
    for number, norm in zip(local, torch._foreach_norm(list(local.values())) if local else [], strict=True):
        own[number] = norm
    everyones = torch.empty(world.size, len(own), dtype=torch.float64, device=world.device)
    if own:
        world.all_gather(everyones.view(-1), torch.stack(own).double())
    norms = {dtype: everyones.sum(0).to(dtype) for dtype in {each.like.dtype for each in gradients}}
    stand_ins = [norms[each.like.dtype][number] for number, each in enumerate(gradients)]
    return torch.nn.utils.get_total_norm(stand_ins).to(world.device)


def checksums_of(context: Context, weights: list[Shard]) -> list[int]:
    """Those of `context.checksums`. All ranks must call it."""
    world = context.world
    if context.job.format_version == 1:
        by_rank = world.gather("a fingerprint", format_1_checksums(each.values for each in weights))
        return [(sum(parts) + MODULUS // 2) % MODULUS - MODULUS // 2 for parts in zip(*by_rank, strict=True)]
    own, start = 0, 0
    permuted: dict[int, Shard] = {}
    for shard in weights:
        if not shard.like.is_contiguous():  # its elements count in the order of its axes, and not of memory
            permuted[start] = shard
        elif len(shard.values):
            own += checksum([shard.values], start + words_in(shard.cuts[world.rank], shard.like.dtype))
        start += words_in(shard.like.numel(), shard.like.dtype)
    starts, shards = list(permuted), list(permuted.values())
    own += sum(checksum([whole], starts[at]) for at, whole in to_owners(world, shards, owners_of(shards, world.size)))
    return [sum(world.gather("a fingerprint", own)) % MODULUS]
