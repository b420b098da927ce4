"""Step a plain optimizer on sharded parameters, and move its state to and from a checkpoint.

An elementwise optimizer steps each rank's piece of a parameter. Any other steps a whole tensor on one rank.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from toolkit.core.tensors import map_tensors, tensors_in
from toolkit.core.update.optimizers import members_of
from toolkit.parallel.fsdp.absent import make_absent, make_plain, stand_in_for
from toolkit.parallel.fsdp.trial import COUNTERS, is_elementwise
from toolkit.parallel.shards import Shard, from_owners, owners_of, to_owners
from toolkit.parallel.world import World


@dataclass(frozen=True)
class Outline:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    # Among the tensors of one parameter's state.
    number: int


class ShardedOptimizer:
    def __init__(self, optimizer: Optimizer, shards: dict[int, Shard], world: World) -> None:
        self._optimizer, self._shards, self._world = optimizer, shards, world
        self._owners = dict(zip(shards, owners_of(list(shards.values()), world.size), strict=True))
        self._stand_ins = {key: stand_in_for(shard.like, world.device) for key, shard in shards.items()}
        # Some make their state at once, as Adagrad does.
        made = {
            number: optimizer.state.pop(each)
            for number, each in enumerate(self._parameters())
            if each in optimizer.state
        }
        optimizer.state.update({self._parameters()[number]: own for number, own in self.own_part_of(made).items()})

    def step(self, gradients: dict[int, Shard]) -> None:
        """`gradients` goes by a parameter's id. No block may be present."""
        parameters, owned = self._parameters(), self._stepped_whole()
        whole = [each for each in parameters if id(each) in gradients and id(each) in owned]
        pieces = [each for each in parameters if id(each) in gradients and id(each) not in owned]
        shards, owners = [self._shards[id(each)] for each in whole], [self._owners[id(each)] for each in whole]
        weights = dict(to_owners(self._world, shards, owners))
        arrived = dict(to_owners(self._world, [gradients[id(each)] for each in whole], owners))
        for parameter in parameters:
            make_plain(parameter, self._stand_ins[id(parameter)])
        for parameter in pieces:
            parameter.data, parameter.grad = self._shards[id(parameter)].values, gradients[id(parameter)].values
        for number, weight in weights.items():
            whole[number].data, whole[number].grad = weight, arrived[number]
        given = [(each, each.data) for each in (*pieces, *(whole[number] for number in weights))]
        self._optimizer.step()
        for parameter, elements in given:
            if parameter.data_ptr() != elements.data_ptr():  # the optimizer assigned to `.data`
                elements.copy_(parameter.data)
        for parameter in parameters:
            parameter.grad = None
            make_absent(parameter, self._stand_ins[id(parameter)])
        from_owners(self._world, shards, owners, weights)

    def state_dict(self) -> dict[str, Any]:
        """As a plain optimizer's, but with a `Shard` for each tensor that no rank has. All ranks must call it."""
        saved, parameters, owned = self._optimizer.state_dict(), self._parameters(), self._stepped_whole()
        state, outlines = {}, {}
        for number, entry in saved["state"].items():
            if id(parameters[number]) in owned:
                outlines[number] = _outlined(entry)
            else:
                shard = self._shards[id(parameters[number])]
                state[number] = {key: _as_shard(key, value, shard) for key, value in entry.items()}
        for owner, found in enumerate(self._world.gather("an optimizer's state", outlines) if owned else []):
            for number, outline in found.items():
                tensors = tensors_in(saved["state"][number]) if owner == self._world.rank else None
                state[number] = self._filled(outline, owner, tensors)
        return saved | {"state": dict(sorted(state.items()))}

    def own_part_of(self, state: dict[int, Any]) -> dict[int, Any]:
        """A copy of what this rank keeps of a plain optimizer's state."""
        parameters, owned, rank = self._parameters(), self._stepped_whole(), self._world.rank
        kept = {}
        for number, entry in state.items():
            shard = self._shards[id(parameters[number])]
            if id(parameters[number]) not in owned:
                kept[number] = {
                    key: shard.part_of(value, rank) if _is_per_element(key, value) else value
                    for key, value in entry.items()
                }
            elif self._owners[id(parameters[number])] == rank:
                kept[number] = entry
        copied: dict[int, Any] = map_tensors(torch.clone, kept)
        return copied

    def _parameters(self) -> list[nn.Parameter]:
        return [each for group in self._optimizer.param_groups for each in group["params"]]

    def _stepped_whole(self) -> set[int]:
        members = (each for each in members_of(self._optimizer) if not is_elementwise(each, self._world.device))
        return {id(each) for member in members for group in member.param_groups for each in group["params"]}

    def _filled(self, outline: Any, owner: int, tensors: list[Tensor] | None) -> Any:
        if isinstance(outline, dict):
            return {key: self._filled(each, owner, tensors) for key, each in outline.items()}
        if isinstance(outline, list | tuple):
            return type(outline)(self._filled(each, owner, tensors) for each in outline)
        if not isinstance(outline, Outline):
            return outline
        like = torch.empty_strided(outline.shape, outline.strides, dtype=outline.dtype, device="meta")
        cuts = tuple(0 if rank <= owner else like.numel() for rank in range(self._world.size + 1))
        nothing = Shard(like, cuts, like.new_empty(0, device=self._world.device))
        return Shard(like, cuts, nothing.part_of(tensors[outline.number], owner)) if tensors else nothing


def _outlined(entry: Any) -> Any:
    numbers = iter(range(len(tensors_in(entry))))

    def outline(tensor: Tensor) -> Outline:
        strides = torch.empty_like(tensor, device="meta").stride()  # its own, unless it has gaps
        return Outline(tuple(tensor.shape), strides, tensor.dtype, next(numbers))

    return map_tensors(outline, entry)


def _is_per_element(key: str, value: Any) -> bool:
    return isinstance(value, Tensor) and key not in COUNTERS


def _as_shard(key: str, value: Any, weights: Shard) -> Any:
    return Shard(weights.like.to(value.dtype), weights.cuts, value) if _is_per_element(key, value) else value
