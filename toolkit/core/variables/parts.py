"""How any object is taken apart: into its names, its items and its native contents. None of its own code runs."""

import contextlib
import struct
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from toolkit.core.own_code import OwnCode
from toolkit.core.tensors import SCALARS
from toolkit.core.variables.contents import has_contents, is_iterator, set_contents
from toolkit.core.variables.data_types import cache, is_data_type, is_harmless_type
from toolkit.system.cpython import read_variables, set_variable
from toolkit.system.pytorch import BUFFERS, FORWARD_HOOKS, PARAMETERS, SUBMODULES

# The three sides of an object. Names are its attributes, or a function's or a module's variables.
NAMES, ITEMS, CONTENTS = "names", "items", "contents"
# A slot that is not there, and the key of a change to all of a side.
ABSENT: Any = object()
WHOLE: Any = object()
ATOMS = frozenset(SCALARS)
SCOPES = (FrameType, FunctionType, ModuleType)
# Where a module keeps what reads as its attributes.
MODULE_TABLES = (SUBMODULES, PARAMETERS, BUFFERS)
_EMPTY_IN_A_MODULE = frozenset(name for name, value in vars(nn.Module()).items() if not value) - {
    *MODULE_TABLES,
    *FORWARD_HOOKS,
}
MAPPINGS, SEQUENCES, SETS = (OrderedDict, defaultdict, dict), (list, deque, tuple), (set, frozenset)
_NATIVE = (*MAPPINGS, *SEQUENCES, *SETS, int, float, str, bytes, np.ndarray, Tensor, SimpleNamespace)
_POINTER = struct.calcsize("P")


@dataclass(frozen=True)
class Kind:
    """The sides that the objects of one type have. With none, they are opaque."""

    names: Callable[[Any], dict[str, Any]] | None = None
    # Gives a dict if `native` is a mapping.
    items: Callable[[Any], Any] | None = None
    has_contents: bool = False
    is_iterator: bool = False
    # The built-in type that holds all but the names, if a new object can be made from its sides.
    native: Any = None


@cache
def kind_of(kind: type, own: OwnCode) -> Kind:
    if names := _names_of_code(kind, own):
        return Kind(names)
    if is_harmless_type(kind) or is_data_type(kind) or issubclass(kind, np.generic):
        return Kind(has_contents=has_contents(kind))
    native = native_of(kind)
    if is_iterator(kind) and not (native and own.has_definition(kind)):
        return Kind(is_iterator=True)
    if native is Tensor:
        return Kind(_names_of_tensor, None, True, native=Tensor) if has_contents(kind) else Kind()
    has_names = kind.__dictoffset__ or _slot_names(kind)
    names = _names_of_module if issubclass(kind, nn.Module) else attributes_of if has_names else None
    return Kind(names, _reader_of_items(kind, native), has_contents(kind), native=native)


@cache
def native_of(kind: type) -> Any:
    """None if its objects hold something that Python cannot see."""
    return next((base for base in kind.__mro__ if base in _NATIVE), object if _is_only_attributes(kind) else None)


def attributes_of(thing: Any) -> dict[str, Any]:
    """The object's own dict, where that is all."""
    try:
        found: dict[str, Any] = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        found = {}
    for name in _slot_names(type(thing)):
        with contextlib.suppress(AttributeError):
            found = found | {name: object.__getattribute__(thing, name)}
    return found if isinstance(found, dict) else {}


def children_of(thing: Any, own: OwnCode) -> dict[str | int, Any]:
    """What lies in `thing`, by the steps that paths use."""
    kind = kind_of(type(thing), own)
    items, names = kind.items(thing) if kind.items else (), kind.names(thing) if kind.names else {}
    found: dict[Any, Any] = dict(enumerate(items))
    if isinstance(items, dict):
        found = {step_to(key, place): item for place, (key, item) in enumerate(items.items())}
    prefix = "." if kind.native in MAPPINGS else ""
    return found | {f"{prefix}{name}": part for name, part in (names | {"__class__": type(thing)}).items()}


def step_to(key: Any, place: int) -> str | int:
    return key if type(key) is str else place


def put(thing: Any, side: str, key: Any, value: Any) -> None:
    """With a number as its key, a list gets `value` as its items from there on."""
    native = native_of(type(thing))
    if side == CONTENTS:
        set_contents(thing, value)
    elif side == NAMES:
        _put_name(thing, key, value)
    elif native is np.ndarray:
        for place, item in enumerate(value):
            thing.flat[place] = item
    elif native is list:
        list.__setitem__(thing, slice(None if key is WHOLE else key, None), value)
    elif key is WHOLE:
        native.clear(thing)
        fill(thing, native, value)
    elif value is ABSENT:
        native.pop(thing, key, None)
    else:
        native.__setitem__(thing, key, value)


def fill(thing: Any, native: Any, items: Any) -> None:
    if native is OrderedDict:  # its `update` would call a subclass's own method
        for key, item in items.items():
            OrderedDict.__setitem__(thing, key, item)
    else:
        (native.extend if native in SEQUENCES else native.update)(thing, items)


def variable_behind(thing: Any, name: str) -> tuple[Any, str]:
    """The cell or the dict that holds a function's or a module's variable. Several functions may share it."""
    if type(thing) is FunctionType:
        if name in thing.__code__.co_freevars:
            return (thing.__closure__ or ())[thing.__code__.co_freevars.index(name)], "cell_contents"
        if name in _global_names(thing.__code__) and name not in vars(thing):
            return thing.__globals__, name
    return vars(thing) if type(thing) is ModuleType else thing, name


