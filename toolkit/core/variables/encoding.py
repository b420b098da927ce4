"""Take objects apart into the nodes of a stored graph."""

import copyreg
import enum
import json
import logging
import sys
import weakref
import zlib
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from itertools import chain
from types import CellType, CodeType, FrameType, FunctionType, MappingProxyType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from toolkit.core.checkpoint.packing import pack
from toolkit.core.own_code import is_toolkits
from toolkit.core.tensors import as_bytes, lies_within, span_of
from toolkit.core.variables.contents import GLOBAL_GENERATORS, is_dense
from toolkit.core.variables.data_types import is_data_type, is_harmless_type, rebuilds_data
from toolkit.core.variables.graph import (
    COLUMNS,
    CONTAINERS,
    FLOAT,
    INTEGER,
    JSON,
    LOCKS,
    NODE,
    code_of,
    look_up,
    spread,
)
from toolkit.core.variables.parts import attributes_of, kind_of
from toolkit.core.variables.snapshot import MANY, Snapshot
from toolkit.errors import ToolkitError
from toolkit.system.bytecode import variables_set_in_loop
from toolkit.system.pytorch import base_of

_WIDEST = 2**60
# A smaller array shares one tensor of bytes with the others.
_OWN_TENSOR = 2**16
_SINGLETONS = {id(each): name for name, each in GLOBAL_GENERATORS.items()}
_SINGLETONS |= {id(...): "builtins:Ellipsis", id(NoneType): "types:NoneType"}

# A form is its name, and then what all objects of that form share.
Form = tuple[Any, ...]


class ByValue(NamedTuple):
    """The elements of an array, even if it lies in one that the set-up made."""

    elements: Any


