"""ZeRO stages 0 and 1. Ranks hold whole gradients there anyway, so ours are summed in the tree and stay exact."""

from typing import Any

import torch
from torch import nn

from toolkit.config.deepspeed.plan import Plan
from toolkit.core.tensors import in_memory_order
from toolkit.parallel.backends.base import Parts
from toolkit.parallel.backends.exact import ReplicatedBackend, TreeReducer
from toolkit.parallel.deepspeed.engine import EngineStepper
from toolkit.system.deepspeed_zero import remove_gradient_hooks

# Elements that CPU kernels take at a time, at the most. They treat those left over with other instructions.
_VECTOR = 64


class StageOneBackend(ReplicatedBackend):
    has_memory_to_spare = False

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, TreeReducer(parts), StageOneStepper(parts))


class StageOneStepper(EngineStepper):
    """The engine reduces nothing. It is handed its shard of the finished gradient."""

    # By id, the strides of the weights that are not in row-major order, such as those of channels_last.
    _strides: dict[int, tuple[int, ...]]

    def step(self) -> None:
        self.engine.set_gradient_accumulation_boundary(True)
        if not self._shards:
            self.engine.step()
            return
        zero = self.engine.optimizer
        zero.refresh_fp32_params()  # the experiment may have edited the weights
        flats = zero.single_partition_of_fp32_groups
        gradients = {id(flat): flat.grad.zero_() if zero.cpu_offload else torch.zeros_like(flat) for flat in flats}
        untouched = []
        for piece in self._shards.pieces.values():
            if piece.parameter.grad is None:
                untouched.append(piece.parameter)
            else:
                piece.in_flat(gradients[id(piece.flat)]).copy_(piece.in_whole(piece.parameter.grad))
        if not zero.cpu_offload:
            zero.averaged_gradients.update({group: [gradients[id(flat)]] for group, flat in enumerate(flats)})
        del gradients
        self.step_sparing(untouched)
        self._restore_strides()

    def _start(self, plan: Plan) -> Any:
        self._flatten_and_pad(plan)
        engine = super()._start(plan)
        self._restore_strides()
        if engine.zero_optimization():
            remove_gradient_hooks(engine.optimizer)
            engine.optimizer.compute_grad_norm = False
        return engine

    def _flatten_and_pad(self, plan: Plan) -> None:
        # DeepSpeed takes only contiguous weights, so it gets each one's elements as they lie in memory.
        permuted = [each for each in self._model.parameters() if not each.is_contiguous()]
        self._strides = {id(each): torch.empty_like(each, device="meta").stride() for each in permuted}
        for each in permuted:
            each.data = in_memory_order(each.data).contiguous().view(each.shape)
        # Pad each group, so that no rank's shard ends in left-over elements that could round differently.
        if plan.stage == 1:
            multiple = _VECTOR * self._world.size * torch.get_num_threads()
            for number, group in enumerate(self._optimizer.param_groups):
                count = sum(each.numel() for each in group["params"] if each.requires_grad)
                padding = nn.Parameter(group["params"][0].new_zeros(multiple - count % multiple))
                self._module.register_parameter(f"padding{number}", padding)
                group["params"].append(padding)

    def _restore_strides(self) -> None:
        """ZeRO makes its weights anew, as contiguous views, at its start and in each step."""
        for each in self._model.parameters() if self._strides else ():
            if id(each) in self._strides:
                each.data = each.data.as_strided(each.shape, self._strides[id(each)])
