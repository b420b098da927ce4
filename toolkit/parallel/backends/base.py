"""What every backend does, as it is done when each rank holds the whole model and optimizer.

An update calls `backward`, `finish` and `step`, in that order and on every rank. The first two reduce the gradient over
the ranks, and the last hands it to a `Stepper`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from toolkit.config.keys import Config
from toolkit.core.tensors import map_tensors, tensors_in, unmapped
from toolkit.core.update.micro_batches import MicroBatches
from toolkit.core.update.optimizers import sort_groups
from toolkit.core.work import UPDATE
from toolkit.errors import ToolkitError
from toolkit.parallel.resources import Resources
from toolkit.parallel.shards import Shard
from toolkit.parallel.stats import DeviceStats, Stats
from toolkit.parallel.world import World
from toolkit.system.pytorch import scale_each


@dataclass(frozen=True)
class Parts:
    resources: Resources
    name: str
    model: nn.Module
    optimizer: Optimizer
    clip: float | None


class LossModule(nn.Module):
    """What DDP and DeepSpeed wrap. The loss function runs inside it, and so gets the user's own model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss_of: Callable[[nn.Module], Tensor]) -> Tensor:
        return loss_of(self.model)


class Stepper:
    """Applies a gradient, and has the optimizer's state. This one is the plain optimizer; DeepSpeed has others."""

    def __init__(self, parts: Parts) -> None:
        self._world, self._optimizer, self.clip = parts.resources.world, parts.optimizer, parts.clip
        self.loss_scale_settings: Config = {}

    def schedule(self, own: Any) -> Any:
        return own

    def prepare(self) -> None:
        """Before an update's first forward pass."""

    def step(self) -> None:
        self._optimizer.step()

    def groups(self) -> list[list[nn.Parameter]]:
        return [group["params"] for group in self._optimizer.param_groups]

    def parameters(self) -> list[nn.Parameter]:
        return [each for group in self.groups() for each in group]

    def trainable(self) -> list[nn.Parameter]:
        return [each for each in self.parameters() if each.requires_grad]

    def clear_gradients(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any], training: bool) -> None:
        groups, state = self._optimizer.param_groups, unmapped(state, self._world.device)
        self._optimizer.load_state_dict(state)
        # torch makes new groups, and the experiment may have a name for one.
        new_groups = self._optimizer.param_groups
        for group, loaded in zip(groups, new_groups, strict=True):
            group.update(loaded)
        for each in (self._optimizer, *vars(self._optimizer).values()):  # SAM shares them with the optimizer within it
            if isinstance(each, Optimizer) and each.param_groups is new_groups:
                each.param_groups = groups
        is_torchs = type(self._optimizer).__module__.startswith("torch.optim.")
        # It also casts all state to the parameter's dtype.
        for number, parameter in enumerate(self.parameters()):
            for key, saved in state["state"].get(number, {}).items():
                loaded = _on_devices_of(self._optimizer.state[parameter][key], saved)
                self._optimizer.state[parameter][key] = _laid_out_like(parameter, loaded) if is_torchs else loaded


class GradientNorm:
    """It is taken in `finish`, so that the host reads it together with the metrics."""

    def __init__(self) -> None:
        # Both are empty unless clipping or the loss scale needs it.
        self.on_device: list[Tensor] = []
        self.as_read: list[float] = []

    def clip(
        self, bound: float | None, scale: float | None, holders: Callable[[], list[nn.Parameter]]
    ) -> dict[str, float] | None:
        """Clip the gradients of `holders()`. Returns the step's metrics, or None if a scaled gradient overflowed."""
        if scale is not None and not math.isfinite(self.as_read[0]):
            return None
        # Well below the bound, clipping would multiply every gradient by exactly 1.
        if bound is not None and not self.as_read[0] + 1e-6 < 0.9 * bound:
            torch.nn.utils.clip_grads_with_norm_(holders(), bound, self.on_device[0])
        return {} if bound is None else {"grad_norm": self.as_read[0]}


