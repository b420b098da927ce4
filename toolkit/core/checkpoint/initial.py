"""`init_from`: give a module the weights that another run has under its name, and say what did not fit."""

import json
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.core.checkpoint.adapters import adapters_in
from toolkit.core.checkpoint.layout import identity
from toolkit.core.checkpoint.packing import unpack
from toolkit.core.checkpoint.pairing import Pairing, quoted
from toolkit.core.checkpoint.saved_module import load_some, modes_of, split_state
from toolkit.core.checkpoint.tensor_files import read_tensors
from toolkit.core.context import Context
from toolkit.core.tensors import as_bytes
from toolkit.errors import ToolkitError, abbreviate
from toolkit.parallel.shards import Shard
from toolkit.record.checkpoints import TRAINING_STATE, Checkpoint
from toolkit.system.pytorch import unsaved_buffers


def load_initial_weights(context: Context, name: str, module: nn.Module) -> None:
    """In every mode and after a resume too, since the set-up may go on to copy the module. All ranks must call it."""
    job = context.job
    if job.initial_weights is None:
        return
    checkpoint = Checkpoint.in_folder(Path(job.initial_weights))
    saved = _modules_in(checkpoint)
    if name not in saved:
        _say(context, [f"init_from has no weights named '{name}', so that module keeps its first values."])
        return
    with context.events.patient():
        weights = set(module.parameters())
        if context.loops_begun:
            _require_a_known_model(context, name, weights)
            return
        sharing = {
            other: each
            for other, each in context.modules.items()
            if other != name and other in saved and not weights.isdisjoint(each.parameters())
        }
        shards = _shards_of(context, nn.ModuleList([module, *sharing.values()]))
        load = _Load(context, name, module, shards, checkpoint)
        load.require_a_matrix()
        if job.format.refuses_doubtful_initial_weights and job.checkpoint is None:  # or it has passed already
            _refuse_a_tie_of_unequal([*(_Load(context, *each, shards, checkpoint) for each in sharing.items()), load])
            load.refuse_computed_weights()
            load.refuse_stale_adapters()
        load.apply(saved[name]["extra"])
    _say(context, load.describe())


def _require_a_known_model(context: Context, name: str, weights: set[nn.Parameter]) -> None:
    """After a loop, that goes on as it is. Any other may be a new fold's, or a copy of one that has trained."""
    if all(weights.isdisjoint(each.parameters()) for each in context.modules.values()):
        raise ToolkitError(
            f"init_from has weights for '{name}', which is made after a run.steps loop and may hold what that has "
            f"learnt. To start it from those weights, call run.track({name}=base) before the first loop, and give each "
            "loop's learner a copy of base and another name."
        )


def require_a_shared_name(context: Context) -> None:
    if context.job.initial_weights is not None:
        saved = _modules_in(Checkpoint.in_folder(Path(context.job.initial_weights)))
        if not saved.keys() & context.modules.keys():
            raise ToolkitError(
                f"init_from loads weights by name. That run has {quoted(saved)}, and this one has "
                f"{quoted(context.modules)}. Give run.learner the name that it had there."
            )


