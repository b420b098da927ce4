"""Start DeepSpeed's engine for a learner, and move its sharded optimizer state to and from a checkpoint."""

import json
import logging
import os
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import nn

from toolkit.config.deepspeed.document import conflict
from toolkit.config.deepspeed.plan import Plan, plan_engine
from toolkit.config.keys import deepspeed_stage
from toolkit.core.update.optimizers import Optimizers
from toolkit.errors import ToolkitError, did_you_mean
from toolkit.launcher.folder_watch import FolderWatch
from toolkit.parallel.backends.base import LossModule, Parts, Stepper
from toolkit.parallel.deepspeed.shards import Shards
from toolkit.protocol.job import COLLECTIVE_TIMEOUT, TRAIN
from toolkit.record.files import write_json
from toolkit.record.folder import RunFolder

# ZeRO hands an optimizer flat slices of all parameters, which is sound only if it treats each element alone.
_ELEMENTWISE = {"Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"}
_ELEMENTWISE |= {"DeepSpeedCPUAdam", "DeepSpeedCPULion", "FusedAdam", "FusedLion", "Lion"}


class EngineStepper(Stepper):
    """The engine starts at the first update or restore. Until then the model is plain, and may be copied."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._resources, self._name, self._model = parts.resources, parts.name, parts.model
        # What must happen to the parameters just before ZeRO takes them.
        self.before_start: list[Callable[[], None]] = []
        self._groups: list[list[nn.Parameter]] = []
        self._module = LossModule(parts.model)
        self._started = False

    def schedule(self, own: Any) -> Any:
        plan = self._plan(None)
        self.clip, self.loss_scale_settings = plan.clip, plan.fp16
        self._check_optimizer(plan)
        if plan.scheduler is None:
            return own
        if own is not None:
            raise ToolkitError(
                f"The DeepSpeed config has the scheduler {json.dumps(plan.scheduler)}, which conflicts with the "
                f"{type(own).__name__} of the learner '{self._name}'. Remove one of them."
            )
        schedules, kind = self._deepspeed.runtime.lr_schedules, str(plan.scheduler.get("type"))
        if kind not in schedules.VALID_LR_SCHEDULES:
            raise ToolkitError(
                f"scheduler.type is {kind}, but must be one of {', '.join(schedules.VALID_LR_SCHEDULES)}."
            )
        return getattr(schedules, kind)(self._optimizer, **plan.scheduler.get("params", {}))

    def prepare(self) -> None:
        """This starts the engine, which moves the weights, before their first use."""
        if self._shards and (
            len(self._optimizer.param_groups) != len(self._groups)
            or any(id(each) not in self._shards.held for each in self.trainable())
        ):
            raise ToolkitError(
                f"A parameter of '{self._name}' was unfrozen or added after ZeRO had left it out, so it would never "
                "train. Keep it trainable in a group whose rate starts at 0, or use deepspeed.stage=0."
            )

    def step_sparing(self, untouched: list[nn.Parameter]) -> None:
        """ZeRO steps a parameter without a gradient as if that were zero. Undo the weight decay and momentum."""
        assert self._shards
        weights = [getattr(each, "ds_tensor", each).data for each in untouched if id(each) in self._shards.held]
        before = [each.clone() for each in weights]
        self.engine.step()
        for each, values in zip(weights, before, strict=True):
            each.copy_(values)

    def state_dict(self) -> dict[str, Any]:
        return self._shards.state() if self._started and self._shards else super().state_dict()

    def load_state_dict(self, state: dict[str, Any], training: bool) -> None:
        if training and self._shards:
            self._shards.load_state(state)
        else:  # an evaluation starts no engine, so each rank would hold all of what ZeRO shards
            is_sharded = deepspeed_stage(self._resources.job.keys.deepspeed) > 0
            super().load_state_dict(state | {"state": {}} if is_sharded else state, training)

    def groups(self) -> list[list[nn.Parameter]]:
        """ZeRO puts its own flat tensors in the optimizer's groups."""
        return self._groups if self._started and self._shards else super().groups()

    @cached_property
    def _deepspeed(self) -> Any:
        import deepspeed

        # Starting would compile this for minutes, or wait for ever on a stale build lock. Only inference uses it.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.utils.logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", category=FutureWarning, module=r"deepspeed\.|torch\.distributed\.")
        return deepspeed

    @cached_property
    def engine(self) -> Any:
        plan, world = self._plan(self._resources.batch_sizes()), self._world
        self._groups = [list(group) for group in self.groups()]
        if plan.stage and not all(any(each.requires_grad for each in group) for group in self._groups):
            raise ToolkitError(
                f"A parameter group of '{self._name}' is wholly frozen, which ZeRO rejects. Leave it out."
            )
        engine = self._start(plan)
        assert (engine.dp_world_size, engine.train_batch_size()) == (world.size, plan.engine_config["train_batch_size"])
        # DeepSpeed clones the world's group, and a clone gets torch's default of 30 minutes.
        engine.data_parallel_group.set_timeout(COLLECTIVE_TIMEOUT)
        self._started = True
        for parameter in (each for group in self._groups for each in group) if plan.stage else ():
            self._optimizer.state.pop(parameter, None)  # Adagrad makes it at once, and ZeRO has made its own
        self._record(plan)
        return engine

    @cached_property
    def _shards(self) -> Shards | None:
        """None at stage 0, which shards nothing."""
        return Shards(self.engine, self._groups, self._world) if self.engine.zero_optimization() else None

    def _start(self, plan: Plan) -> Any:
        for callback in self.before_start:
            callback()
        # DeepSpeed picks its GPU by this variable, which differs from the device where ranks share a card.
        os.environ["LOCAL_RANK"] = str(self._world.device.index or 0)
        from pydantic import ValidationError

        try:
            # Within the first update on a fresh run and outside any on a resumed one: it must not draw in either.
            with self._resources.streams.aside():
                return self._deepspeed.initialize(
                    model=self._module, optimizer=self._optimizer, config=plan.engine_config, dist_init_required=False
                )[0]
        except ValidationError as error:
            raise self._explain(error) from None

    def _plan(self, sizes: tuple[int, int] | None) -> Plan:
        count = sum(each.numel() for each in self._model.parameters())
        return plan_engine(self._resources.job.keys, self._world.size, sizes, self.clip, count)

    def _check_optimizer(self, plan: Plan) -> None:
        kind = type(self._optimizer).__name__
        if plan.stage and isinstance(self._optimizer, Optimizers):
            raise ToolkitError(
                f"The learner '{self._name}' has a list of optimizers, but ZeRO stage {plan.stage} takes only one. "
                "Use one with parameter groups, or deepspeed.stage=0, or backend=fsdp, which shards them all."
            )
        if plan.stage and kind not in _ELEMENTWISE and not plan.trusts_optimizer:
            raise ToolkitError(
                f"ZeRO stage {plan.stage} flattens the parameters, which changes what {kind} computes unless it "
                "treats each element alone. Use deepspeed.stage=0, or, if it does, set zero_allow_untested_optimizer."
            )
        # To DeepSpeed, "Adam" means AdamW.
        family = {"type": kind.lower().removesuffix("w")}
        for key, stated in plan.optimizer.items():
            actual = (family | self._optimizer.defaults).get(key, stated)
            wanted = stated.lower().removesuffix("w") if key == "type" else stated
            if json.dumps(wanted) != json.dumps(actual) and wanted != actual:
                source = f"the learner '{self._name}', whose {kind} has {key}={actual}"
                raise conflict("optimizer.type" if key == "type" else f"optimizer.params.{key}", stated, source)

    def _explain(self, error: Any) -> ToolkitError:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        known = self._deepspeed.runtime.zero.config.DeepSpeedZeroConfig.model_fields
        hint = did_you_mean(key, [field.alias or name for name, field in known.items()]) if key not in known else ""
        return ToolkitError(
            f"DeepSpeed rejects '{key}' in its {error.title}: {first['msg']}.{hint} Correct or remove it."
        )

    def _record(self, plan: Plan) -> None:
        job = self._resources.job
        if self._world.rank == 0 and job.mode == TRAIN:
            folder = RunFolder.pinned(FolderWatch.in_rank(job).anchor)
            path = folder.cfgs / f"deepspeed-{self._name}.json"
            write_json(path, plan.engine_config)
            for change in plan.changes:
                self._resources.events.log(f"DeepSpeed config of '{self._name}': {change}")
            self._resources.events.notice(
                f"DeepSpeed ZeRO stage {plan.stage} trains '{self._name}'; its config is cfgs/{path.name}"
            )
