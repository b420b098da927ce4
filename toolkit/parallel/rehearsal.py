"""Make each collective that a run needs once, and check what arrives."""

import torch
import torch.distributed as dist
from torch import Tensor

from toolkit.core.device import HOST, release_unused_memory, total_memory
from toolkit.errors import ToolkitError
from toolkit.parallel.world import World

_SMALL = 2**4
_LARGE_ON_CPUS = 2**18


def rehearse(world: World, with_sums: bool) -> None:
    """NCCL connects, and takes memory for that, in the first call of each kind and each algorithm.

    In a run that would be after the first backward pass, when torch may hold all of the card's memory. And a broken
    network would show only after the set-up. `with_sums` adds the collectives of DDP and DeepSpeed.
    """
    # NCCL chooses its algorithm by the size of the message.
    large = _LARGE_ON_CPUS if world.device == HOST else total_memory(world.device) // 2**13
    for elements in (_SMALL, large):
        for collective in (_broadcast, _all_to_all, _all_gather, *([_all_reduce] if with_sums else [])):
            try:
                is_right = collective(world, max(1, elements // world.size))
            except RuntimeError as error:
                raise _failure(world, collective.__name__, " ".join(str(error).split()).rstrip(".")) from error
            if not is_right:
                raise _failure(world, collective.__name__, "wrong bytes arrived")
    if world.device != HOST:
        release_unused_memory(world.device)


def _broadcast(world: World, share: int) -> bool:
    own = _pieces(world, share) + world.rank
    (received,) = world.broadcast([own], [(own.dtype, tuple(own.shape))])
    return torch.equal(received, _pieces(world, share))


def _all_to_all(world: World, share: int) -> bool:
    pieces, shares = _pieces(world, share), [share] * world.size
    world.all_to_all(received := torch.empty_like(pieces), pieces + world.size * world.rank, shares, shares)
    return torch.equal(received, world.size * pieces + world.rank)


def _all_gather(world: World, share: int) -> bool:
    pieces = _pieces(world, share)
    world.all_gather(received := torch.empty_like(pieces), pieces.chunk(world.size)[world.rank])
    return torch.equal(received, pieces)


def _all_reduce(world: World, share: int) -> bool:
    dist.all_reduce(total := _pieces(world, share))
    return torch.equal(total, world.size * _pieces(world, share))


def _pieces(world: World, share: int) -> Tensor:
    """Each rank's number, `share` times."""
    return torch.arange(world.size * share, dtype=torch.int32, device=world.device) // share


def _failure(world: World, collective: str, cause: str) -> ToolkitError:
    remedy = (
        "Run again with NCCL_DEBUG=INFO to see the cause. On one machine try NCCL_P2P_DISABLE=1, and between "
        "machines name their network in NCCL_SOCKET_IFNAME."
        if world.uses_nccl
        else "Check that the loopback interface is up."
    )
    return ToolkitError(f"The first {collective.lstrip('_')} between {world.size} ranks failed ({cause}). {remedy}")
