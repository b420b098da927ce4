"""The default backend: every rank holds the whole model and optimizer, and gradients are summed in a fixed tree."""

from functools import partial

from toolkit.core.update.micro_batches import MicroBatches
from toolkit.parallel.backends.replicated import ReplicatedBackend
from toolkit.parallel.gradient_sum import GradientSum
from toolkit.parallel.stats import DeviceStats, Stats


class ExactBackend(ReplicatedBackend):
    _sum: GradientSum | None = None

    def backward(self, micro_batches: MicroBatches, scale: float | None) -> None:
        def backward(index: int) -> None:
            loss = micro_batches.loss(index, self._model, scale or 1.0)
            if loss is not None and loss.requires_grad:
                loss.backward()

        self._clear_gradients()
        parameters = self._trainable()
        layout = (micro_batches.count, [id(each) for each in parameters])
        if self._sum is None or layout != (self._sum.count, [id(each) for each in self._sum.parameters]):
            self._sum = GradientSum(parameters, micro_batches.count, self._context.world)
        self._sum.add_own(backward)

    def finish(self, report: DeviceStats, scale: float | None) -> list[Stats]:
        assert self._sum is not None
        unscale, measure = partial(self._unscale, scale=scale), partial(self._measure, scale=scale)
        readings, self._norm_as_read = self._sum.finish(report, unscale, measure)
        return readings
