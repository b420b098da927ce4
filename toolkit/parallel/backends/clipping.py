"""The step of a backend that takes the gradient's norm itself."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from toolkit.parallel.backends.base import Backend


class ClippingBackend(Backend):
    """The gradient's norm is taken in `finish`, so that the host reads it together with the metrics."""

    _norm: list[Tensor]
    _norm_as_read: list[float]

    def step(self, scale: float | None) -> dict[str, float] | None:
        if scale is not None and not math.isfinite(self._norm_as_read[0]):
            return None
        # Well below the bound, clipping would multiply every gradient by exactly 1.
        if self._clip is not None and not self._norm_as_read[0] + 1e-6 < 0.9 * self._clip:
            self._clip_gradients(self._clip, self._norm[0])
        self._apply()
        return {} if self._clip is None else {"grad_norm": self._norm_as_read[0]}

    def _unscale(self, gradients: list[Tensor], scale: float | None) -> None:
        if scale is not None and gradients:
            torch._foreach_mul_(gradients, 1 / scale)

    @abstractmethod
    def _clip_gradients(self, most: float, norm: Tensor) -> None: ...

    @abstractmethod
    def _apply(self) -> None: ...
