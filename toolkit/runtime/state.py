"""Everything that a checkpoint holds: capture it, and put it back."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from toolkit.config.secrets import Secrets, reveal
from toolkit.errors import ToolkitError, abbreviate
from toolkit.record.checkpoints import LOOP_VARIABLES, TRAINING_STATE, Checkpoint
from toolkit.runtime.captured import Captured, is_finite
from toolkit.runtime.changed_settings import Merge, outline
from toolkit.runtime.context import Context
from toolkit.runtime.learner import Learner
from toolkit.runtime.loader import Loader
from toolkit.runtime.packing import map_text, pack, refill, unpack
from toolkit.runtime.saved_module import (
    Architecture,
    buffers_of,
    make_room_for_buffers,
    modes_of,
    restore_module,
    split_state,
)
from toolkit.runtime.staging import Staging
from toolkit.runtime.variables.carried import Registered, Variables


@dataclass(frozen=True)
class Progress:
    step: int
    total: int
    # The experiment left its loop by `break`, so a resume has no step to run.
    left_early: bool = False


class RunState:
    variables: Variables

    def __init__(self, context: Context) -> None:
        self._context = context
        self._staging = Staging()
        self._secrets = Secrets.named_by(context.job.config)
        self.learners: dict[str, Learner] = {}
        self.loaders: list[Loader] = []
        self._modules = context.modules
        self._tracked: dict[str, Any] = {}
        self._architectures: list[Architecture] = []
        self._finite: list[tuple[str, str]] = []
        self._set_up: dict[str, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._modules or self._tracked)

    def add(self, name: str, thing: Any) -> None:
        if not (isinstance(name, str) and name.isidentifier()) or name in self._modules or name in self._tracked:
            raise ToolkitError(
                f"{name!r} cannot name a learner or tracked object. Give each its own name, of letters, digits and _."
            )
        if isinstance(thing, Learner):
            self.learners[name], thing = thing, thing.model
        if isinstance(thing, nn.Module):
            # Unwrapped, so that a compiled model's weights load into the plain one.
            self._modules[name] = getattr(thing, "_orig_mod", thing)
            self._context.buffers.watch(name, self._modules[name])
        elif isinstance(thing, dict) or (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
            pack(_state_of(thing), name, {})  # what cannot be saved should fail now, not at the first checkpoint
            self._tracked[name] = thing
        else:
            raise ToolkitError(
                f"run.track got {type(thing).__name__} for '{name}'. It takes a dict, or an object with "
                "state_dict and load_state_dict."
            )

    def end_set_up(self) -> None:
        """Note how things stand before any step or restore."""
        self.variables = Variables(self._context, self._registered())
        if self._context.world.rank:
            return
        self._architectures = [Architecture(name, each, name in self.learners) for name, each in self._modules.items()]
        for name, module in self._modules.items():
            tensors = dict(module.named_parameters()) | buffers_of(module)
            self._finite += [(name, key) for key, tensor in tensors.items() if is_finite(tensor)]
        self._set_up = {
            "seed": self._context.job.config["seed"],
            "learners": {name: outline(learner.settings()) for name, learner in self.learners.items()},
            "tracked": {name: outline(_state_of(thing)) for name, thing in self._tracked.items()},
            "buffers": {name: outline(buffers_of(module)) for name, module in self._modules.items()},
            "modes": {name: modes_of(module) for name, module in self._modules.items()},
        }

    def check(self, step: int) -> None:
        """Stop now for what would spoil a later checkpoint."""
        for architecture in self._architectures:
            architecture.check(step)
        self.variables.check()

    def fingerprint(self) -> str | None:
        """Of the weights of the learners and the tracked modules; None if there are none."""
        tracked = [module for name, module in self._modules.items() if name not in self.learners]
        sums = [each.backend.checksums() for each in self.learners.values()] + [
            self._context.checksums(each.parameters()) for each in tracked
        ]
        return hashlib.blake2b(repr(sums).encode(), digest_size=8).hexdigest() if sums else None

    def capture(self, progress: Progress) -> Captured | None:
        """Every rank must call this. Only rank 0 gets the copy."""
        for architecture in self._architectures:
            architecture.check(progress.step)
        learners = {name: learner.state_dict() for name, learner in self.learners.items()}
        with self.whole_weights():
            return None if self._context.world.rank else self._copy(progress, learners)

    @contextmanager
    def whole_weights(self) -> Iterator[None]:
        with ExitStack() as stack:
            for learner in self.learners.values():
                stack.enter_context(learner.backend.whole())
            yield

    def restore(self, folder: Path, total: int, training: bool) -> Progress:
        context = self._context
        structure, tensors = _read(folder, TRAINING_STATE)
        progress = Progress(**structure.pop("progress"))
        state = {part: unpack(content, tensors, context.world.device) for part, content in structure.items()}
        if differing := {*state["modules"], *state["tracked"]} ^ {*self._modules, *self._tracked}:
            raise ToolkitError(
                f"The checkpoint and the experiment differ in what they track: {abbreviate(sorted(differing))}. "
                "Make the same learners and tracked objects before run.steps, in every mode."
            )
        replay = context.job.replay
        has_variables = Checkpoint.in_folder(folder).has_variables and (replay is None or replay.carries_variables)
        found, tensors = _read(folder, LOOP_VARIABLES) if has_variables else ({}, {})
        found["loaders"] = unpack(found.get("loaders", [None] * len(state["loaders"])), tensors, context.world.device)
        earlier = found.get("set_up", {})
        is_changed = context.job.changed or (context.job.extended and context.job.format_version > 1)
        merge = Merge(earlier.get("seed") == context.job.config["seed"], context.notify) if is_changed else None
        put_variables_back = self.variables.find(found.get("variables", []), tensors, is_changed or not training)

        for name, module in self._modules.items():
            weights = safetensors.torch.load_file(folder / f"{name}.safetensors")
            if merge and (outlined := earlier.get("buffers", {}).get(name)):
                weights = merge(name, outlined, buffers_of(module), weights)
            make_room_for_buffers(module, weights, found.get("buffers", {}).get(name, []), context.world.device)
            if not training:
                state["modules"][name]["training"] = _modes(module, state["modules"][name], earlier, name)
            restore_module(name, module, weights, state["modules"][name])
        if training:
            self._restore_training(state, found, merge, extended=total != progress.total)
        else:
            self._restore_what_fits(state, found)
        for name, thing in self._tracked.items():
            saved = state["tracked"][name]
            saved = merge(name, earlier.get("tracked", {}).get(name), _state_of(thing), saved) if merge else saved
            refill(thing, saved) if isinstance(thing, dict) else thing.load_state_dict(saved)
        put_variables_back()
        return progress

    def _restore_training(
        self, state: dict[str, Any], found: dict[str, Any], merge: Merge | None, extended: bool
    ) -> None:
        for name, learner in self.learners.items():
            saved, new = state["learners"][name], learner.settings()
            held = {"groups": saved["optimizer"]["param_groups"][: len(new["groups"])], "schedule": saved["schedule"]}
            # Without the earlier set-up's outline, every difference counts as a new setting.
            earlier = found.get("set_up", {}).get("learners", {}).get(name) or (
                self._context.job.changed and outline(held)
            )
            if merge and earlier and learner.schedule is None:
                merge(f"{name}.optimizer", earlier, new, held)
            is_new = extended or (merge is not None and bool(earlier) and earlier != outline(new))
            learner.load_state_dict(saved, found.get("groups", {}).get(name, []), new_schedule=is_new)
        for loader, saved, notes in zip(self.loaders, state["loaders"], found["loaders"], strict=True):
            loader.load_state_dict(saved, notes)

    def _restore_what_fits(self, state: dict[str, Any], found: dict[str, Any]) -> None:
        """An evaluation may ask the optimizer or a loader, as it did after training. It may also have other ones."""
        for name, learner in self.learners.items():
            with contextlib.suppress(LookupError, TypeError, ValueError):
                learner.load_state_dict(state["learners"][name], found.get("groups", {}).get(name, []), training=False)
        for loader, saved in zip(self.loaders, state["loaders"], strict=False):
            if loader.is_as_in(saved):
                loader.load_state_dict(saved, None)

    def _registered(self) -> Registered:
        learners, data = self.learners.values(), [loader.sources() for loader in self.loaders]
        groups = [group for learner in learners for group in learner.optimizer.param_groups]
        saved = [*groups, *(each for learner in learners for each in (learner.optimizer, learner.schedule))]
        saved += [each for thing in self._tracked.values() for each in _held_by(_state_of(thing))]
        saved += [loader.stream for loader in self.loaders if hasattr(loader, "stream")]
        parts = (part for module in self._modules.values() for part in module.modules())
        slots = {(id(part), key) for part in parts for key in ("training", "_parameters")}
        slots |= {(id(slot.module._buffers), slot.key) for slot in self._context.buffers.slots if slot.is_registered}
        return Registered(
            state=self._modules
            | self._tracked
            | {f"{name}.optimizer": each.optimizer for name, each in self.learners.items()},
            data={f"loader {number}": sources for number, sources in enumerate(data, 1)},
            saved_objects={*map(id, saved), *self._context.model_tensors()},
            saved_slots=slots,
            saved_now=lambda: {id(each) for thing in self._tracked.values() for each in _held_by(_state_of(thing))},
        )

    def _copy(self, progress: Progress, learners: dict[str, Any]) -> Captured:
        files: dict[str, dict[str, Tensor]] = {TRAINING_STATE: {}}
        modules = {}
        for name, module in self._modules.items():
            files[name], modules[name] = split_state(module)
        parts = {
            "learners": learners,
            "modules": modules,
            "tracked": {name: _state_of(thing) for name, thing in self._tracked.items()},
            "loaders": [loader.state_dict() for loader in self.loaders],
        }
        structure = {part: pack(content, part, files[TRAINING_STATE]) for part, content in parts.items()}
        variables, files[LOOP_VARIABLES] = self.variables.capture()
        found = {
            "variables": variables,
            "set_up": self._set_up,
            "groups": {name: learner.group_members() for name, learner in self.learners.items()},
            "buffers": {name: list(buffers_of(module)) for name, module in self._modules.items()},
            "loaders": pack([loader.notes() for loader in self.loaders], "loaders", files[LOOP_VARIABLES]),
        }
        return Captured(
            progress.step,
            {stem: {key: self._staging.copy(each) for key, each in file.items()} for stem, file in files.items()},
            {TRAINING_STATE: {"progress": vars(progress), **structure}, LOOP_VARIABLES: found},
            [(stem, key) for stem, key in self._finite if key in files[stem]],
            self._staging,
            self._secrets.hide,
        )


def _state_of(thing: Any) -> Any:
    return thing if isinstance(thing, dict) else thing.state_dict()


def _held_by(state: Any) -> list[Any]:
    return [state, *state.values()] if isinstance(state, dict) else [state]


def _read(folder: Path, stem: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    structure = map_text(_revealed, json.loads((folder / f"{stem}.json").read_bytes()))
    return structure, safetensors.torch.load_file(folder / f"{stem}.safetensors")


def _revealed(text: str) -> str:
    return os.fsdecode(reveal(os.fsencode(text))) if "<secret:" in text else text


def _modes(module: nn.Module, saved: dict[str, Any], earlier_set_up: dict[str, Any], name: str) -> list[bool]:
    """A set-up that calls model.eval() for an evaluation alone has its way. Modules begin in training mode."""
    first = earlier_set_up.get("modes", {}).get(name) or [True] * len(saved["training"])
    triples = zip(first, modes_of(module), saved["training"], strict=False)
    return [kept if new == old else new for old, new, kept in triples]
