"""A learner's model or a tracked module, as a checkpoint holds it."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.core.checkpoint.layout import Source
from toolkit.core.checkpoint.tensor_files import is_storable
from toolkit.core.tensors import inner_tensors
from toolkit.core.update.buffers import persistent_buffers
from toolkit.errors import ToolkitError
from toolkit.parallel.shards import Shard
from toolkit.system.pytorch import buffer_table


def split_state(module: nn.Module, shards: dict[int, Shard]) -> tuple[dict[str, Source], dict[str, Any]]:
    """The tensors of its own file, and the rest."""
    weights: dict[str, Source] = {}
    extra = {}
    for key, value in _entries(module, shards).items():
        if id(value) in shards:
            weights[key] = shards[id(value)]
        elif isinstance(value, Tensor) and all(map(is_storable, (inner := inner_tensors(key, value)).values())):
            weights |= inner
        else:
            extra[key] = value
    return weights, {
        "extra": extra,
        "training": modes_of(module),
        "requires_grad": [each.requires_grad for each in module.parameters()],
    }


def transformers_config(module: nn.Module | None) -> Any:
    """The JSON that `from_pretrained` needs beside the weights, if this is a model that it can load."""
    config: Any = getattr(module, "config", None)
    if any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__):
        with suppress(TypeError):  # the experiment has put an object in it
            return json.loads(config.to_json_string())
    return None


def modes_of(module: nn.Module) -> list[bool]:
    return [each.training for each in module.modules()]


def buffers_of(module: nn.Module) -> dict[str, Tensor]:
    parts = module.named_modules()
    found = {
        f"{path}.{key}".lstrip("."): buffer_table(part)[key] for path, part in parts for key in persistent_buffers(part)
    }
    return {name: buffer for name, buffer in found.items() if buffer is not None}


def make_room_for_buffers(module: nn.Module, weights: dict[str, Tensor], names: list[str], device: Any) -> None:
    """The loop may have added a buffer, or filled or grown one."""
    present, parts = buffers_of(module), dict(module.named_modules())
    for name in names:
        path, _, key = name.rpartition(".")
        if name in weights and path in parts and (name not in present or present[name].shape != weights[name].shape):
            buffer_table(parts[path])[key] = torch.empty_like(weights[name], device=device)


def restore_module(
    name: str, module: nn.Module, weights: dict[str, Tensor], state: dict[str, Any], shards: dict[int, Shard], rank: int
) -> None:
    # Filled in place, since layers read their format versions from the dict's `_metadata`.
    entries = _entries(module, shards)
    for key, live in entries.items():
        if id(live) not in shards and isinstance(live, Tensor) and inner_tensors(key, live).keys() <= weights.keys():
            weights[key] = _wrapped_like(live, key, weights)
    entries.clear()
    entries.update(weights | state["extra"])
    try:
        with _copying_into_shards(module, shards, rank):
            module.load_state_dict(entries)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()
        raise ToolkitError(f"The checkpoint does not fit the model '{name}': {detail} Undo that change.") from None
    for part, training in zip(module.modules(), state["training"], strict=False):
        part.training = training
    for parameter, requires_grad in zip(module.parameters(), state["requires_grad"], strict=False):
        if parameter.requires_grad != requires_grad:
            parameter.requires_grad_(requires_grad)


def load_some(
    module: nn.Module, weights: dict[str, Tensor], extra: dict[str, Any], shards: dict[int, Shard], rank: int
) -> None:
    """Each of `weights` has the name and shape of one in the module. The others stay as they are."""
    entries, left = _entries(module, shards), dict(weights)
    for key, live in list(entries.items()):
        if id(live) in shards and key in left:
            entries[key] = left[key]
        elif id(live) in shards:
            del entries[key]
        elif isinstance(live, Tensor) and inner_tensors(key, live).keys() <= left.keys():
            entries[key] = _wrapped_like(live, key, left)
    entries.update(extra)
    with _copying_into_shards(module, shards, rank):
        module.load_state_dict(entries, strict=False)


def _entries(module: nn.Module, shards: dict[int, Shard]) -> dict[str, Any]:
    """Detaching a sharded weight would gather it. A module's own `state_dict` need not take the option otherwise."""
    is_sharded = any(id(each) in shards for each in module.parameters())
    with torch.no_grad():
        return module.state_dict(keep_vars=True) if is_sharded else module.state_dict()


def _wrapped_like(live: Any, name: str, weights: dict[str, Tensor]) -> Tensor:
    """Takes the tensors that `inner_tensors` gave out of `weights`."""
    if not hasattr(live, "__tensor_flatten__"):
        return weights.pop(name)
    keys, settings = live.__tensor_flatten__()
    inner = {key: _wrapped_like(getattr(live, key), f"{name}.{key}", weights).to(live.device) for key in keys}
    wrapped: Tensor = type(live).__tensor_unflatten__(inner, settings, live.shape, live.stride())
    return wrapped


@contextmanager
def _copying_into_shards(module: nn.Module, shards: dict[int, Shard], rank: int) -> Iterator[None]:
    """`load_state_dict` goes on checking names and shapes and running hooks, and only its last copy is replaced."""

    def copy_into(shard: Shard) -> Callable[[Tensor], Tensor]:
        return lambda stored: shard.values.copy_(shard.part_of(stored, rank))

    sharded = [each for each in module.parameters() if id(each) in shards]
    for parameter in sharded:
        vars(parameter)["copy_"] = copy_into(shards[id(parameter)])
    try:
        yield
    finally:
        for parameter in sharded:
            del vars(parameter)["copy_"]
