"""Stock DistributedDataParallel. Its all-reduce adds in an order that depends on the rank count."""

import warnings
from contextlib import nullcontext

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from toolkit.core.update.micro_batches import MicroBatches
from toolkit.parallel.backends.base import LossModule, Parts, Stepper
from toolkit.parallel.backends.exact import ReplicatedBackend
from toolkit.parallel.buckets import Measure, Prepare
from toolkit.parallel.stats import DeviceStats, Stats
from toolkit.parallel.tree_sum import in_own_memory


class DdpBackend(ReplicatedBackend):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, DdpReducer(parts), Stepper(parts))


class DdpReducer:
    def __init__(self, parts: Parts) -> None:
        self._model, self._world = parts.model, parts.resources.world
        self._parameters: list[nn.Parameter] = []
        self._wrapper: DistributedDataParallel | None = None
        self._wrapped: object = None

    def backward(self, micro_batches: MicroBatches, scale: float, parameters: list[nn.Parameter]) -> None:
        self._parameters = parameters
        self._model.zero_grad()
        # DDP averages over ranks, where the micro-batches' shares already sum to one.
        losses = micro_batches.in_lockstep(scale * self._world.size, even=False)
        wrapper = self._wrap()
        for loss_of in losses:
            untouched = [each for each in parameters if each.grad is None]
            with nullcontext() if loss_of is losses[-1] else wrapper.no_sync():
                wrapper(loss_of).backward()
            fresh = {each: each.grad for each in untouched if each.grad is not None}
            for parameter, gradient in zip(fresh, in_own_memory(list(fresh.values())), strict=True):
                parameter.grad = gradient

    def finish(self, stats: DeviceStats, prepare: Prepare, measure: Measure) -> tuple[list[Stats], list[float]]:
        gradients = [each.grad for each in self._parameters]
        prepare([each for each in gradients if each is not None])
        own, measured = stats.read(measure(gradients))
        return self._world.gather("an update's metrics", own), measured

    def _wrap(self) -> DistributedDataParallel:
        # The wrapper holds the parameters, so their ids stay theirs.
        layout = [(id(each), each.shape, each.requires_grad) for each in self._model.parameters()]
        if self._wrapper is None or layout != self._wrapped:
            self._wrapper, self._wrapped = None, layout  # the old one's hooks must go first
            # Its successor, forward_sync_buffers, is not in torch 2.11.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            self._wrapper = DistributedDataParallel(
                LossModule(self._model),
                broadcast_buffers=False,  # every backend keeps micro-batch 0's
                init_sync=False,  # the ranks' weights are known to be equal
                # This also stops DDP from reordering its buckets after the first step, which a resume would repeat.
                find_unused_parameters=True,
            )
        return self._wrapper
