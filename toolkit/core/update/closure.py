"""The update of an optimizer that evaluates the loss by itself, as L-BFGS and SAM do."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from toolkit.core.checksum import checksum
from toolkit.core.context import Context
from toolkit.core.update.micro_batches import MicroBatches
from toolkit.core.update.optimizers import Optimizers, members_of
from toolkit.errors import ToolkitError


def takes_a_closure(context: Context, name: str, optimizer: Optimizer, is_asked_for: bool) -> bool:
    """What cannot work is refused on one rank too, so that what works there also works on eight."""
    found = [type(each).__name__ for each in members_of(optimizer) if is_asked_for or _cannot_do_without(each)]
    if found and (obstacle := _obstacle(context, optimizer)):
        raise ToolkitError(f"The {found[0]} of '{name}' takes a closure, but {obstacle}.")
    return bool(found)


def _obstacle(context: Context, optimizer: Optimizer) -> str | None:
    if context.keys.backend in ("fsdp", "deepspeed"):
        return f"backend={context.keys.backend} does not give it the whole model. Use backend=exact"
    if context.keys.precision == "fp16":
        return "precision=fp16 cannot skip a step that it has begun. Use bf16"
    return "it is one of several. Give it a learner of its own" if isinstance(optimizer, Optimizers) else None


def _cannot_do_without(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


class Closure:
    """Each call leaves the whole batch's gradient in `.grad` and returns its loss, the same on all ranks.

    All evaluations have the same random numbers and begin with the same buffers, so they are of one function.
    """

    def __init__(
        self,
        context: Context,
        optimizer: Optimizer,
        line_up: Callable[[], MicroBatches],
        evaluate: Callable[[MicroBatches], dict[str, float]],
    ) -> None:
        """It makes the first evaluation. SAM expects that gradient as its step begins, and L-BFGS asks for it."""
        self._context, self._optimizer, self._line_up, self._evaluate = context, optimizer, line_up, evaluate
        self._parameters = [each for group in optimizer.param_groups for each in group["params"]]
        self.evaluations = 0
        micro_batches = line_up()
        self._initial_buffers = context.buffers.by_slot()
        self.metrics = self._run(micro_batches)
        self._kept_buffers = context.buffers.by_slot()
        self._first: int | None = self._checksum()

    def __call__(self) -> Tensor:
        first, self._first = self._first, None
        if first is not None and first == self._checksum():
            return self._as_tensor(self.metrics["loss"])
        self._context.buffers.set_by_slot(self._initial_buffers)
        return self._as_tensor(self._run(self._line_up())["loss"])

    def step(self, *key: object) -> None:
        """The buffers end as the first evaluation left them, since the others only tried their weights."""
        with self._context.streams.aside():
            self._context.streams.seed(*key)
            self._optimizer.step(self)  # type: ignore[arg-type]
        self._context.buffers.set_by_slot(self._kept_buffers)

    def _run(self, micro_batches: MicroBatches) -> dict[str, float]:
        self.evaluations += 1
        metrics = self._evaluate(micro_batches)
        # An optimizer may keep a gradient for after the next call, which on several ranks uses the same memory.
        for parameter in self._parameters:
            parameter.grad = None if parameter.grad is None else parameter.grad.clone()
        return metrics

    def _checksum(self) -> int:
        return checksum([*self._parameters, *(each.grad for each in self._parameters if each.grad is not None)])

    def _as_tensor(self, loss: float) -> Tensor:
        return torch.tensor(loss, dtype=torch.float64, device=self._context.world.device)
