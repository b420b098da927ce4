"""Everything that a checkpoint holds: capture it, write it, and put it back."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from toolkit.errors import ToolkitError, abbreviate
from toolkit.record.checkpoints import TENSOR_DIGESTS
from toolkit.runtime.context import Context
from toolkit.runtime.learner import Learner
from toolkit.runtime.loader import Loader
from toolkit.runtime.packing import pack, refill, unpack
from toolkit.runtime.staging import Staging
from toolkit.runtime.tensors import checksums, tensor_digest

# No learner can take this name: theirs are identifiers.
_REST = "training-state"


@dataclass(frozen=True)
class Progress:
    step: int
    total: int
    # The experiment left its loop by `break`, so a resume has no step to run.
    left_early: bool = False


@dataclass(frozen=True)
class Captured:
    """A copy of the state, which later steps cannot change. `files` maps a file's stem to its tensors."""

    files: dict[str, dict[str, Tensor]]
    structure: Any
    # Each parameter's file and name.
    parameters: list[tuple[str, str]]
    staging: Staging

    def write(self, folder: Path) -> str:
        """Can be done once. Returns the digest: one SHA-256 over every tensor's name and SHA-256."""
        self._refuse_nan()
        digests: dict[str, str] = {}
        for stem, tensors in self.files.items():
            path = folder / f"{stem}.safetensors"
            safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
            path.chmod(folder.stat().st_mode & 0o666)  # safetensors leaves its files private, whatever the umask
            prefix = "" if stem == _REST else f"{stem}/"
            digests |= {prefix + name: tensor_digest(tensor) for name, tensor in tensors.items()}
        self.staging.release()
        (folder / f"{_REST}.json").write_text(json.dumps(self.structure))
        listing = json.dumps(digests, sort_keys=True, indent=0)
        (folder / TENSOR_DIGESTS).write_text(listing)
        return hashlib.sha256(listing.encode()).hexdigest()

    def _refuse_nan(self) -> None:
        for stem, key in self.parameters:
            if torch.isnan(self.files[stem][key]).any():
                raise ToolkitError(
                    f"'{stem}.{key}' holds NaN after step {self.structure['progress']['step']}. The run stopped and "
                    "its checkpoints are untouched. Look for an operation with an infinite gradient, such as sqrt at 0."
                )


class RunState:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._staging = Staging()
        self.learners: dict[str, Learner] = {}
        self.loaders: list[Loader] = []
        self._modules: dict[str, nn.Module] = {}
        self._tracked: dict[str, Any] = {}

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
            self._context.buffers.watch(thing)
        elif isinstance(thing, dict) or (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
            pack(_state_of(thing), name, {})  # what cannot be saved should fail now, not at the first checkpoint
            self._tracked[name] = thing
        else:
            raise ToolkitError(
                f"run.track got {type(thing).__name__} for '{name}'. It takes a dict, or an object with "
                "state_dict and load_state_dict."
            )

    def fingerprint(self) -> str | None:
        """Of the weights of the learners and the tracked modules; None if there are none."""
        tracked = [module for name, module in self._modules.items() if name not in self.learners]
        sums = [each.backend.checksums() for each in self.learners.values()] + [
            checksums(each.parameters()) for each in tracked
        ]
        return hashlib.blake2b(repr(sums).encode(), digest_size=8).hexdigest() if sums else None

    def capture(self, progress: Progress) -> Captured | None:
        """Every rank must call this. Only rank 0 gets the copy."""
        learners = {name: learner.state_dict() for name, learner in self.learners.items()}
        with self.whole_weights():
            return None if self._context.world.rank else self._copy(progress, learners)

    @contextmanager
    def whole_weights(self) -> Iterator[None]:
        with ExitStack() as stack:
            for learner in self.learners.values():
                stack.enter_context(learner.backend.whole())
            yield

    def _copy(self, progress: Progress, learners: dict[str, Any]) -> Captured:
        files: dict[str, dict[str, Tensor]] = {_REST: {}}
        modules, parameters = {}, []
        for name, module in self._modules.items():
            entries = module.state_dict()
            files[name] = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
            parameters += [(name, key) for key, _ in module.named_parameters() if key in files[name]]
            modules[name] = {
                "extra": {key: value for key, value in entries.items() if key not in files[name]},
                "training": [each.training for each in module.modules()],
                "requires_grad": [each.requires_grad for each in module.parameters()],
            }
        parts = {
            "learners": learners,
            "modules": modules,
            "tracked": {name: _state_of(thing) for name, thing in self._tracked.items()},
            "loaders": [loader.state_dict() for loader in self.loaders],
        }
        structure = {part: pack(content, part, files[_REST]) for part, content in parts.items()}
        copies = {
            stem: {key: self._staging.copy(each) for key, each in tensors.items()} for stem, tensors in files.items()
        }
        return Captured(copies, {"progress": vars(progress), **structure}, parameters, self._staging)

    def restore(self, folder: Path, total: int, training: bool) -> Progress:
        """Unless `training` goes on, optimizers and loaders are left as they are: evaluation may use other data."""
        structure = json.loads((folder / f"{_REST}.json").read_bytes())
        progress = Progress(**structure.pop("progress"))
        tensors = safetensors.torch.load_file(folder / f"{_REST}.safetensors")
        parts = ("modules", "tracked", "learners", "loaders") if training else ("modules", "tracked")
        state = {part: unpack(structure[part], tensors, self._context.world.device) for part in parts}
        saved = {*state["modules"], *state["tracked"]}
        if differing := saved ^ {*self._modules, *self._tracked}:
            raise ToolkitError(
                f"The checkpoint and the experiment differ in what they track: {abbreviate(sorted(differing))}. "
                "Make the same learners and tracked objects before run.steps, in every mode."
            )
        for name, module in self._modules.items():
            _restore_module(
                name, module, safetensors.torch.load_file(folder / f"{name}.safetensors"), state["modules"][name]
            )
        if training:
            for name, learner in self.learners.items():
                learner.load_state_dict(state["learners"][name], extended=total != progress.total)
            for loader, loader_state in zip(self.loaders, state["loaders"], strict=True):
                loader.load_state_dict(loader_state)
        for name, thing in self._tracked.items():
            if isinstance(thing, dict):
                refill(thing, state["tracked"][name])
            else:
                thing.load_state_dict(state["tracked"][name])
        return progress


def _state_of(thing: Any) -> Any:
    return thing if isinstance(thing, dict) else thing.state_dict()


def _restore_module(name: str, module: nn.Module, weights: dict[str, Tensor], state: dict[str, Any]) -> None:
    # Filled in place, since layers read their format versions from the dict's `_metadata`.
    entries = module.state_dict()
    entries.clear()
    entries.update(weights | state["extra"])
    try:
        module.load_state_dict(entries)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()
        raise ToolkitError(f"The checkpoint does not fit the model '{name}': {detail} Undo that change.") from None
    for part, training in zip(module.modules(), state["training"], strict=False):
        part.training = training
    for parameter, requires_grad in zip(module.parameters(), state["requires_grad"], strict=False):
        parameter.requires_grad_(requires_grad)
