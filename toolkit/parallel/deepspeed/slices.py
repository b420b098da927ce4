"""At ZeRO stage 3 each rank keeps an equal slice of every parameter, from the moment that the model is built."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from toolkit.config.deepspeed.document import Document
from toolkit.config.deepspeed.patch import ZERO
from toolkit.config.deepspeed.plan import plan_engine
from toolkit.parallel.fsdp.flat import Flat
from toolkit.parallel.fsdp.placing import place_sharded
from toolkit.parallel.fsdp.requests import ShardedWorld
from toolkit.parallel.resources import Resources


class Slice(Flat):
    """One parameter, cut as ZeRO cuts it."""

    def move_to(self, values: Tensor) -> None:
        self.values = values.detach().copy_(self.values)
        vars(self).pop("shards", None)  # they are views of the old values


def place_sliced(resources: Resources, name: str, build: Callable[[], nn.Module], in_turns: bool) -> nn.Module:
    """Also on one rank, where offload may keep the weights off the device."""
    config = Document(plan_engine(resources.job.keys, resources.world.size, None).engine_config)
    device = torch.device("cpu") if config.get(f"{ZERO}.offload_param.device") == "cpu" else resources.world.device
    return place_sharded(resources, name, build, in_turns, partial(_slices_of, device))


def _slices_of(device: torch.device, parameters: list[nn.Parameter], world: ShardedWorld) -> list[Flat]:
    slices: list[Flat] = []
    for each in parameters:
        values = torch.zeros(-(-each.numel() // world.size), dtype=each.dtype, device=device)
        slices.append(Slice([each], [torch.empty(each.shape, dtype=each.dtype, device="meta")], [0], values, world))
        slices[-1].keep_own_parts()
    return slices
