"""Weights, gradients and optimizer state are sharded, and the bits are those of the default backend."""

from typing import Any

import torch
from torch import Tensor, nn

from toolkit.core.update.micro_batches import MicroBatches
from toolkit.core.update.optimizers import members_of
from toolkit.errors import ToolkitError
from toolkit.parallel.backends.base import Parts
from toolkit.parallel.backends.clipping import ClippingBackend
from toolkit.parallel.fsdp.blocks import refuse_unknown_classes
from toolkit.parallel.fsdp.measures import total_norm
from toolkit.parallel.fsdp.optimizer import ShardedOptimizer
from toolkit.parallel.fsdp.placing import compiled_refusal, place_sharded
from toolkit.parallel.fsdp.rounds import Rounds
from toolkit.parallel.fsdp.trial import require_separate_tensors
from toolkit.parallel.shards import Shard
from toolkit.parallel.stats import DeviceStats, Stats


class FsdpBackend(ClippingBackend):
    has_memory_to_spare = False
    gathers_in_steps = trims_heap = deals_in_rounds = True
    place = staticmethod(place_sharded)

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        context = parts.context
        assert context.sharder is not None
        self._sharder, self._world = context.sharder, context.world
        self._blocks = self._sharder.blocks_of(parts.model.parameters())
        self._shards = self._sharder.shards_of(parts.model.parameters())
        with context.streams.aside():
            for member in members_of(parts.optimizer):
                require_separate_tensors(parts.name, member, self._world.device)
        self._sharded = ShardedOptimizer(parts.optimizer, self._shards, self._world)
        self._gradients: dict[int, Shard] = {}
        self._rounds: Rounds | None = None

    def backward(self, micro_batches: MicroBatches, scale: float | None) -> None:
        def loss_of(index: int) -> Tensor | None:
            loss = micro_batches.loss(index, self._model, scale or 1.0)
            if self._sharder.was_compiled:
                raise compiled_refusal(self._name)
            return loss

        if self._rounds is None:
            models = list(self._context.modules.values())
            refuse_unknown_classes(self._context.keys.fsdp_blocks or [], models)
        if any(id(each) not in self._shards for each in self._parameters()):
            raise ToolkitError(f"The optimizer of '{self._name}' has gained a parameter that its model did not have.")
        self._drop_gradients()
        self._sharder.listen_for_gradients()
        self._rounds = Rounds(self._sharder, self._world, self._trainable(), micro_batches.count)
        self._rounds.run(loss_of)

    def finish(self, report: DeviceStats, scale: float | None) -> list[Stats]:
        assert self._rounds is not None
        found: dict[int, Shard] = {}
        for flat, (part, touched) in self._rounds.totals().items():
            self._sharder.gradients.keep(flat, part, touched)
            pieces = zip(flat.parameters, flat.shards_in(part), touched, strict=True)
            found |= {id(parameter): shard for parameter, shard, has_one in pieces if has_one}
        self._gradients = {id(each): found[id(each)] for each in self._trainable() if id(each) in found}
        self._unscale(self._gradient_pieces(), scale)
        needs_norm = scale is not None or self._clip is not None
        self._norm = [total_norm(self._world, list(self._gradients.values()))] if needs_norm else []
        reading, self._norm_as_read = report.read(self._norm)
        return self._world.gather("an update's metrics", reading)

    def end_training(self) -> None:
        self._drop_gradients()

    def weight_shards(self) -> dict[int, Shard]:
        self._sharder.settle()
        self._world.meet()
        return self._shards

    def shards_changed(self) -> None:
        self._sharder.refresh()

    def optimizer_state(self) -> dict[str, Any]:
        return self._sharded.state_dict()

    def load_optimizer_state(self, state: dict[str, Any], training: bool) -> None:
        super().load_optimizer_state(state | {"state": self._sharded.own_part_of(state["state"])}, training)

    def _gradient_pieces(self) -> list[Tensor]:
        return [each.values for each in self._gradients.values()]

    def _clip_gradients(self, most: float, norm: Tensor) -> None:
        holders = [nn.Parameter(each, requires_grad=False) for each in self._gradient_pieces()]
        for holder, piece in zip(holders, self._gradient_pieces(), strict=True):
            holder.grad = piece
        torch.nn.utils.clip_grads_with_norm_(holders, most, norm)

    def _apply(self) -> None:
        with self._sharder.changing_shards():
            self._sharded.step(self._gradients)

    def _drop_gradients(self) -> None:
        self._gradients = {}
        for block in self._blocks:
            self._sharder.gradients.drop(block)
        self._clear_gradients()
