"""ZeRO stage 2, on which stage 3 builds. The engine reduces gradients as they appear, so no rank holds them all."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from toolkit.config.deepspeed.plan import Plan
from toolkit.core.update.combined import CombinedMicroBatches
from toolkit.core.update.micro_batches import MicroBatches
from toolkit.errors import ToolkitError
from toolkit.parallel.backends.base import Backend, Parts
from toolkit.parallel.deepspeed.engine import EngineStepper
from toolkit.system.pytorch import after_backward


class StageTwoBackend(Backend):
    has_memory_to_spare = False
    gathers_in_steps = True
    _stepper: EngineStepper

    def __init__(self, parts: Parts, stepper: EngineStepper | None = None) -> None:
        super().__init__(parts, stepper or StageTwoStepper(parts))
        self._reducer = EngineReducer(parts, self._stepper)

    def backward(self, micro_batches: MicroBatches, scale: float | None) -> None:
        self._stepper.prepare()
        self._reducer.backward(micro_batches, scale or 1.0)

    def step(self, scale: float | None) -> dict[str, float] | None:
        if not self._reducer.touched:
            return {}
        engine = self._stepper.engine
        engine.optimizer.refresh_fp32_params()  # the experiment may have edited the weights
        self._stepper.step_sparing(self._reducer.untouched())
        if engine.was_step_applied():
            return {} if self._stepper.clip is None else {"grad_norm": float(engine.get_global_grad_norm())}
        if scale is None:
            raise ToolkitError(
                f"The gradient of '{self._name}' is not finite. The run stopped and its checkpoints are untouched. "
                "Look for an operation with an infinite gradient, such as sqrt at 0."
            )
        return None

    @contextmanager
    def during_other_update(self) -> Iterator[None]:
        # Frozen, since the engine would take in any gradient that reaches these parameters.
        trainable = self._stepper.trainable()
        for parameter in trainable:
            parameter.requires_grad_(False)
        yield
        for parameter in trainable:
            parameter.requires_grad_(True)


class StageTwoStepper(EngineStepper):
    def _start(self, plan: Plan) -> Any:
        for parameter in self._model.parameters():
            parameter.data = parameter.data.contiguous()  # ZeRO takes no other layout
        return super()._start(plan)


class EngineReducer:
    """Runs the backward passes in the engine, and sees to it that all ranks' gradients arrive in one order."""

    def __init__(self, parts: Parts, stepper: EngineStepper) -> None:
        self._name, self._world, self._stepper = parts.name, parts.resources.world, stepper
        # The numbers of the parameters that got a gradient: in one backward pass, in order, and in one update.
        self._arrivals: list[int] = []
        self.touched: set[int] = set()
        stepper.before_start.append(self._listen)

    def backward(self, micro_batches: MicroBatches, scale: float) -> None:
        engine = self._stepper.engine
        engine.optimizer.override_loss_scale(scale)
        self.touched.clear()
        # The engine averages over ranks, where the micro-batches' shares already sum to one.
        losses = micro_batches.in_lockstep(self._world.size, even=True)
        if isinstance(micro_batches, CombinedMicroBatches) and 0 not in micro_batches.own:
            losses[0] = partial(micro_batches.with_idle_combining, losses[0])  # all ranks must use the same parameters
        for loss_of in losses:
            engine.set_gradient_accumulation_boundary(loss_of is losses[-1])
            loss = engine(loss_of)
            loss.register_hook(self._compare_arrivals_afterwards)
            engine.backward(loss, scale_wrt_gas=False)

    def untouched(self) -> list[nn.Parameter]:
        return [each for number, each in enumerate(self._stepper.parameters()) if number not in self.touched]

    def _listen(self) -> None:
        for number, parameter in enumerate(self._stepper.parameters()):
            if parameter.requires_grad:
                parameter.register_hook(lambda gradient, number=number: self._arrivals.append(number))

    def _compare_arrivals_afterwards(self, gradient: Tensor) -> None:
        self._arrivals.clear()
        after_backward(self._compare_arrivals)

    def _compare_arrivals(self) -> None:
        """ZeRO fills its buckets in order of arrival. If ranks differ in that, it adds unrelated gradients."""
        self.touched.update(self._arrivals)
        if len(set(self._world.gather("a backward pass", hash(tuple(self._arrivals))))) > 1:
            raise ToolkitError(
                f"Micro-batches of '{self._name}' used different parameters, which ZeRO stages 2 and 3 would sum "
                "wrongly. Use deepspeed.stage=1, or another backend."
            )
