"""Shard a learner's model as it arrives. A machine holds one whole copy of a built model at a time, on the host."""

import socket
from collections.abc import Callable

import torch
from torch import nn

from toolkit.core.checksum import checksum
from toolkit.errors import ToolkitError
from toolkit.parallel.fsdp.absent import Absent
from toolkit.parallel.fsdp.blocks import MakeFlats, find_parts, flats_of
from toolkit.parallel.fsdp.requests import ShardedWorld
from toolkit.parallel.fsdp.sharder import Sharder
from toolkit.parallel.resources import Resources
from toolkit.system.host_memory import give_memory_back
from toolkit.system.pytorch import is_compiled


def place_sharded(
    resources: Resources, name: str, build: Callable[[], nn.Module], in_turns: bool, flats: MakeFlats = flats_of
) -> nn.Module:
    """Every rank runs `build` itself, so it may do whatever it could do in one process."""
    world, purpose = resources.world, f"the making of '{name}'"
    hosts = world.gather(purpose, socket.gethostname() if in_turns else world.rank)
    assert isinstance(world, ShardedWorld)
    world.sharder = sharder = world.sharder or Sharder(world, resources.own_code)
    own_turn, checksums = hosts[: world.rank].count(hosts[world.rank]), set[int | None]()
    for turn in range(max(map(hosts.count, hosts))):
        found = None
        with resources.events.patient():
            if turn == own_turn:
                model = build()
                found = _shard(resources, sharder, name, model, flats)
                give_memory_back()
            checksums.update(world.gather(purpose, found))
    if len(checksums - {None}) > 1:
        raise ToolkitError(
            f"The ranks' weights of '{name}' differ. Look for weights that are seeded from the clock or that "
            "depend on run.rank, or for a random draw that only rank 0 makes."
        )
    resources.precision.place_model(model)  # its buffers
    return model


def refuse_unshardable(name: str, model: nn.Module) -> None:
    """On one rank too, so that what works there also works on eight."""
    if is_compiled(model.modules()):
        raise compiled_refusal(name)
    for key, each in model.named_parameters(name):
        if not (type(each) is nn.Parameter or isinstance(each, Absent)) or each.layout != torch.strided:
            raise ToolkitError(
                f"backend=fsdp shards plain dense parameters, but '{key}' is {type(each).__name__} with the layout "
                f"{each.layout}. Use backend=exact, or keep that part outside the learner's model."
            )


def compiled_refusal(name: str) -> ToolkitError:
    return ToolkitError(
        f"The model of '{name}' is compiled. Under backend=fsdp its kernels would be fused otherwise, and its bits "
        "would change. Leave torch.compile out, or use backend=exact."
    )


def _shard(resources: Resources, sharder: Sharder, name: str, model: nn.Module, flats: MakeFlats) -> int:
    resources.precision.widen_model(model)
    found = checksum(each for each in model.parameters() if not sharder.block_of(each))
    sharder.shard(find_parts(name, model, resources.job.keys.fsdp_blocks), flats)
    return found
