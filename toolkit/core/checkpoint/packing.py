"""Split a state into JSON and named tensors, and join it again. Neither direction uses pickle or runs code."""

import base64
import os
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, repeat
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.core.checkpoint.tensor_files import is_storable
from toolkit.core.device import is_on_gpu
from toolkit.errors import ToolkitError
from toolkit.parallel.shards import Shard

_AS_THEY_ARE = {NoneType, bool, int, float, str}
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_BY_ROW, _BY_COLUMN = ("crow_indices", "col_indices", "values"), ("ccol_indices", "row_indices", "values")
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: _BY_ROW,
    torch.sparse_bsr: _BY_ROW,
    torch.sparse_csc: _BY_COLUMN,
    torch.sparse_bsc: _BY_COLUMN,
}
_LARGE = 2**16

# Given a kind's name and its node: for the kinds that only the variables of format 2 have.
SpecialUnpacking = Callable[[str, dict[str, Any]], Any]


def pack(value: Any, name: str, tensors: dict[str, Any]) -> Any:
    """`value` as JSON. Its tensors go into `tensors`, under paths that start with `name`."""
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufc":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: pack(torch.from_numpy(np.array(value, order="C")), name, tensors)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor) and not is_storable(value):
        return _pack_in_parts(value.detach(), name, tensors)
    if isinstance(value, Tensor | Shard):
        while name in tensors:  # the keys 1 and "1" spell one path
            name += "'"
        tensors[name] = value
        return {"tensor": name, "on_gpu": is_on_gpu(value.values if isinstance(value, Shard) else value)}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, Mapping):
        pairs = [[pack(key, name, tensors), pack(item, f"{name}/{key}", tensors)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if type(value) is list and _AS_THEY_ARE.issuperset(map(type, value)):  # such as a loss for each of a million steps
        return value.copy()
    if isinstance(value, Sequence | set | frozenset):
        items = [pack(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
        if isinstance(value, deque):
            return {"deque": items, "maxlen": value.maxlen}
        return next(({kind: items} for kind, type_ in _COLLECTIONS.items() if isinstance(value, type_)), items)
    raise _refusal(name, type(value).__name__)


def _pack_in_parts(tensor: Tensor, name: str, tensors: dict[str, Any]) -> Any:
    if tensor.layout in _SPARSE_PARTS:
        return {
            "sparse": pack([getattr(tensor, part)() for part in _SPARSE_PARTS[tensor.layout]], name, tensors),
            "layout": str(tensor.layout).removeprefix("torch."),
            "shape": list(tensor.shape),
            "is_coalesced": tensor.is_sparse and tensor.is_coalesced(),
        }
    if type(tensor) is Tensor and tensor.is_complex() and not tensor.is_nested:
        return {"complex": pack(torch.view_as_real(tensor.resolve_conj()), name, tensors)}
    kind = "nested" if tensor.is_nested else "meta" if tensor.is_meta else tensor.dtype
    raise _refusal(name, f"a {kind} {type(tensor).__name__}")


def _refusal(name: str, kind: str) -> ToolkitError:
    return ToolkitError(
        f"'{name}' is {kind}, which a checkpoint cannot hold, since loading one runs no code. "
        "Keep to plain tensors, arrays, numbers, text, and lists and dicts of these."
    )


def unpack(
    packed: Any,
    tensors: dict[str, Tensor],
    device: torch.device,
    special: SpecialUnpacking | None = None,
    lazily: bool = False,
) -> Any:
    """If `lazily`, the large ones among `tensors` are not copied or moved."""

    def copied(node: Any) -> Any:
        return unpack(node, tensors, device)

    def rebuild(node: Any) -> Any:
        if isinstance(node, list):
            return [rebuild(item) for item in node]
        if not isinstance(node, dict):
            return node
        kind, content = next(iter(node.items()))
        match kind:
            case "tensor" if lazily and tensors[content].nbytes >= _LARGE:
                return tensors[content]
            case "tensor":
                # A copy, so that it is aligned as the original was and does not depend on the file.
                return tensors[content].to(device if node["on_gpu"] else "cpu", copy=True)
            case "array" | "scalar":
                return copied(content).numpy()[... if kind == "array" else ()]
            case "complex":
                return torch.view_as_complex(copied(content))
            case "sparse":
                return _sparse(copied(content), node)
            case "bytes":
                return base64.b64decode(content)
            case "dtype":
                return getattr(torch, content)
            case "dict" | "counter":
                pairs = {rebuild(key): rebuild(item) for key, item in content}
                return pairs if kind == "dict" else Counter(pairs)
            case "deque":
                return deque(rebuild(content), node["maxlen"])
        return special(kind, node) if special and kind not in _COLLECTIONS else _COLLECTIONS[kind](rebuild(content))

    return rebuild(packed)


def _sparse(parts: list[Any], node: dict[str, Any]) -> Tensor:
    layout = getattr(torch, node["layout"])
    if layout == torch.sparse_coo:
        indices, values = parts
        return torch.sparse_coo_tensor(
            indices,
            values,
            node["shape"],
            is_coalesced=node["is_coalesced"],
            device=values.device,
            check_invariants=True,
        )
    compressed, plain, values = parts
    return torch.sparse_compressed_tensor(
        compressed, plain, values, node["shape"], layout=layout, device=values.device, check_invariants=True
    )


def map_text(function: Callable[[str], str], packed: Any) -> Any:
    """`packed`, with `function` applied to the text that it holds, also within bytes."""
    if isinstance(packed, dict) and packed.keys() == {"bytes"}:
        content = os.fsencode(function(os.fsdecode(base64.b64decode(packed["bytes"]))))
        return {"bytes": base64.b64encode(content).decode()}
    if isinstance(packed, list):
        return [map_text(function, item) for item in packed]
    if isinstance(packed, dict) and packed.keys() != {"tensor", "on_gpu"}:
        return {kind: map_text(function, content) for kind, content in packed.items()}
    return function(packed) if isinstance(packed, str) else packed


def objects_in(state: Any, name: str) -> dict[str, Any]:
    """The parts of a state that `pack` would refuse, by their paths."""
    if isinstance(state, Mapping | list | tuple):
        parts = state.items() if isinstance(state, Mapping) else enumerate(state)
        return {path: each for key, part in parts for path, each in objects_in(part, f"{name}.{key}").items()}
    return {name: state} if _is_object(state) else {}


def without_objects(state: Any) -> Any:
    """With None in their places."""
    if not objects_in(state, ""):
        return state
    if isinstance(state, Mapping):
        return {key: without_objects(part) for key, part in state.items()}
    return list(map(without_objects, state)) if isinstance(state, list | tuple) else None


def with_objects(saved: Any, live: Any) -> Any:
    """Undo `without_objects`, with those of the `live` state."""
    if saved is None or not objects_in(live, ""):
        return live if saved is None and _is_object(live) else saved
    if isinstance(live, Mapping):
        return {key: with_objects(part, live.get(key)) for key, part in saved.items()}
    return type(live)(map(with_objects, saved, live)) if isinstance(live, list | tuple) else saved


def _is_object(value: Any) -> bool:
    kinds = (*_AS_THEY_ARE, Tensor, np.ndarray, np.generic, torch.dtype, Mapping, Sequence, set, frozenset)
    return not isinstance(value, kinds)


def refill(live: Any, saved: Any) -> Any:
    """`saved`, put into `live` as far as that can hold it, since the experiment may have other names for its parts."""
    if isinstance(live, dict) and isinstance(saved, dict):
        content = {key: refill(live.get(key), value) for key, value in saved.items()}
        live.clear()
        for key, value in content.items():
            live[key] = value
    elif isinstance(live, list | deque) and isinstance(saved, list | deque):
        items = [refill(old, new) for old, new in zip(chain(live, repeat(None)), saved, strict=False)]
        live.clear()
        live.extend(items)
    elif isinstance(live, set) and isinstance(saved, set):
        live.intersection_update(saved)
        live.update(saved)
    elif isinstance(live, Tensor) and live.layout != torch.strided:
        return saved
    elif isinstance(live, Tensor | np.ndarray) and (live.shape, live.dtype) == (
        getattr(saved, "shape", None),
        getattr(saved, "dtype", None),
    ):
        with torch.no_grad():
            live[...] = saved
    else:
        return saved
    return live