class _Load:
    """What one module is to get from the parent."""

    def __init__(
        self, context: Context, name: str, module: nn.Module, shards: dict[int, Shard], checkpoint: Checkpoint
    ) -> None:
        self._context, self.name, self._module, self._shards = context, name, module, shards
        self._theirs = theirs = read_tensors(checkpoint.tensor_files(name))
        self.ours, self._rest = split_state(module, shards)
        self._shapes = {key: (each.like if isinstance(each, Shard) else each).shape for key, each in self.ours.items()}
        their_shapes = {key: each.shape for key, each in theirs.items()}
        self._pairing = Pairing(name, self._shapes, their_shapes, context.job.format.pairs_adapter_copies)
        self._pairs = pairs = self._pairing.pairs
        self.fitting = {key: theirs[other] for key, other in pairs.items() if their_shapes[other] == self._shapes[key]}

    def require_a_matrix(self) -> None:
        most_axes = max(map(len, self._shapes.values()), default=0)
        if self._shapes and not any(each.dim() >= min(2, most_axes) for each in self.fitting.values()):
            raise ToolkitError(
                "\n".join([f"The weights of init_from do not fit '{self.name}'.", *self.describe()[1:]])
                + "\nBuild the model as that run did, or give it another name so that it keeps its first values."
            )

    def refuse_computed_weights(self) -> None:
        """A layer may compute its `weight` from other tensors, as after weight_norm, pruning or quantizing."""
        if lost := list(self._computed()):
            raise self._too_late(f"it computes {abbreviate(lost, 3)} from tensors that the parent does not have")

    def refuse_stale_adapters(self) -> None:
        if not (adapters := adapters_in(self._module)):
            return
        by_rank = self._context.world.gather("init_from", list(filter(self._would_change, self.fitting)))
        replaced = {key for keys in by_rank for key in keys}
        for adapter in adapters:
            if adapter.is_stale(self.fitting, replaced, self._context.streams):
                raise self._too_late(f"its adapter '{adapter.name}' was made from the weights that they would replace")

    def apply(self, extra: dict[str, Any]) -> None:
        extra = {key: value for key, value in extra.items() if key in self._rest["extra"]}
        load_some(self._module, self.fitting, extra, self._shards, self._context.world.rank)
        if self._context.sharder and self._shards:
            self._context.sharder.refresh()

    def describe(self) -> list[str]:
        ours, theirs, pairs, used = self._shapes, self._theirs, self._pairs, set(self._pairs.values())
        kinds = {
            "Found under other names": [f"{key} was {pairs[key]}" for key in self.fitting if pairs[key] != key],
            "Of another shape, so not loaded": [
                f"{key} was {list(theirs[other].shape)} and is {list(ours[key])}"
                for key, other in pairs.items()
                if key not in self.fitting
            ],
            "New, so not loaded": [key for key in ours if key not in pairs],
            "Only in that run, so not used": [key for key in theirs if key not in used],
        }
        lines = [
            f"  {kind}: {abbreviate(keys, 1 if kind.startswith('Found') else 6)}"
            for kind, keys in kinds.items()
            if keys
        ]
        return [f"init_from loaded {len(self.fitting)} of the {len(ours)} tensors of '{self.name}'.", *lines]

    def _computed(self) -> Iterator[str]:
        new = [key.split(".") for key in self.ours if key not in self._pairs]
        holders = {".".join(parts[:cut]) for parts in new for cut in range(len(parts))}
        for path, part in self._module.named_modules():
            for attribute, key in self._pairing.unused_in(path).items() if path in holders else ():
                found = None if attribute in unsaved_buffers(part) else _look_up(part, attribute)
                if isinstance(found, Tensor) and found.shape == self._theirs[key].shape:
                    yield key

    def _would_change(self, key: str) -> bool:
        now, new = self.ours[key], self.fitting[key]
        if isinstance(now, Shard):
            return not _are_equal(now.values, now.part_of(new, self._context.world.rank).to(now.values))
        return not _are_equal(now, new.to(now))

    def _too_late(self, reason: str) -> ToolkitError:
        return ToolkitError(
            f"The weights of init_from come too late for '{self.name}': {reason}. Load them first: call "
            f"run.track({self.name}=model) on the plain model, then change it, and give its learner another name."
        )


def _refuse_a_tie_of_unequal(loads: list[_Load]) -> None:
    """Tied weights are one tensor, so the value that is loaded last would overwrite the other."""
    first: dict[Hashable, tuple[str, Tensor]] = {}
    for load in loads:
        for key, value in load.fitting.items():
            other, earlier = first.setdefault(identity(load.ours[key]), (f"{load.name}.{key}", value))
            if value is not earlier and value.numel() and not _are_equal(value, earlier):
                raise ToolkitError(
                    f"{other} and {load.name}.{key} are tied in this run, but the run of init_from has other values "
                    "for each. Untie them, as with tie_word_embeddings=False."
                )


def _look_up(part: nn.Module, attribute: str) -> Any:
    """In eval mode, since a spectral norm advances at each read in training."""
    modes = modes_of(part)
    for each in part.modules():
        each.training = False
    with torch.no_grad():
        found = getattr(part, attribute, None)
    for each, mode in zip(part.modules(), modes, strict=True):
        each.training = mode
    return found


def _are_equal(a: Tensor, b: Tensor) -> bool:
    """By their bits, since NaN differs from itself."""
    return torch.equal(as_bytes(a), as_bytes(b))


def _modules_in(checkpoint: Checkpoint) -> dict[str, Any]:
    packed = json.loads((checkpoint.path / f"{TRAINING_STATE}.json").read_bytes())["modules"]
    return dict(unpack(packed, read_tensors(checkpoint.tensor_files(TRAINING_STATE)), torch.device("cpu")))


def _shards_of(context: Context, module: nn.Module) -> dict[int, Shard]:
    if context.sharder is None:
        return {}
    context.sharder.synchronize()
    return context.sharder.shards_of(module.parameters())


def _say(context: Context, lines: list[str]) -> None:
    if context.job.checkpoint is None:
        context.notify("\n".join(lines))
