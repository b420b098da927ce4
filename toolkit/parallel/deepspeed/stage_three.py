"""ZeRO stage 3. The sharder keeps the model over ZeRO's own slices, and lends it to the engine for an update."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from toolkit.config.deepspeed.document import Document
from toolkit.config.deepspeed.patch import ZERO
from toolkit.config.deepspeed.plan import Plan
from toolkit.core.update.micro_batches import MicroBatches
from toolkit.errors import ToolkitError
from toolkit.parallel.backends.base import Parts
from toolkit.parallel.deepspeed.engine import EngineStepper
from toolkit.parallel.deepspeed.saved_weights import free_casts_with, place_of
from toolkit.parallel.deepspeed.sharded_reads import ShardedReads
from toolkit.parallel.deepspeed.slices import Slice, place_sliced
from toolkit.parallel.deepspeed.stage_two import StageTwoBackend
from toolkit.parallel.fsdp.absent import make_plain
from toolkit.parallel.fsdp.requests import ShardedWorld, sharder_of
from toolkit.parallel.fsdp.saved import saving_places
from toolkit.parallel.fsdp.sharder import Sharder
from toolkit.parallel.shards import Shard
from toolkit.system.pytorch import FORWARD_HOOKS, uncompiled

# A table, a key in it, and its entry.
Hook = tuple[dict[Any, Any], Any, Any]


class StageThreeBackend(StageTwoBackend):
    world_type = ShardedWorld
    place = staticmethod(place_sliced)
    _stepper: "StageThreeStepper"

    def __init__(self, parts: Parts) -> None:
        if any(uncompiled(each) is not each for each in parts.model.modules()):
            raise ToolkitError(
                f"The model of '{parts.name}' holds the wrapper that torch.compile makes, on which ZeRO stage 3 fails. "
                "Leave torch.compile out, or use deepspeed.stage=2."
            )
        self._sharder, self._updates = sharder_of(parts.resources.world), 0
        super().__init__(parts, StageThreeStepper(parts, self._sharder))

    def backward(self, micro_batches: MicroBatches, scale: float | None) -> None:
        self._stepper.prepare()  # this starts the engine, which has a loan of its own
        self._updates += 1
        is_checked = self._resources.is_checked(self._updates)
        with (
            self._stepper.lent(),
            saving_places(self._sharder, partial(place_of, self._stepper.slices)),
            ShardedReads(self._resources.own_code) if is_checked else nullcontext(),
        ):
            super().backward(micro_batches, scale)

    def step(self, scale: float | None) -> dict[str, float] | None:
        with self._stepper.lent():
            return super().step(scale)

    def weight_shards(self) -> dict[int, Shard]:
        self._sharder.synchronize()
        return {key: each.shards[0] for key, each in self._stepper.slices.items()}

    def shards_changed(self) -> None:
        self._sharder.refresh()


class StageThreeStepper(EngineStepper):
    def __init__(self, parts: Parts, sharder: Sharder) -> None:
        super().__init__(parts)
        self._sharder, self._weights = sharder, list(parts.model.parameters())
        self._blocks = self._sharder.blocks_of(self._weights)
        flats = (flat for block in self._blocks for flat in block.flats)
        slices = {id(each.parameters[0]): each for each in flats if isinstance(each, Slice)}
        self.slices = {id(each): slices[id(each)] for each in self._weights}
        # They gather and free weights around each layer. They are on the model only while the engine has it.
        self._engine_hooks: list[Hook] = []

    @contextmanager
    def lent(self) -> Iterator[None]:
        """A stretch in which the engine has the weights, and the sharder leaves them alone."""
        with self._sharder.lending(self._blocks):
            self._empty_parameters()
            for table, key, hook in self._engine_hooks:
                table[key] = hook
            yield
            self.engine.optimizer.empty_partition_cache()
            self._remove_engine_hooks()

    def _plan(self, sizes: tuple[int, int] | None) -> Plan:
        """DeepSpeed's defaults keep a billion parameters gathered, ahead of their use and for the backward pass."""
        plan = super()._plan(sizes)
        config = Document(plan.engine_config)
        bucket, largest = config.get(f"{ZERO}.stage3_prefetch_bucket_size"), max(each.numel() for each in self._weights)
        for name, limit in {"max_reuse_distance": bucket // 2, "max_live_parameters": max(bucket, 2 * largest)}.items():
            if config.get(f"{ZERO}.{name}") is None and config.get(f"{ZERO}.stage3_{name}") is None:
                config.set(f"{ZERO}.stage3_{name}", limit, "so that the whole model is never gathered")
        return replace(plan, engine_config=config.content, changes=plan.changes + config.changes)

    def _start(self, plan: Plan) -> Any:
        """ZeRO cuts its slices from whole parameters. It gets one blank for all, and then the slices' values."""
        with self._sharder.lending(self._blocks):
            own_hooks, new = self._hooks(), [each for each in self._weights if not hasattr(each, "ds_tensor")]
            self._empty_parameters()
            likes = [self.slices[id(each)].likes[0] for each in new]
            most = max((like.nbytes for like in likes), default=0)
            blank = torch.zeros(most, dtype=torch.uint8, device=self._world.device)
            for parameter, like in zip(new, likes, strict=True):
                parameter.data = blank[: like.nbytes].view(like.dtype).view(like.shape)
            engine = super()._start(plan)
            engine.optimizer.empty_partition_cache()
            for own in self.slices.values():
                own.move_to(vars(own.parameters[0])["ds_tensor"])
            for parameter in new:
                free_casts_with(parameter)
            self._engine_hooks = [hook for key, hook in self._hooks().items() if key not in own_hooks]
            self._engine_hooks += [(vars(each), "item", each.item) for each in new]  # ZeRO's own, which gathers
            self._remove_engine_hooks()
        return engine

    def _empty_parameters(self) -> None:
        for parameter in self._weights:
            make_plain(parameter, parameter.new_empty(0))
            vars(parameter)["ds_secondary_tensor"] = None  # hpZ's second copy of the slice, which may be outdated

    def _hooks(self) -> dict[int, Hook]:
        tables = (getattr(module, name) for module in self._model.modules() for name in FORWARD_HOOKS)
        return {key: (table, key, hook) for table in tables for key, hook in table.items()}

    def _remove_engine_hooks(self) -> None:
        for table, key, _ in self._engine_hooks:
            del table[key]
