"""The default backend: every rank holds the whole model and gets the whole gradient, which is summed in a fixed tree.

DDP is the same with another reducer, and ZeRO stages 0 and 1 are the same with another stepper.
"""

from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from toolkit.core.update.micro_batches import MicroBatches
from toolkit.parallel.backends.base import Backend, GradientNorm, Parts, Stepper, unscale
from toolkit.parallel.buckets import Gradients, Measure, Prepare
from toolkit.parallel.stats import DeviceStats, Stats
from toolkit.parallel.tree_sum import TreeSum


class Reducer(Protocol):
    """Leaves the whole batch's gradient in `.grad` on every rank."""

    def backward(self, micro_batches: MicroBatches, scale: float, parameters: list[nn.Parameter]) -> None:
        """Run this rank's micro-batches. `parameters` are those that train."""

    def finish(self, stats: DeviceStats, prepare: Prepare, measure: Measure) -> tuple[list[Stats], list[float]]:
        """As `TreeSum.finish`."""


class TreeReducer:
    def __init__(self, parts: Parts) -> None:
        self._model, self._world = parts.model, parts.resources.world
        self._sum: TreeSum | None = None
        self._layout: object = None

    def backward(self, micro_batches: MicroBatches, scale: float, parameters: list[nn.Parameter]) -> None:
        def backward(index: int) -> None:
            loss = micro_batches.loss(index, self._model, scale)
            if loss is not None and loss.requires_grad:
                loss.backward()

        layout = micro_batches.count, list(map(id, parameters)), list(map(Tensor.size, parameters))
        if self._sum is None or layout != self._layout:
            self._layout = layout
            self._sum = TreeSum(parameters, micro_batches.count, self._world)
        self._sum.add_own(backward)

    def finish(self, stats: DeviceStats, prepare: Prepare, measure: Measure) -> tuple[list[Stats], list[float]]:
        assert self._sum is not None
        return self._sum.finish(stats, prepare, measure)


class ReplicatedBackend(Backend):
    def __init__(self, parts: Parts, reducer: Reducer, stepper: Stepper) -> None:
        super().__init__(parts, stepper)
        self._reducer, self._norm = reducer, GradientNorm()

    def backward(self, micro_batches: MicroBatches, scale: float | None) -> None:
        self._stepper.prepare()
        self._stepper.clear_gradients()
        self._reducer.backward(micro_batches, scale or 1.0, self._stepper.trainable())

    def finish(self, stats: DeviceStats, scale: float | None) -> list[Stats]:
        prepare, measure = partial(unscale, scale=scale), partial(self._measure, scale=scale)
        by_rank, self._norm.as_read = self._reducer.finish(stats, prepare, measure)
        return by_rank

    def clip(self, scale: float | None) -> dict[str, float] | None:
        return self._norm.clip(self._stepper.clip, scale, self._stepper.trainable)

    def step(self, scale: float | None) -> dict[str, float] | None:
        if (metrics := self.clip(scale)) is not None:
            self._stepper.step()
        return metrics

    def _measure(self, gradients: Gradients, scale: float | None) -> list[Tensor]:
        self._norm.on_device = []
        if scale is not None or self._stepper.clip is not None:
            norm = torch.nn.utils.get_total_norm([each for each in gradients if each is not None])
            self._norm.on_device = [norm.to(self._world.device)]
        return self._norm.on_device


class ExactBackend(ReplicatedBackend):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, TreeReducer(parts), Stepper(parts))
