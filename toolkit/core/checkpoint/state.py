"""Everything that a checkpoint holds: note it, check it, and capture it."""

import copy
from dataclasses import dataclass, field
from typing import Any

from omegaconf import Node
from torch import Tensor, nn

from toolkit.core.checkpoint.architecture import Architecture
from toolkit.core.checkpoint.captured import Captured, is_finite
from toolkit.core.checkpoint.changed_settings import outline
from toolkit.core.checkpoint.fingerprint import Fingerprint
from toolkit.core.checkpoint.frozen import FrozenWeights
from toolkit.core.checkpoint.initial import load_initial_weights, require_a_shared_name
from toolkit.core.checkpoint.kept import KeptValues
from toolkit.core.checkpoint.layout import Source
from toolkit.core.checkpoint.packing import objects_in, pack
from toolkit.core.checkpoint.saved_module import (
    buffers_of,
    modes_of,
    split_state,
    transformers_config,
)
from toolkit.core.checkpoint.saver import Contents, Saver
from toolkit.core.context import Context
from toolkit.core.data.loader import Loader
from toolkit.core.data.stream import StreamLoader
from toolkit.core.tensors import unusual_strides
from toolkit.core.update.learner import Learner
from toolkit.core.update.optimizers import members_of
from toolkit.core.variables.carried import Carried, Registered, Variables
from toolkit.core.variables.snapshot import Snapshot
from toolkit.errors import ToolkitError
from toolkit.parallel.backends import backend_of
from toolkit.parallel.shards import Shard
from toolkit.protocol.job import TRAIN
from toolkit.record.checkpoints import KEPT_VALUES, LOOP_VARIABLES, TRAINING_STATE
from toolkit.system.pytorch import PARAMETERS, buffer_table, uncompiled

_Captured = tuple[Carried, dict[str, Tensor]]


@dataclass(frozen=True)
class Progress:
    step: int
    total: int
    # The experiment left its loop by `break`, so a resume has no step to run.
    left_early: bool = False


@dataclass(frozen=True)
class SetUp:
    """Outlines of what the set-up made, by name. With them, a later set-up can tell which settings it has changed."""

    seed: int | None = None
    learners: dict[str, Any] = field(default_factory=dict)
    tracked: dict[str, Any] = field(default_factory=dict)
    buffers: dict[str, Any] = field(default_factory=dict)
    modes: dict[str, list[bool]] = field(default_factory=dict)


@dataclass(frozen=True)
class LoopChanges:
    """What the loop changed beyond the registered state. A checkpoint of the first release has none of it."""

    # Each rank's `Carried`, or rank 0's for all. A checkpoint of format 2 has a list of `variables` instead.
    carried: list[Any] = field(default_factory=list)
    variables: list[Any] = field(default_factory=list)
    # For each learner, the names of its groups' parameters; for each module, those of its buffers.
    groups: dict[str, Any] = field(default_factory=dict)
    buffers: dict[str, list[str]] = field(default_factory=dict)
    # For each module whose parameters the loop has changed, the layouts of those that it has added or resized.
    reshaped: dict[str, Any] = field(default_factory=dict)
    loaders: list[Any] = field(default_factory=list)
    loader_sizes: list[Any] = field(default_factory=list)
    frozen_readings: dict[str, Any] = field(default_factory=dict)
    # What the set-up's own seeds add to the streams. Before format 3 they added nothing.
    own_seed: str | None = None
    # Whether the config or the source has changed since one of the earlier loops ended.
    has_changed_since_a_loop: bool = False
    notes: dict[str, Any] = field(default_factory=dict)
    # Of the training state's tensors that are not contiguous, as they are in the files.
    strides: dict[str, list[int]] = field(default_factory=dict)


