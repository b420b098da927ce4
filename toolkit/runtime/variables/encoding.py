"""Pack a variable's new value, which may refer to what the set-up made, and may be an object of the experiment's."""

import datetime
import enum
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial, reduce
from pathlib import Path
from types import CellType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.runtime.checkpoint.packing import pack, unpack
from toolkit.runtime.checkpoint.tensor_files import is_storable_dtype
from toolkit.runtime.own_code import OwnCode
from toolkit.runtime.variables.contents import (
    GENERATORS,
    bytes_of,
    contents_of,
    has_contents,
    is_iterator,
    set_contents,
)
from toolkit.runtime.variables.frames import variables_set_in_loop
from toolkit.runtime.variables.parts import attributes_of, is_plain_class
from toolkit.runtime.variables.watch import Seen, Watch

_PACKED_AS_IS = (dict, Counter, list, tuple, torch.Size, set, frozenset, deque, bytes, torch.dtype)
# Made again from their arguments.
_VALUES: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    type(Path()): lambda value: (str(value),),
    torch.device: lambda value: (str(value),),
    range: lambda value: (value.start, value.stop, value.step),
    complex: lambda value: (value.real, value.imag),
    datetime.timedelta: lambda value: (value.days, value.seconds, value.microseconds),
    datetime.datetime: lambda value: (*value.timetuple()[:6], value.microsecond),
    OrderedDict: lambda value: (dict(value),),
    defaultdict: lambda value: (value.default_factory, dict(value)),
}


class CannotCarry(Exception):
    """`matters` is false for the likes of a file or a figure, which are no part of a result."""

    def __init__(self, value: Any, matters: bool) -> None:
        self.kind, self.matters = type(value).__name__, matters


class Encoder:
    """An object that two variables share is packed once, so that they share it after a resume too."""

    def __init__(self, watch: Watch, own: OwnCode, loops: dict[FrameType, int]) -> None:
        self._watch, self._own, self._loops = watch, own, loops
        self.tensors: dict[str, Tensor] = {}
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._open: set[int] = set()
        self._whole = True
        self._room = float("inf")

    @contextmanager
    def all_or_nothing(self, most_bytes: float) -> Iterator[None]:
        """If a value cannot be carried, none of those that were packed in the block is kept."""
        tensors, numbers, self._room = len(self.tensors), len(self._numbers), most_bytes
        try:
            yield
        except CannotCarry:
            for table, length in ((self.tensors, tensors), (self._numbers, numbers)):
                while len(table) > length:
                    table.popitem()
            raise

    def encode(self, value: Any, whole: bool) -> Any:
        """Unless the value must be `whole`, an item in it that does not matter and cannot be packed becomes None."""
        self._whole, self._open = whole, set()
        try:
            return self._pack(value)
        except RecursionError:
            raise CannotCarry(value, matters=False) from None

    def encode_contents(self, tensor: Tensor) -> Any:
        """The elements of a tensor that the set-up made, where `encode` would only refer to it."""
        if not is_storable_dtype(tensor.dtype):
            raise CannotCarry(tensor, matters=True)
        return pack(tensor, str(len(self.tensors)), self.tensors)

    def _pack(self, value: Any) -> Any:
        return pack(value, str(len(self.tensors)), self.tensors, self._special)

    def _special(self, value: Any, as_usual: Callable[[Any], Any]) -> Any:
        if seen := self._watch.seen.get(id(value)):
            return {"known": path_of(seen)}
        if id(value) in self._open:
            raise CannotCarry(value, matters=True)
        if id(value) in self._numbers:
            return {"again": self._numbers[id(value)][0]}
        self._room -= bytes_of(value) + 100
        if self._room < 0:
            raise CannotCarry(value, matters=False)
        self._open.add(id(value))
        try:
            content = self._new(value, as_usual)
            # A list of handles or futures is better left as the set-up made it, than filled with None.
            if type(value) is list and content.count(None) == len(value) > sum(each is None for each in value):
                raise CannotCarry(value, matters=False)
        except CannotCarry as error:
            if error.matters or self._whole or len(self._open) == 1 or self._room < 0:
                raise
            return None
        finally:
            self._open.discard(id(value))
        self._numbers[id(value)] = (len(self._numbers), value)
        return {"new": content, "number": len(self._numbers) - 1}

    def _new(self, value: Any, as_usual: Callable[[Any], Any]) -> Any:
        kind: Any = type(value)
        if kind is np.memmap:
            raise CannotCarry(value, matters=False)
        if kind in _PACKED_AS_IS or (isinstance(value, np.ndarray | np.generic) and is_storable_dtype(value.dtype)):
            return as_usual(value)
        if kind in (Tensor, nn.Parameter) and has_contents(value) and is_storable_dtype(value.dtype):
            if seen := self._by_memory.get(_memory_of(value)):
                return {"view_of": path_of(seen)}
            trains = value.requires_grad and value.is_leaf
            return {"weights": as_usual(value), "trains": trains, "is_parameter": kind is nn.Parameter}
        if kind in _VALUES or isinstance(value, enum.Enum):
            arguments = _VALUES[kind](value) if kind in _VALUES else (value.value,)
            return {"value": self._pack([kind, *arguments])}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {"named": self._pack([kind, *value])}
        if kind in GENERATORS:
            return {"generator": self._pack([kind, contents_of(value), str(getattr(value, "device", ""))])}
        if kind is partial:
            return {"partial": self._pack([value.func, value.args, value.keywords])}
        if kind is MethodType:
            return {"method": self._pack_whole(value, [value.__func__, value.__self__])}
        if callable(value) and _look_up(name := _global_name(value)) is value:
            return {"global": name}
        if kind is FunctionType and (home := self._home_of(value.__code__)):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return {"function": self._pack([cells, value.__defaults__, value.__kwdefaults__]), "home": home}
        if is_plain_class(kind, self._own) and kind.__new__ is object.__new__:
            return {"object": self._pack_whole(value, [kind, attributes_of(value)])}
        raise CannotCarry(value, matters=kind is FunctionType or is_iterator(value) or is_plain_class(kind, self._own))

    def _pack_whole(self, value: Any, parts: Any) -> Any:
        whole, self._whole = self._whole, True
        try:
            return self._pack(parts)
        except CannotCarry:
            raise CannotCarry(value, matters=self._room >= 0) from None
        finally:
            self._whole = whole

    def _home_of(self, code: CodeType) -> list[Any] | None:
        """The function that defines `code`, and the way through its constants. None if a copy would not do."""
        for seen in self._watch.seen.values():
            outer = _code_of(seen.thing)
            for way in _ways_to(code, outer) if outer else ():
                is_running = type(seen.thing) is FrameType
                # A copy has cells of its own, so it would not see the loop set a variable that it uses.
                if is_running and variables_set_in_loop(outer, self._loops[seen.thing]) & {*code.co_freevars}:
                    return None
                return [path_of(seen), way]
        return None

    @cached_property
    def _by_memory(self) -> dict[object, Seen]:
        """`model.state_dict()` gives new tensors that go on following the weights."""
        known = (seen for seen in self._watch.seen.values() if type(seen.thing) in (Tensor, nn.Parameter))
        return {_memory_of(seen.thing): seen for seen in known if has_contents(seen.thing) and seen.thing.numel()}