def used_by(method: MethodType) -> dict[str, Any]:
    """Only the attributes that it refers to, itself or through other methods: its object may hold the model too."""
    attributes, parts = attributes_of(method.__self__), {"__func__": method.__func__}
    waiting: list[Any] = [method.__func__]
    for function in waiting:
        for name in _global_names(function.__code__) if type(function) is FunctionType else ():
            part = attributes.get(name, getattr(type(method.__self__), name, ABSENT))
            if name not in parts and part is not ABSENT:
                parts[name] = part
                waiting.append(part.fget if isinstance(part, property) else part)
    return parts


def _put_name(thing: Any, name: str, value: Any) -> None:
    holder, name = variable_behind(thing.__self__ if isinstance(thing, MethodType) else thing, name)
    if isinstance(holder, FrameType):
        if value is not ABSENT:
            set_variable(holder, name, value)
    elif type(holder) is dict:
        put(holder, ITEMS, name, value)
    elif isinstance(holder, Tensor) and name in ("grad", "requires_grad"):
        setattr(holder, name, (None if name == "grad" else False) if value is ABSENT else value)
    elif type(holder) not in SCOPES and not isinstance(holder, type) and _is_in_dict(holder, name):
        put(object.__getattribute__(holder, "__dict__"), ITEMS, name, value)
    elif value is ABSENT:
        with contextlib.suppress(AttributeError, ValueError):
            (type if isinstance(holder, type) else object).__delattr__(holder, name)
    else:
        (type if isinstance(holder, type) else object).__setattr__(holder, name, value)


def _is_in_dict(thing: Any, name: str) -> bool:
    return bool(type(thing).__dictoffset__) and name not in _slot_names(type(thing))


def _names_of_code(kind: type, own: OwnCode) -> Callable[[Any], dict[str, Any]] | None:
    """A library's modules, classes and functions are not looked into."""
    if kind is FrameType:
        return read_variables
    if kind is FunctionType:
        return lambda each: _names_of_function(each) if own.has_namespace(each.__globals__) else _wrapped(each)
    if kind in (staticmethod, classmethod):
        return _wrapped
    if kind is MethodType:
        return lambda each: {"__self__": each.__self__, "__func__": each.__func__}
    if kind is partial:
        return lambda each: {"func": each.func, "args": each.args, "keywords": each.keywords}
    if kind is property:
        return lambda each: {"fget": each.fget}
    if issubclass(kind, ModuleType):
        return lambda each: _public(vars(each)) if kind is ModuleType and own.has_namespace(vars(each)) else {}
    if issubclass(kind, type):
        return lambda each: _public(vars(each)) | {"__bases__": each.__bases__} if own.has_definition(each) else {}
    return None


def _reader_of_items(kind: type, native: Any) -> Callable[[Any], Any] | None:
    if native is np.ndarray:
        return lambda each: np.asarray(each).ravel().tolist() if each.dtype == object else ()
    if native is OrderedDict:
        return lambda each: dict(OrderedDict.items(each))
    if native in MAPPINGS:
        return itself if kind is dict else lambda each: dict(dict.items(each))
    if native in SEQUENCES + SETS:
        return itself if kind is native else lambda each: list(native.__iter__(each))
    return None


def itself(thing: Any) -> Any:
    return thing


def _is_only_attributes(kind: type) -> bool:
    """Whether its objects have no room for anything else. Python's own pickling decides it in the same way."""
    pointers = len(_slot_names(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return not kind.__itemsize__ and kind.__basicsize__ <= object.__basicsize__ + _POINTER * pointers


def _names_of_module(module: nn.Module) -> dict[str, Any]:
    """Without torch's many empty tables of hooks."""
    return {name: part for name, part in attributes_of(module).items() if name not in _EMPTY_IN_A_MODULE or part}


def _names_of_tensor(tensor: Tensor) -> dict[str, Any]:
    if not (tensor.requires_grad and tensor.is_leaf):
        return vars(tensor)
    return vars(tensor) | {"requires_grad": True} | ({} if tensor.grad is None else {"grad": tensor.grad})


def _wrapped(function: Any) -> dict[str, Any]:
    return {"__wrapped__": function.__wrapped__} if hasattr(function, "__wrapped__") else {}


def _names_of_function(function: FunctionType) -> dict[str, Any]:
    names = function.__globals__
    parts = {name: names[name] for name in _global_names(function.__code__) if name in names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not set yet
            parts[name] = cell.cell_contents
    if function.__defaults__:
        parts["__defaults__"] = function.__defaults__
    if function.__kwdefaults__:
        parts["__kwdefaults__"] = function.__kwdefaults__
    return parts | vars(function)


def _public(names: Any) -> dict[str, Any]:
    """Methods such as `__call__` count. What Python and torch.compile keep there for themselves does not."""
    return {
        name: value
        for name, value in names.items()
        if not name.startswith("__") or (name.endswith("__") and callable(value))
    }


@cache
def _global_names(code: CodeType) -> tuple[str, ...]:
    """Attributes' names are among them, which only widens the look."""

    def names_in(code: CodeType) -> Iterator[str]:
        yield from (name for name in code.co_names if not name.startswith("__"))
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                yield from names_in(inner)

    return tuple(dict.fromkeys(names_in(code)))


@cache
def _slot_names(kind: Any) -> list[str]:
    slotted = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for names in slotted for name, each in names.items() if isinstance(each, MemberDescriptorType)]