class Backend(ABC):
    # A rank has the whole optimizer, and the memory to keep ready for a checkpoint's copy.
    has_memory_to_spare = True
    # Each step makes and frees whole weights or gradients, of which a rank keeps only its part.
    gathers_in_steps = False
    # The sharder does that gathering, and returns the gaps that it leaves in the heap to the system.
    trims_heap = False
    world_type: type[World] = World

    def __init__(self, parts: Parts, stepper: Stepper | None = None) -> None:
        self._resources, self._world = parts.resources, parts.resources.world
        self._name, self._model, self._optimizer = parts.name, parts.model, parts.optimizer
        self._stepper = stepper or Stepper(parts)
        self._group_sizes: list[int] = []

    @staticmethod
    def place(resources: Resources, name: str, build: Callable[[], nn.Module], in_turns: bool) -> nn.Module:
        """Build the model and bring it to the device. With `in_turns`, ranks that shard it build one at a time."""
        with resources.events.patient():  # it may download the weights
            model = build()
        resources.precision.place_model(model)
        return model

    @property
    def loss_scale_settings(self) -> Config:
        return self._stepper.loss_scale_settings

    @abstractmethod
    def backward(self, micro_batches: MicroBatches, scale: float | None) -> None:
        """Run this rank's micro-batches, with each loss multiplied by `scale` if there is one."""

    def finish(self, stats: DeviceStats, scale: float | None) -> list[Stats]:
        """Complete the gradient, and return every rank's stats. The host should wait for the device only here."""
        return self._world.gather("an update's metrics", stats.read()[0])

    @abstractmethod
    def step(self, scale: float | None) -> dict[str, float] | None:
        """Clip the gradient and apply it. Returns None, having changed nothing, if a scaled gradient overflowed."""

    def clip(self, scale: float | None) -> dict[str, float] | None:
        """The first half of `step`, for an optimizer that steps by itself. A backend that shards has none."""
        raise NotImplementedError

    def schedule(self, own: Any) -> Any:
        """The learner's schedule, given the one that the experiment made, if any."""
        return self._stepper.schedule(own)

    def during_other_update(self) -> AbstractContextManager[None]:
        """A stretch in which another learner's loss may run this model."""
        return nullcontext()

    def end_training(self) -> None:  # noqa: B027
        """The loop is over, so what only an update needs may go."""

    def drop_gradients(self) -> None:
        self._stepper.clear_gradients()

    def weight_shards(self) -> dict[int, Shard]:
        """This rank's part of each parameter that no rank holds whole, by its id. All ranks must call it."""
        return {}

    def shards_changed(self) -> None:  # noqa: B027
        """A restore has written to the values of `weight_shards`."""

    def groups(self) -> list[list[nn.Parameter]]:
        return self._stepper.groups()

    def line_up_groups(self, anew: bool) -> None:
        """Before each update, since the loop may add parameters. Ranks pair gradients and state by their order."""
        sizes = list(map(len, self.groups()))
        if (sizes == self._group_sizes and not anew) or not self._resources.sorts_groups:
            return
        self._resources.require_all_ranks(UPDATE)
        self._group_sizes = sizes
        sort_groups(self._optimizer, self._model)
        names = {id(each): name for name, each in self._model.named_parameters()}
        by_rank = self._world.gather(UPDATE, [[names.get(id(each)) for each in group] for group in self.groups()])
        if any(each != by_rank[0] for each in by_rank):
            raise ToolkitError(
                f"The ranks' optimizers of '{self._name}' have other parameter groups, or have them in another order. "
                "Make the groups from model.named_parameters(), and not by going through a set."
            )

    def optimizer_state(self) -> dict[str, Any]:
        """In the form of a plain optimizer's `state_dict`. All ranks must call it. A tensor may be a `Shard`."""
        return self._stepper.state_dict()

    def load_optimizer_state(self, state: dict[str, Any], training: bool) -> None:
        """The large tensors of `state` are views of the checkpoint's files, of which only what is used is read."""
        self._stepper.load_state_dict(state, training)


def unscale(gradients: list[Tensor], scale: float | None) -> None:
    if scale is not None and gradients:
        scale_each(gradients, 1 / scale)


def _laid_out_like(parameter: nn.Parameter, state: Any) -> Any:
    """As torch's optimizers make it. Before format 3, a checkpoint did not keep strides."""
    is_whole = type(parameter) is nn.Parameter and isinstance(state, Tensor) and state.shape == parameter.shape
    if is_whole and state.layout == torch.strided and state.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=state.dtype, device=state.device).copy_(state)
    return state


def _on_devices_of(loaded: Any, saved: Any) -> Any:
    devices = (tensor.device for tensor in tensors_in(loaded))
    return map_tensors(lambda tensor: tensor.to(next(devices)), saved)
