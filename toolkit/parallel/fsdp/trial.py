"""How an optimizer can be spread over ranks without changing a bit."""

import copy
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from toolkit.core.tensors import tensor_digest, tensors_in
from toolkit.errors import ToolkitError

# These very classes, since a subclass may do anything.
_ELEMENTWISE = {optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW, optim.Adamax, optim.ASGD, optim.NAdam}
_ELEMENTWISE |= {optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD}
# Their state that is one number for a whole parameter.
COUNTERS = {"step", "mu_product", "eta", "mu"}
_TOY_SIDE = 8


def is_elementwise(optimizer: Optimizer, device: torch.device) -> bool:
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
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, like.dtype)
