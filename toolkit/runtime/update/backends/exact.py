"""The default backend: every rank holds the whole model and optimizer, and gradients are summed in a fixed tree."""

from toolkit.runtime.distributed.gradient_sum import GradientSum
from toolkit.runtime.update.backends.base import Backend
from toolkit.runtime.update.micro_batches import MicroBatches


class ExactBackend(Backend):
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

    def step(self, scale: float | None) -> dict[str, float] | None:
        assert self._sum is not None
        for parameter, gradient in zip(self._sum.parameters, self._sum.total(), strict=True):
            parameter.grad = gradient
        return super().step(scale)
