"""What every backend does, as it is done when each rank holds the whole model and optimizer."""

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
from toolkit.runtime.context import Context
from toolkit.runtime.micro_batches import MicroBatches
from toolkit.runtime.tensors import checksums


@dataclass(frozen=True)
class Parts:
    context: Context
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


class Backend(ABC):
    def __init__(self, parts: Parts) -> None:
        self._context, self._name, self._model = parts.context, parts.name, parts.model
        self._optimizer, self._clip = parts.optimizer, parts.clip
        self.loss_scale_settings: Config = {}

    @abstractmethod
    def backward(self, micro_batches: MicroBatches, scale: float | None) -> None:
        """Run this rank's micro-batches, with each loss multiplied by `scale` if there is one."""

    def step(self, scale: float | None) -> dict[str, float] | None:
        """Finish the gradient and apply it. Returns None, having changed nothing, if a scaled gradient overflowed."""
        gradients = [each.grad for each in self._trainable() if each.grad is not None]
        metrics = {}
        if scale is not None and gradients:
            torch._foreach_mul_(gradients, 1 / scale)
        if scale is not None or self._clip is not None:
            norm = torch.nn.utils.get_total_norm(gradients)
            if scale is not None and not math.isfinite(norm):
                return None
            if self._clip is not None:
                torch.nn.utils.clip_grads_with_norm_(self._trainable(), self._clip, norm)
                metrics["grad_norm"] = float(norm)
        self._apply()
        return metrics

    def schedule(self, own: Any) -> Any:
        """The learner's schedule, given the one that the experiment made, if any."""
        return own

    def whole(self) -> AbstractContextManager[None]:
        """A stretch in which every rank holds all of the model's weights. All ranks must enter it."""
        return nullcontext()

    def bystanding(self) -> AbstractContextManager[None]:
        """A stretch in which another learner's loss may run this model."""
        return nullcontext()

    def stop_sharding(self) -> None:  # noqa: B027
        """Training is over: leave the model whole."""

    def checksums(self) -> list[int]:
        return checksums(self._model.parameters())

    def optimizer_state(self) -> dict[str, Any]:
        """In the form of a plain optimizer's `state_dict`. All ranks must call it; rank 0's is complete."""
        return self._optimizer.state_dict()

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state)

    def _parameters(self) -> list[nn.Parameter]:
        return [each for group in self._optimizer.param_groups for each in group["params"]]

    def _trainable(self) -> list[nn.Parameter]:
        return [each for each in self._parameters() if each.requires_grad]

    def _clear_gradients(self) -> None:
        for parameter in self._parameters():
            parameter.grad = None

    def _apply(self) -> None:
        self._optimizer.step()
