"""Parameters laid end to end, of which each rank keeps an equal part."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor, nn

from toolkit.core.tensors import round_up
from toolkit.parallel.fsdp.requests import ShardedWorld
from toolkit.parallel.shards import Shard

# Parameters and ranks' parts start at multiples of this many elements. Kernels then see the alignment of a tensor of
# its own, and leave over the same last elements, which they treat with other instructions.
_ALIGNMENT = 128


@dataclass(eq=False)
class Flat:
    parameters: list[nn.Parameter]
    # For each parameter its shape, dtype and strides, on the meta device, and its first element's place.
    likes: list[Tensor]
    starts: list[int]
    # This rank's part.
    values: Tensor
    world: ShardedWorld

    @classmethod
    def cut_from(cls, parameters: list[nn.Parameter], world: ShardedWorld) -> "Flat":
        """Copy this rank's part of whole parameters, which have one dtype."""
        *starts, end = accumulate((round_up(each.numel(), _ALIGNMENT) for each in parameters), initial=0)
        length = round_up(max(end, 1), _ALIGNMENT * world.size) // world.size
        values = torch.zeros(length, dtype=parameters[0].dtype, device=world.device)
        flat = cls(parameters, [torch.empty_like(each, device="meta") for each in parameters], starts, values, world)
        flat.keep_own_parts()
        return flat

    @cached_property
    def shards(self) -> list[Shard]:
        return self.shards_in(self.values)

    def shards_in(self, part: Tensor) -> list[Shard]:
        """Each parameter's piece of a tensor that is laid out as `values` is."""
        offset, rank = self.world.rank * len(part), self.world.rank
        firsts = (max(0, start - offset) for start in self.starts)
        return [
            Shard(like, cuts, part[first : first + cuts[rank + 1] - cuts[rank]])
            for like, cuts, first in zip(self.likes, self._cuts, firsts, strict=True)
        ]

    def new_whole(self) -> Tensor:
        return torch.empty(len(self.values) * self.world.size, dtype=self.values.dtype, device=self.world.device)

    def views_of(self, whole: Tensor) -> list[Tensor]:
        places = zip(self.likes, self.starts, strict=True)
        return [whole.as_strided(like.shape, like.stride(), start) for like, start in places]

    def keep_own_parts(self) -> None:
        """The parameters must be whole."""
        for parameter, shard in zip(self.parameters, self.shards, strict=True):
            shard.values.copy_(shard.part_of(parameter.detach(), self.world.rank))

    @cached_property
    def _cuts(self) -> list[tuple[int, ...]]:
        edges = [rank * len(self.values) for rank in range(self.world.size + 1)]
        return [
            tuple(min(max(edge - start, 0), like.numel()) for edge in edges)
            for like, start in zip(self.likes, self.starts, strict=True)
        ]
