"""A model with its optimizer and schedule: the part of a run that turns batches into new weights."""

import math
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from toolkit.config.validate import NULL, POSITIVE
from toolkit.core.checkpoint.initial import load_initial_weights
from toolkit.core.checkpoint.packing import with_objects, without_objects
from toolkit.core.context import Context
from toolkit.core.data.loader import Batch
from toolkit.core.update.closure import Closure, takes_a_closure
from toolkit.core.update.combined import CombinedMicroBatches, CombineFunction
from toolkit.core.update.loss_scale import LossScale
from toolkit.core.update.micro_batches import LossFunction, MicroBatches, WeightFunction
from toolkit.core.update.model import ModelFactory, place_model
from toolkit.core.update.optimizers import as_one_optimizer, as_one_schedule, sort_groups
from toolkit.core.work import UPDATE
from toolkit.errors import ToolkitError
from toolkit.parallel.backends import backend_of
from toolkit.parallel.backends.base import Parts

OptimizerFactory = Callable[[list[nn.Parameter]], Optimizer | Sequence[Optimizer]]
ScheduleFactory = Callable[[Any], Any]


class Learner:
    """A model with its optimizer and schedule, made by `run.learner`."""

    def __init__(
        self,
        context: Context,
        name: str,
        model: nn.Module | ModelFactory,
        optimizer: OptimizerFactory,
        schedule: ScheduleFactory | None,
        clip: float | None,
        closure: bool,
        learners: Collection["Learner"],
    ) -> None:
        (POSITIVE | NULL).check("clip", clip)
        _check_factories(optimizer, schedule)
        model = place_model(context, name, model)
        load_initial_weights(context, name, model)  # before an optimizer can copy them
        self.name = name
        self.model = model
        """The model, on this rank's device. After an update, `.grad` holds the whole batch's gradient."""
        self.updates = 0
        """How many updates it has made."""
        self.optimizer = as_one_optimizer(name, optimizer(list(model.parameters())))
        """The optimizer. A list of them acts as one with all their groups, and can be indexed."""
        if context.removes_hazards:
            sort_groups(self.optimizer, model)
        self.schedule = as_one_schedule(schedule(self.optimizer)) if schedule else None
        """The schedule, or None."""
        self._check_optimizer()
        self._takes_a_closure = takes_a_closure(context, name, self.optimizer, closure)
        self._context, self._learners = context, learners
        self.backend = backend_of(context.job)(Parts(context.resources(), name, model, self.optimizer, clip))
        self.schedule = self.backend.schedule(self.schedule)
        self._loss_scale = LossScale(self.backend.loss_scale_settings) if context.precision.name == "fp16" else None
        self._overflows = 0
        self.outputs: list[Any] = []
        """What the loss returned beside itself for each micro-batch of the last update, on every rank."""
        self.after_update: Callable[[], None] | None = None
        """A function to call at the end of each update."""
        self._made_with = (model, self.optimizer)
        self._weights: list[nn.Parameter] = []
        # It keys the random streams, and a later loop's learner may take the name of an earlier one.
        self._site = f"{name} {context.loops_begun + 1}" if context.loops_begun else name

    def update(
        self,
        loss_fn: LossFunction,
        batch: Batch | list[Any],
        weight: WeightFunction | None = None,
        *,
        combine: CombineFunction | None = None,
    ) -> dict[str, float]:
        """Take one optimizer step on `batch`: `next(loader)`, or a list of micro-batches that every rank has.

        `loss_fn(model, micro_batch)` returns a mean loss, a dict of means with one under "loss", or a pair of either
        and an output. Each micro-batch counts by `weight(micro_batch)`, or else by its number of samples, and one of
        weight 0 is skipped. Returns the weighted means, `lr` and, with clipping, `grad_norm`, all equal on every rank.

        With `combine`, `loss_fn` returns a micro-batch's encodings instead, and `combine(model, joined)` makes the loss
        from those of the whole batch.
        """
        self._refuse_misuse(weight, combine)
        context, scale = self._context, self._loss_scale.value if self._loss_scale else None
        functions = {"self": loss_fn, "combine": combine}
        self._follow_parameters()
        if self._takes_a_closure:
            return self._update_with_closure(partial(self._line_up, functions, batch, weight))
        micro_batches = self._line_up(functions, batch, weight)
        with context.apart(UPDATE):
            metrics = self._with_rate(self._compute_gradient(micro_batches, scale))
            context.streams.seed(
                "optimizer", self._site, self.updates
            )  # one that adds noise adds the same on all ranks
            applied = self.backend.step(scale)
        return metrics | self._count_update(overflowed=applied is None) | (applied or {})

    def _follow_parameters(self) -> None:
        """The loop may have given the model or the optimizer other ones."""
        earlier, self._weights = self._weights, self._context.follow_weights()[self.name]
        if has_others := self._weights is not earlier and list(map(id, self._weights)) != list(map(id, earlier)):
            self.refuse_stale_parameters()
        self.backend.line_up_groups(anew=has_others)

    def refuse_stale_parameters(self) -> None:
        own, held = (
            set(map(id, self.model.parameters())),
            {id(each) for group in self.backend.groups() for each in group},
        )
        # DeepSpeed keeps state for flat tensors of its own.
        with_state = () if self._context.keys.backend == "deepspeed" else self.optimizer.state
        if not (held <= own and held.issuperset(id(each) for each in with_state if isinstance(each, torch.Tensor))):
            raise ToolkitError(
                f"The optimizer of '{self.name}' holds a parameter, or state for one, that its model no longer has. "
                "Put the new parameter in the old one's place in optimizer.param_groups, and move or delete the old "
                f"one's entry in optimizer.state.{self._context.own_code.here()}"
            )

    def _line_up(self, functions: dict[str, Any], batch: Any, weight: WeightFunction | None) -> MicroBatches:
        kind = CombinedMicroBatches if functions["combine"] else MicroBatches
        micro_batches = kind(self._context, self._site, self.updates, self.model, functions, batch)
        micro_batches.agree_on_weights(weight)
        return micro_batches

    def _compute_gradient(self, micro_batches: MicroBatches, scale: float | None) -> dict[str, float]:
        with self._computing_gradients(micro_batches):
            with micro_batches.backward_passes(scale or 1.0):
                self.backend.backward(micro_batches, scale)
            reports = self.backend.finish(micro_batches.report(), scale)
            micro_batches.resume_plugins(reports)
        self.outputs = micro_batches.outputs(reports)
        return micro_batches.finish(reports)

    def _update_with_closure(self, line_up: Callable[[], MicroBatches]) -> dict[str, float]:
        def evaluate(micro_batches: MicroBatches) -> dict[str, float]:
            with self._context.apart(UPDATE):
                return self._compute_gradient(micro_batches, None) | (self.backend.clip(None) or {})

        closure = Closure(self._context, self.optimizer, line_up, evaluate)
        metrics, outputs = self._with_rate(closure.metrics), self.outputs
        closure.step("optimizer", self._site, self.updates)
        self.outputs = outputs
        return metrics | self._count_update(overflowed=False) | {"evaluations": closure.evaluations}

    def _refuse_misuse(self, weight: WeightFunction | None, combine: CombineFunction | None) -> None:
        if self._made_with != (self.model, self.optimizer):
            raise ToolkitError(
                f"The learner '{self.name}' was given another model or optimizer, which it would never use. Make a "
                f"learner for each, before its loop.{self._context.own_code.here()}"
            )
        if self not in self._learners:
            raise ToolkitError(
                f"A later learner has taken the name '{self.name}', so no checkpoint holds this one any more. Give "
                f"the later one another name.{self._context.own_code.here()}"
            )
        if combine and weight:
            raise ToolkitError("update takes no weight= beside combine=. Weigh the samples in the combining function.")

    @contextmanager
    def _computing_gradients(self, micro_batches: MicroBatches) -> Iterator[None]:
        """This learner's loss may run the models of the others."""
        context = self._context
        reading = context.reading_weights(micro_batches.is_repeated)
        with context.world.in_update(), torch.enable_grad(), reading, ExitStack() as others:
            for other in self._learners:
                if other is not self:
                    others.enter_context(other.backend.during_other_update())
            yield

    def _with_rate(self, metrics: dict[str, float]) -> dict[str, float]:
        if not math.isfinite(metrics["loss"]):
            raise ToolkitError(
                f"The loss of '{self.name}' is {metrics['loss']} in its update {self.updates + 1}. The run "
                "stopped and its checkpoints are untouched. Check the data, lower the learning rate, or clip."
            )
        metrics.setdefault("lr", float(self.optimizer.param_groups[0]["lr"]))
        return metrics

    def _count_update(self, overflowed: bool) -> dict[str, float]:
        """Move the schedule and the loss scale on. Returns the latter's metrics."""
        self.updates += 1
        self._overflows += overflowed
        metrics = {"loss_scale": self._loss_scale.value, "overflows": self._overflows} if self._loss_scale else {}
        if self._loss_scale:
            self._loss_scale.update(overflowed=overflowed)
        if self.schedule is not None and not overflowed:
            self.schedule.step()
        if self.after_update:
            self.after_update()
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """All but the model's weights, which have a file of their own."""
        return {
            "updates": self.updates,
            "overflows": self._overflows,
            "loss_scale": self._loss_scale.state_dict() if self._loss_scale else None,
            "optimizer": self.backend.optimizer_state(),
            "schedule": self._schedule_state(),
        }

    def settings(self) -> dict[str, Any]:
        """The part of `state_dict` that the set-up decides."""
        groups = [
            {key: value for key, value in group.items() if key != "params"} for group in self.optimizer.param_groups
        ]
        return {"groups": groups, "schedule": self._schedule_state()}

    def group_members(self) -> list[list[str | None]]:
        """The names of each group's parameters, so that a resume can make the groups that the loop added."""
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        return [[names.get(id(each)) for each in group] for group in self.backend.groups()]

    def load_state_dict(
        self, state: dict[str, Any], members: list[list[str]], new_schedule: bool = False, training: bool = True
    ) -> None:
        """A `new_schedule` has another length or other settings, so it is stepped to its place and not loaded."""
        stepped = self.updates - self._overflows if self._context.loops_begun > 1 else 0
        self.updates, self._overflows = state["updates"], state["overflows"]
        if self._loss_scale and state["loss_scale"]:
            self._loss_scale.load_state_dict(state["loss_scale"])
        if self.schedule is not None and new_schedule:
            with warnings.catch_warnings(action="ignore"):  # torch warns of a schedule that steps before its optimizer
                for _ in range(stepped, self.updates - self._overflows):
                    self.schedule.step()
            for saved, present in zip(state["optimizer"]["param_groups"], self.settings()["groups"], strict=False):
                saved.update(present)
        elif self.schedule is not None:
            self.schedule.load_state_dict(with_objects(state["schedule"], self.schedule.state_dict()))
        if members and members != self.group_members():
            self._regroup(members)
        self.backend.load_optimizer_state(state["optimizer"], training)

    def _schedule_state(self) -> Any:
        """A schedule may hold other objects, such as another schedule. Those are among the loop's variables."""
        return None if self.schedule is None else without_objects(self.schedule.state_dict())

    def _regroup(self, members: list[list[str]]) -> None:
        parameters, groups = dict(self.model.named_parameters()), self.optimizer.param_groups
        groups[len(members) :] = []
        groups += [{} for _ in members[len(groups) :]]  # the checkpoint has their settings
        for group, names in zip(groups, members, strict=True):
            group["params"] = [parameters[name] for name in names]

    def _check_optimizer(self) -> None:
        own = {id(parameter) for parameter in self.model.parameters()}
        if any(id(each) not in own for group in self.optimizer.param_groups for each in group["params"]):
            raise ToolkitError(
                f"The optimizer of '{self.name}' holds a parameter that its model does not, which no checkpoint "
                "would save. Put all of them in one module, such as an nn.ModuleDict."
            )
        schedules = self.schedule if isinstance(self.schedule, list) else [self.schedule]
        if any(isinstance(each, ReduceLROnPlateau) for each in schedules):
            raise ToolkitError(
                "ReduceLROnPlateau needs a metric, so it cannot be a learner's schedule. Make it from "
                "learner.optimizer, pass it to run.track, and step it in your loop."
            )


def _check_factories(optimizer: Any, schedule: Any) -> None:
    if not callable(optimizer):
        raise ToolkitError("run.learner takes a function that makes the optimizer: lambda params: AdamW(params, lr).")
    if schedule is not None and not callable(schedule):
        raise ToolkitError("run.learner takes a function that makes the schedule: lambda opt: StepLR(opt, 100).")
