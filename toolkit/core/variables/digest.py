"""Compare values across calls and processes, where their identities mean nothing."""

import datetime
from collections.abc import Container
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from toolkit.core.own_code import OwnCode
from toolkit.core.tensors import as_bytes
from toolkit.core.variables.contents import is_dense, mark_of
from toolkit.core.variables.parts import ATOMS, SETS, kind_of

# What a clock's readings usually become.
TIMES = (float, datetime.date, datetime.timedelta)
# Of a long container both ends are read, since that is where it grows.
_AT_EACH_END, _MOST_OBJECTS, _DEEPEST = 64, 5_000, 12


def digest(
    value: Any, own: OwnCode, without: tuple[type, ...] = (), known: Container[Any] = (), anywhere: bool = False
) -> int:
    """Values of the types `without` do not count, and nor does what a `known` object holds.

    With `anywhere`, equal values have one digest on any device and with any versions of the libraries.
    """
    room, mark = _MOST_OBJECTS, _mark_anywhere if anywhere else mark_of

    def counts(part: Any) -> bool:
        return not issubclass(part.dtype.type if type(part) is np.ndarray else type(part), without)

    def outline(thing: Any, depth: int) -> object:
        nonlocal room
        room -= 1
        if type(thing) in ATOMS:
            return thing
        if room < 0 or depth > _DEEPEST or thing in known:
            return None
        if isinstance(thing, np.generic):
            return thing.tobytes()
        kind = kind_of(type(thing), own)
        items = kind.items(thing) if kind.items else ()
        parts = list(items.values() if isinstance(items, dict) else items)
        if any(issubclass(each, without) for each in set(map(type, parts))):
            parts = [each for each in parts if not isinstance(each, without)]
        ends = parts[:_AT_EACH_END] + parts[_AT_EACH_END:][-_AT_EACH_END:]
        if kind.native in SETS:  # its order differs between processes
            ends = []
        names = sorted(kind.names(thing).items()) if kind.names and kind.native else ()
        inner = [outline(each, depth + 1) for each in (*ends, *(part for _, part in names)) if counts(each)]
        return mark(thing) if kind.has_contents else None, len(parts), inner

    return xxhash.xxh3_64_intdigest(repr(outline(value, 0) if counts(value) else None).encode(errors="replace"))


def _mark_anywhere(thing: Any) -> object:
    """Of the elements alone. Other native contents are known by their pickles, which change between versions."""
    if isinstance(thing, Tensor) and is_dense(thing):
        elements = as_bytes(thing.as_subclass(Tensor)).cpu().numpy()
    elif isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
        elements = np.ascontiguousarray(thing).reshape(-1).view(np.uint8)
    else:
        return None
    return tuple(thing.shape), str(thing.dtype), xxhash.xxh3_64_intdigest(elements.data)