class RunState:
    variables: Variables

    def __init__(self, context: Context) -> None:
        self._context = context
        self._saver = Saver(context)
        self.frozen = FrozenWeights(context.world, context.modules)
        self.kept = KeptValues(context)
        self.learners: dict[str, Learner] = {}
        self.fingerprints = Fingerprint(context, self.learners)
        self.loaders: list[Loader] = []
        self.modules = context.modules
        self.tracked: dict[str, Any] = {}
        self._architectures: list[Architecture] = []
        self._finite: set[tuple[str, str]] = set()
        self._set_up = SetUp()
        # The step that the present loop follows, and the names that the loops so far have had.
        self.first_step, self.has_changed_since_a_loop = 0, False
        self._earlier_names: set[str] = set()
        # JSON that plug-ins keep in each checkpoint, and what the restored one had.
        self.notes: dict[str, Any] = {}
        self.restored_notes: dict[str, Any] = {}

    def __bool__(self) -> bool:
        return bool(self.modules or self.tracked)

    def add(self, name: str, thing: Any) -> None:
        """It takes the place of what had this name in an earlier loop."""
        if isinstance(name, str) and name in self._earlier_names:
            self._drop(name)
        if not (isinstance(name, str) and name.isidentifier()) or name in self.modules or name in self.tracked:
            raise ToolkitError(
                f"{name!r} cannot name a learner or tracked object. Give each its own name, of letters, digits and _."
            )
        if isinstance(thing, Learner):
            self.learners[name], thing = thing, thing.model
        if isinstance(thing, nn.Module):
            # Unwrapped, so that a compiled model's weights load into the plain one.
            self.modules[name] = uncompiled(thing)
            if name not in self.learners:
                load_initial_weights(self._context, name, thing)
            self._context.list_weights()
        elif isinstance(thing, dict) or (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
            pack(state_of(thing), name, {})  # what cannot be saved should fail now, not at the first checkpoint
            self.tracked[name] = thing
        else:
            raise ToolkitError(
                f"run.track got {type(thing).__name__} for '{name}'. It takes a dict, or an object with "
                "state_dict and load_state_dict."
            )

    def _drop(self, name: str) -> None:
        self._context.plugins.tell("leaving_weights")
        self._earlier_names.remove(name)
        self.tracked.pop(name, None)
        if learner := self.learners.pop(name, None):
            learner.backend.drop_gradients()
        self.modules.pop(name, None)
        self._context.list_weights()

    def end_set_up(self, first_step: int, is_restored: bool) -> None:
        """Note how things stand before a loop's first step or its restore."""
        if self._context.loops_begun == 1:
            require_a_shared_name(self._context)
        else:  # the code between two loops may have changed the models in any way
            self._context.buffers.forget()
        self.first_step, self._earlier_names = first_step, {*self.modules, *self.tracked}
        self._context.list_weights()
        self.fingerprints.readings = {}
        for loader in self.loaders:
            loader.end_set_up()
        self.variables = Variables(self._context, self._registered())
        job, shards = self._context.job, self.weight_shards()
        if job.mode == TRAIN:
            self._finite = self._finite_now(shards)
            if not is_restored:
                self.frozen.look(shards)
                self.prepare_to_save()
        if self._context.world.rank:
            return
        sharded_by = job.keys.backend if job.keys.backend in ("fsdp", "deepspeed") else None
        self._architectures = [
            Architecture(name, each, sharded_by if name in self.learners else None)
            for name, each in self.modules.items()
        ]
        self._set_up = SetUp(
            seed=self._context.keys.seed,
            learners={name: outline(learner.settings()) for name, learner in self.learners.items()},
            tracked={name: outline(state_of(thing)) for name, thing in self.tracked.items()},
            buffers={name: outline(buffers_of(module)) for name, module in self.modules.items()},
            modes={name: modes_of(module) for name, module in self.modules.items()},
        )

    def prepare_to_save(self) -> None:
        """Not where weights are sharded: memory is short there, and each rank copies little."""
        if self._context.world.device.type != "cpu" or not backend_of(self._context.job).has_memory_to_spare:
            return
        weights = {each for module in self.modules.values() for each in module.parameters()}
        moments = sum(
            each.nbytes * (2 if "betas" in group else bool(group.get("momentum")))
            for learner in self.learners.values()
            for group in learner.optimizer.param_groups
            for each in group["params"]
            if each.requires_grad
        )
        self._saver.prepare(sum(each.nbytes for each in weights if each.requires_grad), moments)

    def refuse_what_cannot_be_saved(self, step: int) -> None:
        """Now, and not only at a checkpoint that may be hours away."""
        self._changed_architectures(step)
        self.variables.check()

    def fingerprint(self) -> str | None:
        return self.fingerprints.take(self.weight_shards())

    def capture(self, progress: Progress) -> Captured | None:
        """Every rank must call this. Only rank 0 gets the copy."""
        reshaped = {each.name: each.layouts() for each in self._changed_architectures(progress.step)}
        tensors: dict[str, Source] = {}
        learners = pack({name: learner.state_dict() for name, learner in self.learners.items()}, "learners", tensors)
        equal = [each for each in tensors.values() if isinstance(each, Tensor) and each.dim()]
        shards = self.weight_shards()
        weights = {id(each): None for module in self.modules.values() for each in module.parameters()}
        sharded = [shards[key] for key in weights if key in shards]
        sharded += [each for each in tensors.values() if isinstance(each, Shard)]
        unchanged = self.frozen.look(shards)
        # A hook of `state_dict` that reads a sharded weight needs all ranks.
        is_needed = shards or self._context.world.rank == 0
        modules = {name: split_state(module, shards) for name, module in self.modules.items() if is_needed}
        contents = Contents(finite=self._finite, unchanged=unchanged)
        carried = self._carried()
        if self._context.world.rank == 0:
            contents.tensors.update({TRAINING_STATE: tensors} | {name: own for name, (own, _) in modules.items()})
            self._complete(
                contents, progress, learners, {name: rest for name, (_, rest) in modules.items()}, carried, reshaped
            )
        return self._saver.capture(progress.step, sharded, equal, contents)

    def wait_for_rank_zero(self) -> None:
        self._saver.wait_for_rank_zero()

    def weight_shards(self) -> dict[int, Shard]:
        """By a parameter's id. All ranks must call it."""
        return {key: shard for each in self.learners.values() for key, shard in each.backend.weight_shards().items()}

    def _changed_architectures(self, step: int) -> list[Architecture]:
        changed = [each for each in self._architectures if each.check(step)]
        for name in self.learners.keys() & {each.name for each in changed}:
            self.learners[name].refuse_stale_parameters()
        return changed

    def _carried(self) -> list[_Captured]:
        if self._context.keys.per_rank:
            return self._context.world.gather("the variables of each rank", self.variables.capture())
        return [] if self._context.world.rank else [self.variables.capture()]

    def _registered(self) -> Registered:
        optimizers = {f"{name}.optimizer": learner.optimizer for name, learner in self.learners.items()}
        optimizers |= {
            f"{name}[{number}]": each
            for name, all_of in optimizers.items()
            for number, each in enumerate(members_of(all_of))
            if each is not all_of
        }
        schedules = {
            f"{name}.schedule": each.schedule for name, each in self.learners.items() if each.schedule is not None
        }
        # `run.config` is read-only, but keeps caches.
        config = Snapshot(self._context.own_code, {"config": self._context.config}).of_type(Node)
        saved: list[Any] = [*schedules.values(), *config]
        beside = {
            path: each
            for name, schedule in schedules.items()
            for path, each in objects_in(schedule.state_dict(), name).items()
        }
        for optimizer in optimizers.values():
            # Another may count in attributes, which no state_dict holds.
            is_torchs = type(optimizer).__module__.startswith("torch.optim")
            saved += [optimizer] if is_torchs else [optimizer.state, optimizer.param_groups, optimizer.defaults]
        saved += [group for optimizer in optimizers.values() for group in optimizer.param_groups]
        saved += [loader.stream for loader in self.loaders if isinstance(loader, StreamLoader)]
        parts = (part for module in self.modules.values() for part in module.modules())
        slots = {(id(part), key) for part in parts for key in ("training", PARAMETERS)}
        slots |= {(id(each), key) for each in optimizers.values() for key in ("state", "param_groups", "defaults")}
        slots |= {
            (id(buffer_table(slot.module)), slot.key) for slot in self._context.buffers.slots if slot.is_registered
        }
        return Registered(
            state=self.modules | self.tracked | optimizers | beside,
            data={f"loader {number}": each.sources() | each.samplers() for number, each in enumerate(self.loaders, 1)},
            saved_objects={id(each): each for each in saved} | self._held_by_tracked() | self._context.model_tensors(),
            saved_slots=slots,
            saved_now=self._held_by_tracked,
        )

    def _held_by_tracked(self) -> dict[int, Any]:
        states = [state_of(thing) for thing in self.tracked.values()]
        values = (value for state in states if isinstance(state, dict) for value in state.values())
        return {id(each): each for each in (*states, *values)}

    def _finite_now(self, shards: dict[int, Shard]) -> set[tuple[str, str]]:
        world, finite = self._context.world, {}
        for name, module in self.modules.items():
            for key, tensor in (dict(module.named_parameters()) | buffers_of(module)).items():
                if id(tensor) in shards or world.rank == 0:
                    finite[name, key] = is_finite(shards[id(tensor)].values if id(tensor) in shards else tensor)
        others = world.gather("the start of run.steps", {key for key, is_so in finite.items() if not is_so})
        return set(finite).difference(*others)

    def _complete(
        self,
        contents: Contents,
        progress: Progress,
        learners: Any,
        modules: dict[str, Any],
        carried: list[_Captured],
        reshaped: dict[str, Any],
    ) -> None:
        """Add what rank 0 alone has a say in."""
        files = contents.tensors
        parts = {
            "modules": modules,
            "tracked": {name: state_of(thing) for name, thing in self.tracked.items()},
            "loaders": [loader.state_dict() for loader in self.loaders],
        }
        structure = {part: pack(content, part, files[TRAINING_STATE]) for part, content in parts.items()}
        files[LOOP_VARIABLES] = {
            f"{rank}/{name}": each for rank, (_, own) in enumerate(carried) for name, each in own.items()
        }
        found = LoopChanges(
            [vars(each) for each, _ in carried],
            groups={name: learner.group_members() for name, learner in self.learners.items()},
            buffers={name: list(buffers_of(module)) for name, module in self.modules.items()},
            reshaped=reshaped,
            loaders=pack([loader.notes() for loader in self.loaders], "loaders", files[LOOP_VARIABLES]),
            loader_sizes=[loader.resized() for loader in self.loaders],
            frozen_readings=dict(self.fingerprints.readings),
            own_seed=self._context.streams.place.own_seed if self._context.removes_hazards else None,
            has_changed_since_a_loop=self.has_changed_since_a_loop,
            notes=copy.deepcopy(self.notes),
            strides=unusual_strides(
                {name: each.like if isinstance(each, Shard) else each for name, each in files[TRAINING_STATE].items()}
            ),
        )
        contents.structures[TRAINING_STATE] = {"progress": vars(progress), "learners": learners, **structure}
        contents.structures[LOOP_VARIABLES] = {"set_up": vars(self._set_up), **vars(found)}
        if self.kept.texts:
            contents.structures[KEPT_VALUES] = self.kept.texts
        if config := transformers_config(self.modules.get("model")):
            contents.structures["config"] = config


def state_of(thing: Any) -> Any:
    return thing if isinstance(thing, dict) else thing.state_dict()
