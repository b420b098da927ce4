"""Read the variables of a checkpoint that 0.2.0 wrote, each of which is a tree of JSON."""

import datetime
import enum
import random
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from types import CellType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.core.checkpoint.packing import unpack
from toolkit.core.variables.contents import has_contents, set_contents
from toolkit.core.variables.decoding import function_in
from toolkit.core.variables.entries import Entry
from toolkit.core.variables.graph import look_up
from toolkit.core.variables.parts import ABSENT, CONTENTS, ITEMS, NAMES, WHOLE

# Made again from their arguments.
_VALUES = (type(Path()), torch.device, range, complex, datetime.timedelta, datetime.datetime, OrderedDict, defaultdict)


def read_entries(
    stored: list[Any], tensors: dict[str, Tensor], child_of: Callable[[Any, str | int], Any], device: torch.device
) -> list[Entry]:
    """As `Decoder.roots` gives them."""
    made: dict[int, Any] = {}

    def at(path: list[Any]) -> Any:
        return reduce(child_of, path, None)

    def decode(packed: Any) -> Any:
        return unpack(packed, tensors, device, special)

    def special(kind: str, node: dict[str, Any]) -> Any:
        match kind:
            case "known":
                return at(node[kind])
            case "view_of":
                return at(node[kind]).detach()
            case "again":
                return made[node[kind]]
            case "global":
                return look_up(node[kind]) or at([node[kind]])
            case "new":
                return made.setdefault(node["number"], decode(node[kind]))
            case "function":
                cells, *defaults = decode(node[kind])
                return function_in(at(node["home"][0]), node["home"][1], tuple(map(CellType, cells)), *defaults)
        return _made(kind, decode(node[kind]), node)

    def entry_of(each: dict[str, Any]) -> Any:
        try:
            key = decode(each["key"]) if "key" in each else WHOLE
            value, holder = decode(each["value"]) if "value" in each else ABSENT, at(each["holder"])
        except LookupError:
            return ABSENT
        if key is WHOLE:
            side = CONTENTS if has_contents(type(holder)) else ITEMS
        else:
            side = ITEMS if isinstance(holder, dict) else NAMES
        return Entry(holder, each["kind"], side, key, value, each.get("was"))

    return list(map(entry_of, stored))


def _made(kind: str, content: Any, node: dict[str, Any]) -> Any:
    match kind:
        case "weights":
            return (nn.Parameter(content) if node["is_parameter"] else content).requires_grad_(node["trains"])
        case "value" if content[0] in _VALUES or issubclass(content[0], enum.Enum):
            return content[0](*content[1:])
        case "named":
            return tuple.__new__(content[0], content[1:])
        case "generator":
            return _generator(*content)
        case "partial":
            return partial(content[0], *content[1], **content[2])
        case "method":
            return MethodType(*content)
        case "object":
            made = object.__new__(content[0])
            for name, value in content[1].items():
                object.__setattr__(made, name, value)
            return made
    raise LookupError(kind)


def _generator(kind: type, state: Any, device: str) -> Any:
    made: Any
    if kind is np.random.Generator:
        bits = {each.__name__: each for each in np.random.BitGenerator.__subclasses__()}
        made = np.random.Generator(bits[state["bit_generator"]]())
    elif kind is torch.Generator:
        made = torch.Generator(device.partition(":")[0])
    else:
        made = random.Random() if kind is random.Random else np.random.RandomState()
    set_contents(made, state)
    return made
