"""`init_from`: give a module the weights that another run has under its name, and say what did not fit."""

import json
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.errors import ToolkitError, abbreviate
from toolkit.record.checkpoints import TRAINING_STATE, Checkpoint
from toolkit.runtime.checkpoint.packing import unpack
from toolkit.runtime.checkpoint.saved_module import load_some, split_state
from toolkit.runtime.checkpoint.tensor_files import read_tensors
from toolkit.runtime.context import Context
from toolkit.runtime.distributed.shards import Shard

# What PEFT and torch.compile put around a layer.
_WRAPPERS = ("base_layer", "_orig_mod")
Name = tuple[str, ...]


def load_initial_weights(context: Context, name: str, module: nn.Module) -> None:
    """In every mode and after a resume too, since the set-up may go on to copy the module. All ranks must call it."""
    if context.job.initial_weights is None:
        return
    checkpoint = Checkpoint.in_folder(Path(context.job.initial_weights))
    saved = _modules_in(checkpoint)
    if name not in saved:
        _say(context, [f"init_from has no weights named '{name}', so that module keeps its first values."])
        return
    with context.events.patient():
        shards = _shards_of(context, module)
        theirs = read_tensors(checkpoint.tensor_files(name))
        ours, rest = split_state(module, shards)
        shapes = {key: (each.like if isinstance(each, Shard) else each).shape for key, each in ours.items()}
        pairs = _pair_names(name, shapes, theirs)
        fitting = {key: theirs[other] for key, other in pairs.items() if theirs[other].shape == shapes[key]}
        report = _describe(name, shapes, theirs, pairs, fitting)
        if shapes and not any(each.dim() >= min(2, max(map(len, shapes.values()))) for each in fitting.values()):
            raise ToolkitError(
                "\n".join([f"The weights of init_from do not fit '{name}'.", *report[1:]])
                + "\nBuild the model as that run did, or give it another name so that it keeps its first values."
            )
        extra = {key: value for key, value in saved[name]["extra"].items() if key in rest["extra"]}
        load_some(module, fitting, extra, shards, context.world.rank)
        if context.sharder and shards:
            context.sharder.refresh()
    _say(context, report)


def require_a_shared_name(context: Context) -> None:
    if context.job.initial_weights is not None:
        saved = _modules_in(Checkpoint.in_folder(Path(context.job.initial_weights)))
        if not saved.keys() & context.modules.keys():
            raise ToolkitError(
                f"init_from loads weights by name. That run has {_quoted(saved)}, and this one has "
                f"{_quoted(context.modules)}. Give run.learner the name that it had there."
            )


def _modules_in(checkpoint: Checkpoint) -> dict[str, Any]:
    packed = json.loads((checkpoint.path / f"{TRAINING_STATE}.json").read_bytes())["modules"]
    return dict(unpack(packed, read_tensors(checkpoint.tensor_files(TRAINING_STATE)), torch.device("cpu")))


def _shards_of(context: Context, module: nn.Module) -> dict[int, Shard]:
    if context.sharder is None:
        return {}
    context.sharder.settle()
    context.world.meet()
    return context.sharder.shards_of(module.parameters())


def _pair_names(module: str, ours: dict[str, torch.Size], theirs: dict[str, Tensor]) -> dict[str, str]:
    """Their name for each of ours. One model may be a part of the other, as an encoder is of a classifier."""
    own, other = _by_parts(ours), _by_parts(theirs)
    sizes: Counter[tuple[Name, Name]] = Counter()
    for name, key in own.items():
        for cut in range(len(name)):
            if name[cut:] in other and theirs[other[name[cut:]]].shape == ours[key]:
                sizes[name[:cut], ()] += ours[key].numel()
    for name, key in other.items():
        for cut in range(1, len(name)):
            if name[cut:] in own and ours[own[name[cut:]]] == theirs[key].shape:
                sizes[(), name[:cut]] += theirs[key].numel()
    most = max(sizes.values(), default=0)
    places = [((), ())] if sizes[(), ()] == most else [place for place, size in sizes.items() if size == most]
    if len(places) > 1:
        raise ToolkitError(
            f"The weights of init_from fit '{module}' in several ways, by the parts "
            f"{_quoted('.'.join(here + there) for here, there in places)}. Give both models the same form, or pass the "
            f"part that is meant to run.track({module}=...), and give the learner another name."
        )
    ((here, there),) = places
    inside = {key: there + name[len(here) :] for name, key in own.items() if name[: len(here)] == here}
    return {key: other[name] for key, name in inside.items() if name in other}


def _by_parts(keys: Iterable[str]) -> dict[Name, str]:
    return {tuple(part for part in key.split(".") if part not in _WRAPPERS): key for key in keys}


def _describe(
    name: str, ours: dict[str, torch.Size], theirs: dict[str, Tensor], pairs: dict[str, str], fitting: Collection[str]
) -> list[str]:
    used = set(pairs.values())
    kinds = {
        "Found under other names": [f"{key} was {pairs[key]}" for key in fitting if pairs[key] != key],
        "Of another shape, so not loaded": [
            f"{key} was {list(theirs[other].shape)} and is {list(ours[key])}"
            for key, other in pairs.items()
            if key not in fitting
        ],
        "New, so not loaded": [key for key in ours if key not in pairs],
        "Only in that run, so not used": [key for key in theirs if key not in used],
    }
    lines = [
        f"  {kind}: {abbreviate(keys, 1 if kind.startswith('Found') else 6)}" for kind, keys in kinds.items() if keys
    ]
    return [f"init_from loaded {len(fitting)} of the {len(ours)} tensors of '{name}'.", *lines]


def _quoted(names: Iterable[str]) -> str:
    return abbreviate(map(repr, names)) or "no module"


def _say(context: Context, lines: list[str]) -> None:
    if context.job.checkpoint is None:
        context.notify("\n".join(lines))
