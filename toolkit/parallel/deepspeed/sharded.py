"""ZeRO stages 2 and 3. The engine reduces gradients as they appear, so no rank ever holds them all."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from toolkit.config.deepspeed.plan import Plan
from toolkit.core.update.combined import CombinedMicroBatches
from toolkit.core.update.micro_batches import MicroBatches
from toolkit.errors import ToolkitError
from toolkit.parallel.backends.base import Parts
from toolkit.parallel.deepspeed.engine import EngineBackend


class ShardedGradientsBackend(EngineBackend):
    gathers_in_steps = True

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        # The numbers of the parameters that got a gradient: in one backward pass, in order, and in one update.
        self._arrivals: list[int] = []
        self._touched: set[int] = set()

    def backward(self, micro_batches: MicroBatches, scale: float | None) -> None:
        engine = self._engine
        self._refuse_unfrozen()
        engine.optimizer.override_loss_scale(scale or 1.0)
        self._touched.clear()
        # The engine averages over ranks, where the micro-batches' shares already sum to one.
        losses = micro_batches.in_lockstep(self._context.world.size, even=True)
        if isinstance(micro_batches, CombinedMicroBatches) and 0 not in micro_batches.own:
            losses[0] = partial(micro_batches.with_idle_combining, losses[0])  # all ranks must use the same parameters
        for loss_of in losses:
            engine.set_gradient_accumulation_boundary(loss_of is losses[-1])
            loss = engine(loss_of)
            loss.register_hook(self._compare_arrivals_afterwards)
            engine.backward(loss, scale_wrt_gas=False)

    def step(self, scale: float | None) -> dict[str, float] | None:
        if not self._touched:
            return {}
        self._engine.optimizer.refresh_fp32_params()  # the experiment may have edited the weights
        self._step_sparing([each for number, each in enumerate(self._parameters()) if number not in self._touched])
        if self._engine.was_step_applied():
            return {} if self._clip is None else {"grad_norm": float(self._engine.get_global_grad_norm())}
        if scale is None:
            raise ToolkitError(
                f"The gradient of '{self._name}' is not finite. The run stopped and its checkpoints are untouched. "
                "Look for an operation with an infinite gradient, such as sqrt at 0."
            )
        return None

    @contextmanager
    def during_other_update(self) -> Iterator[None]:
        # Frozen, since the engine would take in any gradient that reaches these parameters.
        trainable = self._trainable()
        for parameter in trainable:
            parameter.requires_grad_(False)
        yield
        for parameter in trainable:
            parameter.requires_grad_(True)

    def _before_start(self, plan: Plan) -> None:
        for parameter in self._model.parameters() if plan.stage == 2 else ():  # stage 3 has sliced them
            parameter.data = parameter.data.contiguous()  # ZeRO takes no other layout
        for number, parameter in enumerate(self._parameters()):
            if parameter.requires_grad:
                parameter.register_hook(lambda gradient, number=number: self._arrivals.append(number))

    def _compare_arrivals_afterwards(self, gradient: Tensor) -> None:
        self._arrivals.clear()
        torch.autograd.Variable._execution_engine.queue_callback(self._compare_arrivals)

    def _compare_arrivals(self) -> None:
        """ZeRO fills its buckets in order of arrival. If ranks differ in that, it adds unrelated gradients."""
        self._touched.update(self._arrivals)
        if len(set(self._context.world.gather("a backward pass", hash(tuple(self._arrivals))))) > 1:
            raise ToolkitError(
                f"Micro-batches of '{self._name}' used different parameters, which ZeRO stages 2 and 3 would sum "
                "wrongly. Use deepspeed.stage=1, or another backend."
            )
