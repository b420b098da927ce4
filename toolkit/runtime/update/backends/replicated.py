"""The step of a backend that gives every rank the whole gradient."""

import math

import torch
from torch import Tensor

from toolkit.runtime.distributed.buckets import Gradients
from toolkit.runtime.distributed.report import Reading, Report
from toolkit.runtime.update.backends.base import Backend


class ReplicatedBackend(Backend):
    """The gradient's norm is taken in `finish`, so that the host reads it together with the metrics."""

    _norm: list[Tensor]
    _norm_as_read: list[float]

    def finish(self, report: Report, scale: float | None) -> list[Reading]:
        gradients = [each.grad for each in self._trainable()]
        self._unscale([each for each in gradients if each is not None], scale)
        reading, self._norm_as_read = report.read(self._measure(gradients, scale))
        return self._context.world.gather("an update's metrics", reading)

    def step(self, scale: float | None) -> dict[str, float] | None:
        if scale is not None and not math.isfinite(self._norm_as_read[0]):
            return None
        # Well below the bound, clipping would multiply every gradient by exactly 1.
        if self._clip is not None and not self._norm_as_read[0] + 1e-6 < 0.9 * self._clip:
            torch.nn.utils.clip_grads_with_norm_(self._trainable(), self._clip, self._norm[0])
        self._apply()
        return {} if self._clip is None else {"grad_norm": self._norm_as_read[0]}

    def _unscale(self, gradients: list[Tensor], scale: float | None) -> None:
        if scale is not None and gradients:
            torch._foreach_mul_(gradients, 1 / scale)

    def _measure(self, gradients: Gradients, scale: float | None) -> list[Tensor]:
        """The norm, if clipping or the loss scale needs it."""
        self._norm = []
        if scale is not None or self._clip is not None:
            norm = torch.nn.utils.get_total_norm([each for each in gradients if each is not None])
            self._norm = [norm.to(self._context.world.device)]
        return self._norm

    def _apply(self) -> None:
        self._optimizer.step()
