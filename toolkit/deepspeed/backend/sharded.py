"""ZeRO stages 2 and 3. The engine reduces gradients as they appear, so no rank ever holds them all."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from toolkit.deepspeed.backend.engine import EngineBackend
from toolkit.deepspeed.config.plan import Plan
from toolkit.errors import ToolkitError
from toolkit.runtime.checksum import MODULUS, checksum, format_1_checksums, words_in
from toolkit.runtime.update.backends.base import Parts
from toolkit.runtime.update.micro_batches import MicroBatches

_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


class ShardedGradientsBackend(EngineBackend):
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
    def bystanding(self) -> Iterator[None]:
        # Frozen, since the engine would take in any gradient that reaches these parameters.
        trainable = self._trainable()
        with self.whole():
            for parameter in trainable:
                parameter.requires_grad_(False)
            yield
            for parameter in trainable:
                parameter.requires_grad_(True)

    def _before_start(self, plan: Plan) -> None:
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


class ShardedWeightsBackend(ShardedGradientsBackend):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._own_hooks: set[int] = set()
        self._engine_hooks: set[int] = set()
        self._is_whole = False
        self._left_whole = ExitStack()

    def backward(self, micro_batches: MicroBatches, scale: float | None) -> None:
        self._left_whole.close()
        if self._is_whole:
            raise ToolkitError("learner.update cannot be called inside run.whole_weights. Leave that block first.")
        super().backward(micro_batches, scale)

    @contextmanager
    def whole(self) -> Iterator[None]:
        if self._is_whole or not self._started:
            yield
            return
        # No `finally`: after a failure the other ranks will not come to the collective that ends this.
        gathered = self._deepspeed.zero.GatheredParameters(list(self._model.parameters()), modifier_rank=0)
        gathered.__enter__()
        hooks = self._take_engine_hooks()
        self._is_whole = True
        yield
        self._is_whole = False
        for table, key, hook in hooks:
            table[key] = hook
        gathered.__exit__(None, None, None)

    def stop_sharding(self) -> None:
        self._left_whole.enter_context(self.whole())

    def checksums(self) -> list[int]:
        if self._is_whole or not self._started:
            return super().checksums()
        world = self._context.world
        slices = [_own_slice(each, world.rank) for each in self._model.parameters()]
        if self._context.job.format_version == 1:
            by_rank = world.gather("a fingerprint", format_1_checksums(slices))
            return [(sum(parts) + MODULUS // 2) % MODULUS - MODULUS // 2 for parts in zip(*by_rank, strict=True)]
        own, start = 0, 0
        parameter: Any
        for parameter, piece in zip(self._model.parameters(), slices, strict=True):
            own += checksum([piece], start + words_in(world.rank * len(parameter.ds_tensor), piece.dtype))
            start += words_in(parameter.ds_numel, piece.dtype)
        return [sum(world.gather("a fingerprint", own)) % MODULUS]

    def _before_start(self, plan: Plan) -> None:
        super()._before_start(plan)
        self._own_hooks = {key for table in self._hook_tables() for key in table}

    def _after_start(self, engine: Any) -> None:
        self._engine_hooks = {key for table in self._hook_tables() for key in table} - self._own_hooks

    def _take_engine_hooks(self) -> list[tuple[dict[int, Any], int, Any]]:
        """They gather and free weights around each layer, together with ranks that may now be doing other work."""
        tables = self._hook_tables()
        return [(table, key, table.pop(key)) for table in tables for key in list(table) if key in self._engine_hooks]

    def _hook_tables(self) -> list[dict[int, Any]]:
        return [getattr(module, name) for module in self._model.modules() for name in _FORWARD_HOOKS]


def _own_slice(parameter: Any, rank: int) -> Tensor:
    padded: Tensor = parameter.ds_tensor
    return padded[: max(0, parameter.ds_numel - rank * len(padded))]