class Decoder:
    """Raises LookupError for a value that refers to something which this process lacks."""

    def __init__(self, find: Callable[[list[Any]], Any], tensors: dict[str, Tensor], device: torch.device) -> None:
        self._find, self._tensors, self._device = find, tensors, device
        self._made: dict[int, Any] = {}

    def decode(self, packed: Any) -> Any:
        return unpack(packed, self._tensors, self._device, self._special)

    def _special(self, kind: str, node: dict[str, Any]) -> Any:
        match kind:
            case "known":
                return self._find(node[kind])
            case "view_of":
                return self._find(node[kind]).detach()
            case "again":
                return self._made[node[kind]]
            case "global":
                return _look_up(node[kind]) or self._find([node[kind]])
        content = self.decode(node[kind])
        match kind:
            case "new":
                return self._made.setdefault(node["number"], content)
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
            case "function":
                return _function(self._find(node["home"][0]), node["home"][1], *content)
            case "object":
                made = object.__new__(content[0])
                for name, value in content[1].items():
                    object.__setattr__(made, name, value)
                return made
        raise LookupError(kind)


def path_of(seen: Seen) -> list[Any]:
    return [each.step for each in seen.lineage()]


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


def _function(home: Any, way: list[int], cells: list[Any], defaults: Any, keyword_defaults: Any) -> FunctionType:
    code: Any = reduce(lambda outer, place: outer.co_consts[place], way, _code_of(home))
    if not isinstance(code, CodeType) or len(code.co_freevars) != len(cells):
        raise LookupError(way)
    names = home.f_globals if type(home) is FrameType else home.__globals__
    made = FunctionType(code, names, None, defaults, tuple(map(CellType, cells)))
    made.__kwdefaults__ = keyword_defaults
    return made


def _code_of(thing: Any) -> CodeType | None:
    return thing.f_code if type(thing) is FrameType else thing.__code__ if type(thing) is FunctionType else None


def _ways_to(code: CodeType, outer: CodeType) -> Iterator[list[int]]:
    for place, inner in enumerate(outer.co_consts):
        if inner is code:
            yield [place]
        elif isinstance(inner, CodeType):
            yield from ([place, *way] for way in _ways_to(code, inner))


def _global_name(value: Any) -> str:
    return f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '')}"


def _look_up(name: str) -> Any:
    """Among the modules that are loaded already: a checkpoint imports nothing."""
    module, _, path = name.partition(":")
    return reduce(lambda holder, part: getattr(holder, part, None), path.split("."), sys.modules.get(module))


def _memory_of(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
