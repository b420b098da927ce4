"""The default backend: every rank holds the whole model and optimizer, and gradients are summed in a fixed tree."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from toolkit.runtime.context import Context
from toolkit.runtime.gradient_sum import GradientSum
from toolkit.runtime.micro_batches import MicroBatches
from toolkit.runtime.tensors import checksums


class ExactBackend:
    def __init__(self, context: Context, model: nn.Module, optimizer: Optimizer, clip: float | None) -> None:
        self._context, self._model, self._optimizer, self._clip = context, model, optimizer, clip
        self._sum: GradientSum | None = None

    def compute_gradients(self, micro_batches: MicroBatches) -> None:
        def backward(index: int) -> None:
            loss = micro_batches.loss(index, self._model)
            if loss is not None and loss.requires_grad:
                loss.backward()

        parameters = [each for group in self._optimizer.param_groups for each in group["params"] if each.requires_grad]
        self._optimizer.zero_grad()  # a parameter that was frozen since the last update still has a gradient
        layout = (micro_batches.count, [id(each) for each in parameters])
        if self._sum is None or layout != (self._sum.count, [id(each) for each in self._sum.parameters]):
            self._sum = GradientSum(parameters, micro_batches.count, self._context.world)
        self._sum.add_own(backward)

    def step(self) -> dict[str, float]:
        assert self._sum is not None
        for parameter, gradient in zip(self._sum.parameters, self._sum.total(), strict=True):
            parameter.grad = gradient
        metrics = {}
        if self._clip is not None:
            metrics["grad_norm"] = float(torch.nn.utils.clip_grad_norm_(self._sum.parameters, self._clip))
        self._optimizer.step()
        return metrics

    def checksums(self) -> list[int]:
        return checksums(self._model.parameters())

    def optimizer_state(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state)
