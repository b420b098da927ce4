"""How a checkpoint stores any graph of Python objects, in a few flat tensors.

Each object is a node: a form, which says how it is made, and its parts. A part is a node, a number or a text. So
shared objects stay shared, cycles and depth do no harm, and a million small arrays cost little more than their bytes.
An object that the set-up made is stored as its path. The first node lists the roots.
"""

import sys
import threading
from functools import reduce
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np

# A part's two lowest bits say what the others are: a node's number, a float's, an integer, or a JSON value's number.
NODE, FLOAT, INTEGER, JSON = range(4)
COLUMNS = ("forms", "lengths", "parts")
CONTAINERS: dict[str, Any] = {each.__name__: each for each in (list, tuple, dict, set, frozenset)}
LOCKS: dict[str, Any] = {type(each()).__name__: each for each in (threading.Lock, threading.RLock)}


def spread(causes: list[int], lengths: Any, parts: Any) -> Any:
    """For each node, one of the `causes` that it leads to, or 0. The first node, which holds all, is left out."""
    found = np.zeros(len(lengths), np.int64)
    found[causes] = causes
    owners = np.repeat(np.arange(len(lengths)), lengths)
    is_edge = (parts & 3 == NODE) & (owners > 0)
    owners, children = owners[is_edge], parts[is_edge] >> 2
    while (news := (found[children] > 0) & (found[owners] == 0)).any():
        found[owners[news]] = found[children[news]]
    return found


def look_up(name: str) -> Any:
    module, _, path = name.partition(":")
    return reduce(
        lambda holder, part: getattr(holder, part, None), filter(None, path.split(".")), sys.modules.get(module)
    )


def code_of(thing: Any) -> CodeType | None:
    return thing.f_code if type(thing) is FrameType else thing.__code__ if type(thing) is FunctionType else None