class Encoder:
    """Packs `roots`. If some hold an object that cannot be made again, `refused` has it under the root's number."""

    def __init__(
        self,
        roots: list[Any],
        known: Snapshot,
        loops: dict[FrameType, int],
        hide: Callable[[bytes], bytes],
        given: Mapping[str, Any] = MappingProxyType({}),
    ):
        """The decoder will be `given` these objects by name, beside the roots of `known`."""
        self._known, self._own, self._loops, self._hide = known, known.own, loops, hide
        self.tensors: dict[str, Tensor] = {}
        self._things: list[Any] = [roots]
        self._numbers: dict[int, int] = {}
        self._forms: dict[Form, int] = {}
        self._json: dict[tuple[type, Any], int] = {}
        self._singletons: dict[str, dict[int, str]] = {}
        self._given = {id(each): number for number, each in enumerate(given.values())}
        self._paths: dict[int, int] = {}
        self._steps: list[tuple[int, str | int]] = [(-1, name) for name in given]
        self._bytes, self._floats = bytearray(), array("d")
        self._form_numbers, self._lengths, self._parts = array("q"), array("q"), array("q")
        self._unsavable: list[int] = []
        for number, thing in enumerate(self._things):
            if (taken := self._take_apart(thing)) is None:
                self._unsavable.append(number)
            self._add(*taken or (("nothing",), ()))
        self.refused: dict[int, Any] = {}
        if self._unsavable:
            causes = spread(self._unsavable, np.array(self._lengths), np.array(self._parts))
            found = (causes[part >> 2] if part & 3 == NODE else 0 for part in self._parts[: len(roots)])
            self.refused = {place: self._things[cause] for place, cause in enumerate(found) if cause}

    def finish(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        columns = zip(COLUMNS, (self._form_numbers, self._lengths, self._parts), strict=True)
        contents: dict[str, Any] = {name: bytearray(zlib.compress(each, 1)) for name, each in columns}
        contents |= {"floats": self._floats, "bytes": self._bytes}
        for name, content in contents.items():
            self.tensors[name] = torch.from_numpy(np.frombuffer(content, np.uint8))
        values = [value for _, value in self._json]
        return {
            "forms": list(map(list, self._forms)),
            "values": values,
            "paths": list(map(list, self._steps)),
        }, self.tensors

    def _add(self, form: Form, parts: Any) -> None:
        self._form_numbers.append(self._forms.setdefault(form, len(self._forms)))
        self._lengths.append(len(parts))
        add, numbers, things, ids = self._parts.append, self._numbers, self._things, self._known.depths
        for part in parts:
            kind = type(part)
            if kind is float:
                add(len(self._floats) << 2 | FLOAT)
                self._floats.append(part)
            elif kind is int and -_WIDEST < part < _WIDEST and part not in ids:
                add(part << 2 | INTEGER)
            elif kind is str or kind is bool or part is None:
                add(self._json.setdefault((kind, part), len(self._json)) << 2 | JSON)
            else:
                if (number := numbers.setdefault(id(part), len(things))) == len(things):
                    things.append(part)
                add(number << 2)

    def _take_apart(self, thing: Any) -> tuple[Form, Any] | None:
        kind: Any = type(thing)
        if id(thing) in _SINGLETONS:
            return ("global", _SINGLETONS[id(thing)]), ()
        if id(thing) in self._given:
            return ("known",), [self._given[id(thing)]]
        if thing in self._known and (path := self._path_to(thing)) is not None:
            return ("known",), [path]
        if kind is np.ndarray or issubclass(kind, np.generic):
            return self._array(thing, thing.base)
        if kind is ByValue:
            return (self._tensor if isinstance(thing.elements, Tensor) else self._array)(thing.elements, None)
        if kind in CONTAINERS.values():
            return (kind.__name__,), thing if kind is tuple else self._without_handles(thing)
        if kind is int and thing in self._known.depths:  # as in a table of averages by `id(parameter)`
            return ("id",), [self._by_id[thing]]
        if kind in (bytes, int):
            content = self._hide(thing) if kind is bytes else thing.to_bytes(thing.bit_length() // 8 + 1, signed=True)
            self._bytes += content
            return (kind.__name__,), [len(content)]
        if kind is Tensor and not (vars(thing) or (thing.is_leaf and thing.requires_grad)):
            return self._tensor(thing, self._owner_of(thing))
        if is_harmless_type(kind):
            return _stand_in(thing)
        if isinstance(thing, enum.Enum):
            return ("member",), [kind, thing.name] if thing.name in kind.__members__ else [kind, None, thing.value]
        if is_data_type(kind):
            return _reduced(thing)
        if name := _global_name(thing) if kind_of(kind, self._own).native is None else self._singleton_name(thing):
            return ("global", name), ()
        return self._code(thing) or self._instance(thing)

    def _without_handles(self, items: Any) -> Any:
        """The parts of a container. A list of open files or futures comes back without them."""
        is_mapping = isinstance(items, dict)
        if any(map(is_harmless_type, set(map(type, items.values() if is_mapping else items)))):
            pairs = items.items() if is_mapping else enumerate(items)
            kept = {key: each for key, each in pairs if each in self._known or not is_handle(each)}
            items = kept if is_mapping else list(kept.values())
        return [*items, *items.values()] if is_mapping else items

    def _singleton_name(self, thing: Any) -> str | None:
        """Of a library's object that its class's module holds, such as a marker for a missing value."""
        module = type(thing).__module__
        if module not in self._singletons:
            names = getattr(sys.modules.get(module), "__dict__", {})
            is_own = self._own.has_namespace(names)
            self._singletons[module] = {} if is_own else {id(each): f"{module}:{name}" for name, each in names.items()}
        return self._singletons[module].get(id(thing))

    def _path_to(self, thing: Any) -> int | None:
        """Its number among the steps, each of which goes on from an earlier one."""
        way = []
        while thing is not None and id(thing) not in self._paths:
            holder, _, _, step = self._known.place_of(thing)
            if step is None:
                return None
            way.append((thing, step))
            thing = holder
        last = -1 if thing is None else self._paths[id(thing)]
        for each, step in reversed(way):
            self._steps.append((last, step))
            last = self._paths[id(each)] = len(self._steps) - 1
        return last

    def _instance(self, thing: Any) -> tuple[Form, Any] | None:
        kind = kind_of(type(thing), self._own)
        native = kind.native
        if native is None or (thing in self._known and "__hash__" not in vars(type(thing))):
            return None  # a copy of a set's member would be another object
        view = attributes_of if isinstance(thing, torch.nn.Module) else kind.names
        names, items = view(thing) if view else {}, list[Any]()
        if native is Tensor:
            items = [thing.detach().as_subclass(Tensor)]
        elif native is np.ndarray:
            items = [np.asarray(thing)] if kind.has_contents else []
        elif native in (int, float, str, bytes):
            items = [native.__getnewargs__(thing)[0]]
        elif kind.items:
            setting = [thing.maxlen] if native is deque else [thing.default_factory] if native is defaultdict else []
            items = [*setting, *(kind.items(thing) if native is tuple else self._without_handles(kind.items(thing)))]
        if kind.has_contents and native not in (Tensor, np.ndarray):
            return None
        return ("instance", len(names)), [type(thing), *names, *names.values(), *items]

    def _array(self, thing: Any, base: Any) -> tuple[Form, Any] | None:
        if thing.dtype == object:
            return ("objects", *thing.shape), thing.ravel().tolist()
        if thing.dtype.hasobject:
            return (("texts", *thing.shape), thing.ravel().tolist()) if thing.dtype.kind == "T" else None
        dtype = thing.dtype.str if thing.dtype.names is None else repr(thing.dtype.descr)
        if type(base) is type(thing) and base.flags.forc and (base in self._known or id(base) in self._numbers):
            offset = thing.ctypes.data - base.ctypes.data
            return ("array view", dtype), [base, offset, thing.shape, thing.strides]
        order = "F" if thing.flags.f_contiguous and not thing.flags.c_contiguous else "C"
        name = ""
        if thing.nbytes < _OWN_TENSOR:
            self._bytes += thing.tobytes(order)
        else:
            raw = np.require(thing.ravel(order).view(np.uint8), requirements="W")
            self.tensors[name := str(len(self.tensors))] = torch.from_numpy(raw)
        return ("array" if type(thing) is np.ndarray else "scalar", dtype, order, name, *thing.shape), ()

    def _tensor(self, thing: Tensor, base: Any) -> tuple[Form, Any] | None:
        if not is_dense(thing):
            try:
                return ("packed", json.dumps(pack(thing.detach(), str(len(self.tensors)), self.tensors))), ()
            except ToolkitError:
                return None
        if base is not None:
            offset = thing.storage_offset() - base.storage_offset()
            return ("tensor view",), [base, offset, tuple(thing.shape), thing.stride()]
        plain = thing.detach().resolve_conj().resolve_neg()
        # Kernels are chosen by strides, and round differently.
        if span_of(plain) > 4 * plain.numel():
            plain = plain.contiguous()
        raw, name = as_bytes(plain.as_strided((span_of(plain),), (1,))), ""
        if len(raw) < _OWN_TENSOR:
            self._bytes += raw.cpu().numpy().data
        else:
            self.tensors[name := str(len(self.tensors))] = raw
        dtype = str(plain.dtype).removeprefix("torch.")
        return ("tensor", dtype, plain.is_cpu, name, len(raw), *plain.shape, *plain.stride()), ()

    def _owner_of(self, view: Tensor) -> Tensor | None:
        """A view of what the set-up made goes on following it, as the tensors of `model.state_dict()` do."""
        if not is_dense(view):
            return None
        if (base := base_of(view)) is not view and (base in self._known or id(base) in self._numbers):
            is_inside = base.dtype == view.dtype and base.is_contiguous() and lies_within(view, base)
            return base if is_inside and not view.is_conj() and view not in self._known else None
        owner = self._by_memory.get(_memory_of(view))
        return None if owner is view else owner

    @cached_property
    def _by_id(self) -> dict[int, Any]:
        return {id(each): each for group in self._known.groups for each in group}

    @cached_property
    def _by_memory(self) -> dict[object, Tensor]:
        groups = (each for each in self._known.groups if type(each[0]) in (Tensor, torch.nn.Parameter))
        tensors = (each for group in groups for each in group[:MANY] if is_dense(each))
        return {_memory_of(each): each for each in tensors if each.numel()}

    def _code(self, thing: Any) -> tuple[Form, Any] | None:
        kind = type(thing)
        if kind is MappingProxyType:
            return ("proxy",), [dict(thing)]
        if kind is partial:
            return ("partial",), [thing.func, thing.args, thing.keywords]
        if kind is MethodType:
            return ("method",), [thing.__func__, thing.__self__]
        if kind is CellType:
            return ("cell",), [thing.cell_contents] if thing != CellType() else []
        if kind is FunctionType and (home := self._home_of(thing.__code__)):
            outer, way = home
            return ("function", *way), [
                outer,
                thing.__closure__,
                thing.__defaults__,
                thing.__kwdefaults__,
                dict(vars(thing)),
            ]
        return None

    def _home_of(self, code: CodeType) -> tuple[Any, list[int]] | None:
        """The function or frame that defines `code`, and the way through its constants. None if a copy would not do."""
        outermost = code.co_qualname.partition(".<locals>")[0]
        modules = (each for each in sys.modules.copy().values() if type(each) is ModuleType)
        named = (
            look_up(f"{each.__name__}:{outermost}")
            for each in modules
            if vars(each).get("__file__") == code.co_filename
        )
        for home in chain(self._loops, self._known.functions(), named):
            outer = code_of(home)
            for way in _ways_to(code, outer) if outer else ():
                # A copy has cells of its own, so it would not see the loop set a variable that it uses.
                if home in self._loops and variables_set_in_loop(outer, self._loops[home]) & {*code.co_freevars}:
                    return None
                return home, way
        return None


def is_handle(thing: Any) -> bool:
    """A harmless object for which nothing can stand in."""
    is_ours = is_toolkits(type(thing).__module__)
    return is_harmless_type(type(thing)) and not is_ours and _stand_in(thing) is None


def _stand_in(thing: Any) -> tuple[Form, Any] | None:
    if type(thing).__name__ in LOCKS and type(thing).__module__ == "_thread":
        return ("lock", type(thing).__name__), ()
    if isinstance(thing, logging.Logger):
        return ("logger", "" if thing is logging.root else thing.name), ()
    if type(thing) is weakref.ref:
        return ("weak",), [thing()]
    return (("bar",), ()) if isinstance(thing, tqdm) else None


def _reduced(thing: Any) -> tuple[Form, Any] | None:
    if isinstance(thing, ZoneInfo):
        return (("zone",), [thing.key]) if thing.key else None
    try:
        reduced: Any = copyreg.dispatch_table.get(type(thing), lambda each: each.__reduce_ex__(4))(thing)
    except (TypeError, ValueError):
        return None
    if isinstance(reduced, str):
        return ("global", f"{type(thing).__module__.partition('.')[0]}:{reduced}"), ()
    parts: list[Any] = [*reduced, None]
    make, arguments, state = parts[:3]
    is_blank = make is vars(copyreg)["__newobj__"]
    if not rebuilds_data(arguments[0] if is_blank else make):
        return None
    return ("value",), [arguments[0], arguments[1:], state, True] if is_blank else [make, arguments, state, False]


def _ways_to(code: CodeType, outer: CodeType) -> Iterator[list[int]]:
    for place, inner in enumerate(outer.co_consts):
        if inner is code:
            yield [place]
        elif isinstance(inner, CodeType):
            yield from ([place, *way] for way in _ways_to(code, inner))


def _global_name(thing: Any) -> str | None:
    """Under which a module has this very object."""
    if isinstance(thing, ModuleType):
        names = [f"{thing.__name__}:"]
    elif isinstance(thing, torch.dtype | torch.layout | torch.memory_format):
        names = [str(thing).replace(".", ":")]
    elif callable(thing):
        module = getattr(thing, "__module__", "numpy")
        names = [f"{module}:{getattr(thing, each, '?')}" for each in ("__qualname__", "__name__")]
    else:
        return None
    return next((name for name in names if look_up(name) is thing), None)


def _memory_of(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()
