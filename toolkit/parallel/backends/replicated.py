"""The step of a backend that gives every rank the whole gradient."""

import torch
from torch import Tensor

from toolkit.parallel.backends.clipping import ClippingBackend
from toolkit.parallel.buckets import Gradients
from toolkit.parallel.stats import DeviceStats, Stats


class ReplicatedBackend(ClippingBackend):
    def finish(self, report: DeviceStats, scale: float | None) -> list[Stats]:
        gradients = [each.grad for each in self._trainable()]
        self._unscale([each for each in gradients if each is not None], scale)
        reading, self._norm_as_read = report.read(self._measure(gradients, scale))
        return self._context.world.gather("an update's metrics", reading)

    def _clip_gradients(self, most: float, norm: Tensor) -> None:
        torch.nn.utils.clip_grads_with_norm_(self._trainable(), most, norm)

    def _measure(self, gradients: Gradients, scale: float | None) -> list[Tensor]:
        """The norm, if clipping or the loss scale needs it."""
        self._norm = []
        if scale is not None or self._clip is not None:
            norm = torch.nn.utils.get_total_norm([each for each in gradients if each is not None])
            self._norm = [norm.to(self._context.world.device)]
        return self._norm

    def _apply(self) -> None:
        self._optimizer.step()
