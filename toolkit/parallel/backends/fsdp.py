"""Weights, gradients and optimizer state are sharded, and the bits are those of the default backend."""

from typing import Any

from torch import Tensor, nn

from toolkit.core.update.micro_batches import MicroBatches
from toolkit.core.update.optimizers import members_of
from toolkit.errors import ToolkitError
from toolkit.parallel.backends.base import Backend, GradientNorm, Parts, unscale
from toolkit.parallel.fsdp.blocks import refuse_unknown_classes
from toolkit.parallel.fsdp.measures import total_norm
from toolkit.parallel.fsdp.optimizer import ShardedOptimizer, require_separate_tensors
from toolkit.parallel.fsdp.placing import compiled_refusal, place_sharded
from toolkit.parallel.fsdp.requests import sharder_of
from toolkit.parallel.fsdp.rounds import RoundRobinWorld, Rounds
from toolkit.parallel.shards import Shard
from toolkit.parallel.stats import DeviceStats, Stats


class FsdpBackend(Backend):
    has_memory_to_spare = False
    gathers_in_steps = trims_heap = True
    world_type = RoundRobinWorld
    place = staticmethod(place_sharded)

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._sharder, self._norm = sharder_of(self._world), GradientNorm()
        self._blocks = self._sharder.blocks_of(parts.model.parameters())
        self._shards = self._sharder.shards_of(parts.model.parameters())
        with parts.resources.streams.aside():
            for member in members_of(parts.optimizer):
                require_separate_tensors(parts.name, member, self._world.device)
        self._sharded = ShardedOptimizer(parts.optimizer, self._shards, self._world, self._sharder.absent)
        self._gradients: dict[int, Shard] = {}
        self._rounds: Rounds | None = None

    def backward(self, micro_batches: MicroBatches, scale: float | None) -> None:
        def loss_of(index: int) -> Tensor | None:
            loss = micro_batches.loss(index, self._model, scale or 1.0)
            if self._sharder.was_compiled:
                raise compiled_refusal(self._name)
            return loss

        if self._rounds is None:
            models = list(self._resources.modules.values())
            refuse_unknown_classes(self._resources.job.keys.fsdp_blocks or [], models)
        if any(id(each) not in self._shards for each in self._stepper.parameters()):
            raise ToolkitError(
                f"The optimizer of '{self._name}' has gained a parameter that its model did not have, which "
                "backend=fsdp cannot follow. Use backend=exact, or make a new learner between two run.steps loops."
            )
        self.drop_gradients()
        self._sharder.listen_for_gradients()
        self._rounds = Rounds(self._sharder, self._world, self._stepper.trainable(), micro_batches.count)
        self._rounds.run(loss_of)

    def finish(self, stats: DeviceStats, scale: float | None) -> list[Stats]:
        assert self._rounds is not None
        found: dict[int, Shard] = {}
        for flat, (part, touched) in self._rounds.totals().items():
            self._sharder.gradients.keep(flat, part, touched)
            pieces = zip(flat.parameters, flat.shards_in(part), touched, strict=True)
            found |= {id(parameter): shard for parameter, shard, has_one in pieces if has_one}
        self._gradients = {id(each): found[id(each)] for each in self._stepper.trainable() if id(each) in found}
        unscale([each.values for each in self._gradients.values()], scale)
        needs_norm = scale is not None or self._stepper.clip is not None
        self._norm.on_device = [total_norm(self._world, list(self._gradients.values()))] if needs_norm else []
        own, self._norm.as_read = stats.read(self._norm.on_device)
        return self._world.gather("an update's metrics", own)

    def step(self, scale: float | None) -> dict[str, float] | None:
        metrics = self._norm.clip(self._stepper.clip, scale, self._gradient_holders)
        if metrics is not None:
            with self._sharder.changing_shards():
                self._sharded.step(self._gradients)
        return metrics

    def end_training(self) -> None:
        self.drop_gradients()

    def weight_shards(self) -> dict[int, Shard]:
        self._sharder.synchronize()
        return self._shards

    def shards_changed(self) -> None:
        self._sharder.refresh()

    def optimizer_state(self) -> dict[str, Any]:
        return self._sharded.state_dict()

    def load_optimizer_state(self, state: dict[str, Any], training: bool) -> None:
        super().load_optimizer_state(state | {"state": self._sharded.own_part_of(state["state"])}, training)

    def _gradient_holders(self) -> list[nn.Parameter]:
        """torch clips only what is a parameter's `.grad`."""
        holders = [nn.Parameter(each.values, requires_grad=False) for each in self._gradients.values()]
        for holder, gradient in zip(holders, self._gradients.values(), strict=True):
            holder.grad = gradient.values
        return holders

    def drop_gradients(self) -> None:
        self._gradients = {}
        for block in self._blocks:
            self._sharder.gradients.drop(block)
        self._stepper.clear_gradients()
