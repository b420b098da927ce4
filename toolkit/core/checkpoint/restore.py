"""Put a checkpoint back into the run that the set-up has made."""

import contextlib
import json
import os
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.config.secrets.hiding import reveal
from toolkit.core.checkpoint.architecture import resize
from toolkit.core.checkpoint.changed_settings import Merge, outline
from toolkit.core.checkpoint.packing import map_text, refill, unpack
from toolkit.core.checkpoint.saved_module import buffers_of, make_room_for_buffers, modes_of, restore_module
from toolkit.core.checkpoint.state import LoopChanges, Progress, RunState, SetUp, state_of
from toolkit.core.checkpoint.tensor_files import read_tensors
from toolkit.core.context import Context
from toolkit.core.tensors import with_strides
from toolkit.core.update.learner import Learner
from toolkit.core.variables.carried import Carried
from toolkit.core.variables.weights import layout_of
from toolkit.errors import ToolkitError, abbreviate
from toolkit.parallel.shards import Shard
from toolkit.protocol.job import TRAIN
from toolkit.record.checkpoints import LOOP_VARIABLES, TRAINING_STATE, Checkpoint


class Restore:
    def __init__(self, context: Context, state: RunState, checkpoint: Checkpoint, prefix: str = "") -> None:
        """With a `prefix`, it is the end of an earlier loop that is restored, or that loop's best."""
        job, device = context.job, context.world.device
        self._context, self._state, self._training = context, state, job.mode == TRAIN
        self._checkpoint, self._prefix = checkpoint, prefix
        structure, tensors = _read(checkpoint, prefix + TRAINING_STATE)
        self.progress = Progress(**structure.pop("progress"))
        has_variables = checkpoint.has_variables and (not job.replay or job.replay.carries_variables)
        found, self._tensors = _read(checkpoint, prefix + LOOP_VARIABLES) if has_variables else ({}, {})
        self._earlier = SetUp(**found.pop("set_up", {}))
        self._found = LoopChanges(**found)
        tensors |= {name: with_strides(tensors[name], strides) for name, strides in self._found.strides.items()}
        self._saved: dict[str, Any] = {
            part: _learners(content, tensors, device) if part == "learners" else unpack(content, tensors, device)
            for part, content in structure.items()
        }
        self._merge: Merge | None = None

    def apply(self, total: int) -> Progress:
        state, saved = self._state, self._saved
        self._heed_changes()
        state.restored_notes = self._found.notes
        if differing := {*saved["modules"], *saved["tracked"]} ^ {*state.modules, *state.tracked}:
            raise ToolkitError(
                f"The checkpoint and the experiment differ in what they track: {abbreviate(sorted(differing))}. "
                "Make the same learners and tracked objects before run.steps, in every mode."
            )
        set_up_may_differ = self._merge is not None or not self._training
        put_variables_back = state.variables.find(*self._variables(), set_up_may_differ)
        if self._found.reshaped:  # they tell which layer has which parameter
            put_variables_back(0)
        for name, layouts in self._found.reshaped.items():
            resize(state.modules[name], layouts)
        shards = self._modules()
        if self._training:
            if not self._prefix:
                state.frozen.look(shards)
            state.fingerprints.readings = self._found.frozen_readings
            for name, learner in state.learners.items():
                self._learner(name, learner, is_extended=total != self.progress.total and not self._prefix)
            self._loaders()
        else:
            self._whatever_fits()
        for name, thing in state.tracked.items():
            self._tracked(name, thing)
        carried = put_variables_back(self.progress.step - state.first_step)
        if self._training and not self._prefix:
            state.prepare_to_save()
        if carried and not self._prefix:
            self._context.notify(f"Restored the loop's variables: {abbreviate(dict.fromkeys(carried), 8)}")
        return self.progress

    def weights_alone(self) -> int:
        """For the code after the loop, which may have put the models in eval mode. Returns their step."""
        for name, module in self._state.modules.items():
            self._saved["modules"][name] |= {"training": modes_of(module), "requires_grad": []}
            self._resize_to_the_file(name, module)
        try:
            self._modules()
        except ToolkitError as error:
            raise ToolkitError(
                f"run.load_best cannot load step {self.progress.step}, since the loop has added or removed parameters "
                "since then. To evaluate that step, use toolkit eval."
            ) from error
        return self.progress.step

    def _resize_to_the_file(self, name: str, module: nn.Module) -> None:
        """Without the loop's variables, the model keeps the layers that it has."""
        if self._context.sharder and name in self._state.learners:
            return
        stored, layouts = read_tensors(self._checkpoint.tensor_files(self._prefix + name)), {}
        for key, each in module.named_parameters():
            if key in stored and stored[key].shape != each.shape:
                layouts[key] = self._found.reshaped.get(name, {}).get(key) or layout_of(stored[key])
        resize(module, layouts)

    def _heed_changes(self) -> None:
        """The end of an earlier loop goes by the latest settings and seed, so that every start comes to one state."""
        job, place = self._context.job, self._context.streams.place
        latest = _read(self._checkpoint, LOOP_VARIABLES)[0] if self._prefix else vars(self._found)
        if not job.changed:  # the set-up may have taken its seed from the clock
            place.own_seed = latest["own_seed"] or ""
        same_seed = self._earlier.seed == job.keys.seed and self._found.own_seed in (None, place.own_seed)
        is_changed = job.changed or (job.extended and job.format.extends_with_new_settings)
        if self._prefix:
            is_changed = self._state.has_changed_since_a_loop = is_changed or latest["has_changed_since_a_loop"]
        self._merge = Merge(same_seed, self._context.notify) if is_changed else None

    def _variables(self) -> tuple[Carried | list[Any], dict[str, Tensor]]:
        if not (by_rank := self._found.carried):
            return self._found.variables, self._tensors
        rank = self._context.world.rank if len(by_rank) == self._context.world.size else 0
        own = {name.partition("/")[2]: each for name, each in self._tensors.items() if name.startswith(f"{rank}/")}
        return Carried(**by_rank[rank]), own

    def _modules(self) -> dict[int, Shard]:
        shards = self._state.weight_shards()
        for name, module in self._state.modules.items():
            self._module(name, module, shards)
        for learner in self._state.learners.values():
            learner.backend.shards_changed()
        return shards

    def _module(self, name: str, module: nn.Module, shards: dict[int, Shard]) -> None:
        weights, rest = read_tensors(self._checkpoint.tensor_files(self._prefix + name)), self._saved["modules"][name]
        if self._merge:
            weights = self._merge(name, self._earlier.buffers.get(name), buffers_of(module), weights)
        make_room_for_buffers(module, weights, self._found.buffers.get(name, []), self._context.world.device)
        if not self._training and name not in self._found.reshaped:
            # A set-up that calls model.eval() for an evaluation alone has its way. Modules begin in training mode.
            first = self._earlier.modes.get(name) or [True] * len(rest["training"])
            modes = zip(first, modes_of(module), rest["training"], strict=False)
            rest["training"] = [kept if new == old else new for old, new, kept in modes]
        restore_module(name, module, weights, rest, shards, self._context.world.rank)

    def _learner(self, name: str, learner: Learner, is_extended: bool) -> None:
        saved, new, earlier = self._saved["learners"][name], learner.settings(), self._earlier.learners.get(name)
        held = {"groups": saved["optimizer"]["param_groups"][: len(new["groups"])], "schedule": saved["schedule"]}
        if earlier is None and self._context.job.changed:  # then every difference counts as a new setting
            earlier = outline(held)
        has_new_settings = self._merge is not None and earlier not in (None, outline(new))
        if self._merge and learner.schedule is None:
            self._merge(f"{name}.optimizer", earlier, new, held)
        learner.load_state_dict(saved, self._found.groups.get(name, []), is_extended or has_new_settings)

    def _loaders(self) -> None:
        context, loaders, positions = self._context, self._state.loaders, self._saved["loaders"]
        if len(loaders) != len(positions):
            raise ToolkitError(
                f"The experiment makes {len(loaders)} loaders, and the checkpoint has {len(positions)}. Undo that."
            )
        for number, (loader, position) in enumerate(zip(loaders, positions, strict=True)):
            if self._prefix and not loader.is_as_in(position):
                continue  # the checkpoint's own loop has this loader too, and deals with that
            if context.job.branches and context.job.changed and not loader.is_as_in(position):
                context.notify(
                    f"Loader {number + 1} has other data than in the parent, so it starts from its beginning."
                )
            else:
                self._loader(number)

    def _loader(self, number: int) -> None:
        loader, notes, sizes = self._state.loaders[number], self._found.loaders, self._found.loader_sizes
        own_notes = unpack(notes[number], self._tensors, self._context.world.device) if notes else None
        loader.load_state_dict(self._saved["loaders"][number], own_notes)
        loader.restore_sizes(sizes[number] if sizes else None)

    def _tracked(self, name: str, thing: Any) -> None:
        saved = self._saved["tracked"][name]
        if self._merge:
            saved = self._merge(name, self._earlier.tracked.get(name), state_of(thing), saved)
        if isinstance(thing, dict):
            refill(thing, saved)
        else:
            thing.load_state_dict(saved)

    def _whatever_fits(self) -> None:
        """An evaluation may ask the optimizer or a loader, as it did after training. It may also have other ones."""
        for name, learner in self._state.learners.items():
            with contextlib.suppress(LookupError, TypeError, ValueError):
                learner.load_state_dict(self._saved["learners"][name], self._found.groups.get(name, []), training=False)
        for number, (loader, position) in enumerate(zip(self._state.loaders, self._saved["loaders"], strict=False)):
            if loader.is_as_in(position):
                self._loader(number)


def load_best(context: Context, state: RunState, best: Checkpoint | None) -> int | None:
    """Put the weights of rank 0's `best` into the models of all ranks. Returns its step."""
    if best and (damage := best.damage()):
        raise ToolkitError(f"The best checkpoint, {best.path}, is damaged: {damage}. Restore it from a copy.")
    if (path := context.world.gather("run.load_best", best.path if best else None)[0]) is None:
        return None
    return Restore(context, state, Checkpoint.in_folder(context.disks.own_copy(path))).weights_alone()


def _read(checkpoint: Checkpoint, stem: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    structure = map_text(_revealed, json.loads((checkpoint.path / f"{stem}.json").read_bytes()))
    return structure, read_tensors(checkpoint.tensor_files(stem))


def _learners(packed: Any, tensors: dict[str, Tensor], device: torch.device) -> dict[str, Any]:
    """The optimizers' large tensors stay in the files, since a backend may want only a part of each."""
    return {
        name: {key: unpack(part, tensors, device, lazily=key == "optimizer") for key, part in learner["dict"]}
        for name, learner in packed["dict"]
    }


def _revealed(text: str) -> str:
    return os.fsdecode(reveal(os.fsencode(text))) if "<secret:" in text else text
