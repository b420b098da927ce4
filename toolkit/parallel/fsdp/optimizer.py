"""Step a plain optimizer on sharded parameters, and move its state to and from a checkpoint.

An elementwise optimizer steps each rank's piece of a parameter. Any other steps a whole tensor on one rank.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from toolkit.core.tensors import map_tensors, tensor_digest, tensors_in
from toolkit.core.update.optimizers import members_of
from toolkit.errors import ToolkitError
from toolkit.parallel.fsdp.absent import Absent, make_absent, make_plain, stand_in_for
from toolkit.parallel.shards import Shard, from_owners, owners_of, to_owners
from toolkit.parallel.world import World

# These very classes, since a subclass may do anything.
_ELEMENTWISE = {optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW, optim.Adamax, optim.ASGD, optim.NAdam}
_ELEMENTWISE |= {optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD}
# Their state that is one number for a whole parameter.
_COUNTERS = {"step", "mu_product", "eta", "mu"}
_TOY_SIDE = 8


@dataclass(frozen=True)
class Outline:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    # Among the tensors of one parameter's state.
    number: int


class ShardedOptimizer:
    def __init__(self, optimizer: Optimizer, shards: dict[int, Shard], world: World, absent: type[Absent]) -> None:
        self._optimizer, self._shards, self._world, self._absent = optimizer, shards, world, absent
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
            make_absent(parameter, self._stand_ins[id(parameter)], self._absent)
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
        members = (each for each in members_of(self._optimizer) if not _is_elementwise(each, self._world.device))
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
    return isinstance(value, Tensor) and key not in _COUNTERS


def _as_shard(key: str, value: Any, weights: Shard) -> Any:
    return Shard(weights.like.to(value.dtype), weights.cuts, value) if _is_per_element(key, value) else value


def _is_elementwise(optimizer: Optimizer, device: torch.device) -> bool:
    """Whether it may step any part of a tensor alone. Several threads would divide a part otherwise than the whole."""
    return type(optimizer) in _ELEMENTWISE and (device.type != "cpu" or torch.get_num_threads() == 1)


def require_separate_tensors(name: str, optimizer: Optimizer, device: torch.device) -> None:
    """Each tensor will be stepped on one rank. Try on small ones whether their steps depend on each other."""
    if type(optimizer) in _ELEMENTWISE:
        return
    try:
        together, *halves = (_toy_steps(optimizer, device, chosen) for chosen in ({0, 1}, {0}, {1}))
        finding = "" if together == halves[0] | halves[1] else "its step for one parameter depends on the others"
    except Exception as error:
        finding = f"it failed in a trial on small tensors ({type(error).__name__}: {error})"
    if finding:
        raise ToolkitError(
            f"backend=fsdp cannot shard the {type(optimizer).__name__} of '{name}', since {finding}. Use an optimizer "
            "that steps each tensor by itself and draws no random numbers, or backend=exact."
        )


def _toy_steps(optimizer: Optimizer, device: torch.device, chosen: set[int]) -> dict[int, str]:
    """The digests of the parameters at the `chosen` remainders, after steps in which only they have gradients."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    toys = [nn.Parameter(_noise(each, device, number), each.requires_grad) for number, each in enumerate(parameters)]
    replaced: dict[int, Any] = {}
    for parameter, toy in zip(parameters, toys, strict=True):
        shaped = (each for each in tensors_in(optimizer.state.get(parameter)) if each.shape == parameter.shape)
        replaced |= {id(parameter): toy} | {id(each): each[(*map(slice, toy.shape),)].clone() for each in shaped}
    # A schedule wraps `step`, and the experiment's hooks must not see these steps.
    content: dict[str, Any] = {
        key: {} if key.endswith("_hooks") else value for key, value in vars(optimizer).items() if key != "step"
    }
    twin = object.__new__(type(optimizer))
    vars(twin).update(copy.deepcopy(content, replaced | {id(optimizer): twin}))
    for group in twin.param_groups:
        group["lr"] = group.get("lr") or group.get("initial_lr", group.get("lr"))  # a warm-up starts at 0
    stepped = {number: toy for number, toy in enumerate(toys) if number % 2 in chosen and toy.requires_grad}
    for step in range(1, 4):
        for number, toy in stepped.items():
            toy.grad = _noise(toy, device, step * len(toys) + number)
        twin.step()
    return {number: tensor_digest(toy) for number, toy in stepped.items()}


def _noise(like: Tensor, device: torch.device, seed: int) -> Tensor:
    shape = [min(side, _TOY_SIDE) for side in like.shape]
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(device, like.dtype)
