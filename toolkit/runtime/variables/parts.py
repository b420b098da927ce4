"""What is inside an object, as far as a run looks: the experiment's own objects, containers, and torch's.

It stops at the objects of other libraries, such as files, loggers and progress bars.
"""

import argparse
import contextlib
from collections import deque
from collections.abc import Iterator
from functools import cache, partial
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, cast

from torch import nn
from torch.utils.data import Dataset

from toolkit.runtime.own_code import OwnCode
from toolkit.runtime.variables.frames import read_variables, set_variable

SEQUENCES = (list, tuple, deque)
# A slot that is not there.
ABSENT: Any = object()
# Where a module keeps what reads as its attributes.
MODULE_TABLES = ("_modules", "_parameters", "_buffers")
HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {*MODULE_TABLES, *HOOKS, "training"}


def parts_of(thing: Any, own: OwnCode, any_object: bool = False) -> dict[Any, Any] | None:
    """A copy of the named slots of `thing`, or None if it is not looked into."""
    kind: Any = type(thing)
    if issubclass(kind, dict):
        return dict(dict.items(thing))
    if kind is FrameType:
        return read_variables(thing)
    if kind is FunctionType and own.has_namespace(thing.__globals__):
        return _function_parts(thing)
    if kind is MethodType and any_object and own.has_definition(thing):
        return _used_by(thing)
    if kind is MethodType:
        return {"__self__": thing.__self__, "__func__": thing.__func__}
    if kind is partial:
        return {"func": thing.func, "args": thing.args, "keywords": thing.keywords}
    if kind in (FunctionType, staticmethod, classmethod):
        return {"__wrapped__": getattr(thing, "__wrapped__", None)}
    if issubclass(kind, ModuleType):
        return _public(vars(thing)) if kind is ModuleType and own.has_namespace(vars(thing)) else None
    if issubclass(kind, type):
        return _public(vars(thing)) | {"__bases__": thing.__bases__} if own.has_definition(thing) else None
    if kind.__module__.startswith("toolkit.runtime") or not (any_object or is_plain_class(kind, own)):
        return None
    parts = attributes_of(thing) | {"__class__": kind}
    if issubclass(kind, nn.Module):
        return {name: part for name, part in parts.items() if name not in _MODULE_INTERNALS}
    return parts


@cache
def is_plain_class(kind: type, own: OwnCode) -> bool:
    """Whether its objects are made of their attributes, and may bear on a result."""
    is_torch = issubclass(kind, nn.Module | Dataset) or hasattr(kind, "load_state_dict")
    if kind.__module__.startswith("toolkit.runtime"):
        return False
    return is_torch or kind in (SimpleNamespace, argparse.Namespace) or any(map(own.has_definition, kind.__mro__[:-1]))


def attributes_of(thing: Any) -> dict[str, Any]:
    found = {}
    # Past the class's own __getattr__, which may do anything.
    with contextlib.suppress(AttributeError):
        found = dict(object.__getattribute__(thing, "__dict__"))
    for name in _slot_names(cast(Any, type(thing))):
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(thing, name)
    return found


def put(thing: Any, key: Any, value: Any) -> None:
    """Set one of the slots that `parts_of` lists."""
    if isinstance(thing, MethodType):
        put(thing.__self__, key, value)
    elif isinstance(thing, FrameType):
        if value is not ABSENT:
            set_variable(thing, key, value)
    elif isinstance(thing, FunctionType) and key in thing.__code__.co_freevars:
        if value is not ABSENT:
            (thing.__closure__ or ())[thing.__code__.co_freevars.index(key)].cell_contents = value
    elif isinstance(thing, FunctionType) and key in _global_names(thing.__code__) and key not in vars(thing):
        put(thing.__globals__, key, value)
    elif isinstance(thing, dict):
        thing.pop(key, None) if value is ABSENT else thing.__setitem__(key, value)
    elif value is ABSENT:
        with contextlib.suppress(AttributeError):
            delattr(thing, key)
    else:
        (type if isinstance(thing, type) else object).__setattr__(thing, key, value)


def _function_parts(function: FunctionType) -> dict[str, Any]:
    names = function.__globals__
    parts = {name: names[name] for name in _global_names(function.__code__) if name in names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not set yet
            parts[name] = cell.cell_contents
    return parts | vars(function) | {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}


def _used_by(method: MethodType) -> dict[str, Any]:
    """Only the attributes that it names, or that the methods which it names do: its object may hold the model too."""
    attributes, parts = attributes_of(method.__self__), {"__func__": method.__func__}
    waiting: list[Any] = [method.__func__]
    for function in waiting:
        for name in _global_names(function.__code__) if type(function) is FunctionType else ():
            part = attributes.get(name, getattr(type(method.__self__), name, ABSENT))
            if name not in parts and part is not ABSENT:
                parts[name] = part
                waiting.append(part.fget if isinstance(part, property) else part)
    return parts


def _public(names: Any) -> dict[str, Any]:
    """Methods such as `__call__` count. What torch.compile adds to a module's globals does not."""
    return {
        name: value
        for name, value in names.items()
        if not name.startswith("__") or (name.endswith("__") and callable(value))
    }


@cache
def _global_names(code: CodeType) -> tuple[str, ...]:
    """Attributes' names are among them, which does no harm."""

    def names_in(code: CodeType) -> Iterator[str]:
        yield from (name for name in code.co_names if not name.startswith("__"))
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                yield from names_in(inner)

    return tuple(dict.fromkeys(names_in(code)))


@cache
def _slot_names(kind: type) -> list[str]:
    slotted = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for names in slotted for name, each in names.items() if isinstance(each, MemberDescriptorType)]
