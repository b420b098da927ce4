"""Make the objects of a stored graph again. Of their code, only that of the listed data types runs."""

import ast
import contextlib
import enum
import importlib
import json
import logging
import sys
import weakref
import zlib
from array import array
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial, reduce
from itertools import accumulate
from types import CellType, FrameType, FunctionType, MappingProxyType, MethodType
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from toolkit.core.checkpoint.packing import unpack
from toolkit.core.variables.data_types import holds_data_types, rebuilds_data
from toolkit.core.variables.graph import COLUMNS, CONTAINERS, FLOAT, INTEGER, LOCKS, NODE, code_of, look_up, spread
from toolkit.core.variables.parts import ABSENT, ITEMS, MAPPINGS, NAMES, WHOLE, fill, native_of, put
from toolkit.errors import ToolkitError
from toolkit.system.pytorch import as_instance_of

_IMMUTABLE = (tuple, frozenset, int, float, str, bytes)


class _Waiting(Exception):
    """A part has not been made yet."""


class Decoder:
    """`child_of(holder, step)` follows a path, whose first holder is None. It raises LookupError where that ends."""

    def __init__(
        self,
        packed: dict[str, Any],
        tensors: dict[str, Tensor],
        child_of: Callable[[Any, str | int], Any],
        device: torch.device,
        reveal: Callable[[bytes], bytes],
    ) -> None:
        self._tensors, self._device, self._reveal = tensors, device, reveal
        columns = (array("q", zlib.decompress(tensors[name].numpy().data)) for name in COLUMNS)
        form_numbers, self._lengths, self._parts = columns
        self._forms = [packed["forms"][number] for number in form_numbers]
        self._starts = array("q", accumulate(self._lengths, initial=0))
        self._floats, self._values = array("d", tensors["floats"].numpy().tobytes()), packed["values"]
        self._bytes, self._read = tensors["bytes"].numpy(), 0
        self._known: list[Any] = []
        for before, step in packed["paths"]:
            holder = self._known[before] if before >= 0 else None
            try:
                self._known.append(_Waiting if holder is _Waiting else child_of(holder, step))
            except LookupError:
                self._known.append(_Waiting)
        self._made: list[Any] = [_Waiting] * len(self._forms)

    def roots(self) -> list[Any]:
        """With ABSENT for one that refers to something which this process lacks."""
        missing = []
        for number, form in enumerate(self._forms):
            try:
                self._made[number] = self._leaf(number, *form)
            except LookupError:
                missing.append(number)
        lost = spread(missing, np.array(self._lengths), np.array(self._parts)).tolist() if missing else None
        unfinished = [
            number for number, made in enumerate(self._made) if made is _Waiting and not (lost and lost[number])
        ]
        for number in unfinished:
            self._made[number] = self._shell(number, *self._forms[number])
        # In a cycle, a tuple may have to wait for a part, and a set for its members' attributes.
        waiting, last_error = self._parts_first(unfinished[1:]), None
        while waiting:
            left = []
            for number in waiting:
                try:
                    self._made[number] = self._finish(self._made[number], self._parts_of(number), *self._forms[number])
                except (_Waiting, AttributeError) as error:
                    last_error = error
                    left.append(number)
            if len(left) == len(waiting):
                raise ToolkitError(f"The checkpoint's variables cannot be rebuilt ({last_error!r}).")
            waiting = left
        nodes = self._parts[: self._lengths[0]]
        return [ABSENT if lost and part & 3 == NODE and lost[part >> 2] else self._value(part) for part in nodes]

    def _parts_first(self, numbers: list[int]) -> list[int]:
        """Each node after its parts, since a data frame needs them whole. Not by recursion, which has a limit."""
        unmet, order, stack = set(numbers), [], numbers[::-1]
        while stack:
            if (number := stack.pop()) < 0:
                order.append(-number)
            elif number in unmet:
                unmet.remove(number)
                parts = self._parts[self._starts[number] : self._starts[number + 1]]
                stack += [-number, *(part >> 2 for part in parts if part & 3 == NODE and part >> 2 in unmet)]
        return order

    def _value(self, part: int) -> Any:
        tag, number = part & 3, part >> 2
        if tag == NODE:
            if (made := self._made[number]) is _Waiting:
                raise _Waiting
            return made
        return number if tag == INTEGER else (self._floats if tag == FLOAT else self._values)[number]

    def _parts_of(self, number: int) -> list[Any]:
        return list(map(self._value, self._parts[self._starts[number] : self._starts[number + 1]]))

    def _take_bytes(self, name: str, size: int) -> Any:
        if name:
            return self._tensors[name].numpy()
        self._read += size
        return self._bytes[self._read - size : self._read]

    def _leaf(self, number: int, form: str, *details: Any) -> Any:
        match form:
            case "array" | "scalar":
                spelling, order, name, *shape = details
                made = np.empty(shape, _dtype(spelling), order)
                if made.nbytes:
                    made.reshape(-1, order=order).view(np.uint8)[:] = self._take_bytes(name, made.nbytes)
                return made if form == "array" else made[()]
            case "tensor":
                dtype, on_host, name, size, *layout = details
                raw = torch.from_numpy(self._take_bytes(name, size)).to("cpu" if on_host else self._device, copy=True)
                flat = raw.view(getattr(torch, dtype)) if size else raw.to(getattr(torch, dtype))
                return flat.as_strided(layout[: len(layout) // 2], layout[len(layout) // 2 :]).detach()
            case "bytes" | "int":
                content = self._take_bytes("", *self._parts_of(number)).tobytes()
                return self._reveal(content) if form == "bytes" else int.from_bytes(content, signed=True)
            case "packed":
                return unpack(json.loads(details[0]), self._tensors, self._device)
            case "known" | "global":
                found = self._known[self._parts_of(number)[0]] if form == "known" else _import(details[0])
                if found is _Waiting or (found is None and form == "global"):
                    raise LookupError
                return found
            case "lock":
                return LOCKS[details[0]]()
            case "logger":
                return logging.getLogger(details[0])
            case "bar":
                return tqdm(disable=True)
        return _Waiting

    def _shell(self, number: int, form: str, *details: Any) -> Any:
        """An empty object, for others to refer to before it is filled."""
        if form == "instance":
            kind = self._value(self._parts[self._starts[number]])
            native = native_of(kind)
            return _Waiting if native in (*_IMMUTABLE, Tensor, np.ndarray) else native.__new__(kind)
        if form == "objects":
            return np.empty(details, object)
        return {"list": list, "dict": dict, "set": set, "cell": CellType}.get(form, lambda: _Waiting)()

    def _finish(self, shell: Any, parts: list[Any], form: str, *details: Any) -> Any:
        match form:
            case "list" | "set" | "objects":
                put(shell, ITEMS, WHOLE, parts)
            case "dict":
                shell.update(_as_dict(parts))
            case "cell" if parts:
                shell.cell_contents = parts[0]
            case "tuple" | "frozenset":
                return CONTAINERS[form](parts)
            case "instance":
                return _instance(shell, details[0], *parts)
            case "texts":
                return np.array(parts, "T").reshape(details)
            case "array view":
                base, offset, shape, strides = parts
                return np.ndarray(shape, _dtype(details[0]), base.ravel("K").view(np.uint8).data, offset, strides)
            case "tensor view":
                base, offset, shape, strides = parts
                return base.detach().as_strided(shape, strides, base.storage_offset() + offset)
            case "member" if issubclass(parts[0], enum.Enum):
                return parts[0](parts[2]) if parts[1] is None else parts[0][parts[1]]
            case "value":
                return _rebuilt(*parts)
            case "id":
                return id(parts[0])
            case "proxy":
                return MappingProxyType(parts[0])
            case "zone":
                return ZoneInfo(parts[0])
            case "weak":
                return weakref.ref(parts[0] if parts[0] is not None else set())
            case "partial":
                return partial(parts[0], *parts[1], **parts[2])
            case "method":
                return MethodType(*parts)
            case "function":
                made = function_in(parts[0], list(details), *parts[1:4])
                vars(made).update(parts[4])
                return made
        return shell


def function_in(home: Any, way: list[int], cells: Any, defaults: Any, keyword_defaults: Any) -> FunctionType:
    code: Any = reduce(lambda outer, place: outer.co_consts[place], way, code_of(home))
    made = FunctionType(code, home.f_globals if type(home) is FrameType else home.__globals__, None, defaults, cells)
    made.__kwdefaults__ = keyword_defaults
    return made


def _rebuilt(make: Any, arguments: Any, state: Any, is_blank: bool) -> Any:
    if not rebuilds_data(make):
        raise ToolkitError(f"The checkpoint asks to call {make!r}, which is no data type. Restore it from a copy.")
    made = make.__new__(make, *arguments) if is_blank else make(*arguments)
    if state is not None and hasattr(made, "__setstate__"):
        made.__setstate__(state)
    elif state is not None:
        for names in state if isinstance(state, tuple) else [state]:
            for name, value in (names or {}).items():
                put(made, NAMES, name, value)
    return made


def _instance(made: Any, count: int, kind: Any, *parts: Any) -> Any:
    native, items = native_of(kind), parts[2 * count :]
    if native is Tensor:
        made = as_instance_of(kind, items[0])
    elif native is np.ndarray:
        made = items[0].view(kind)
    elif native in _IMMUTABLE:
        made = native.__new__(kind, items if native in (tuple, frozenset) else items[0])
    for name, value in zip(parts[:count], parts[count : 2 * count], strict=True):
        put(made, NAMES, name, value)
    if native is deque:
        deque.__init__(made, items[1:], items[0])
    elif native in MAPPINGS:
        if native is defaultdict:
            defaultdict.__init__(made, items[0])
        fill(made, native, _as_dict(items[native is defaultdict :]))
    elif native in (list, set):
        put(made, ITEMS, WHOLE, items)
    return made


def _as_dict(parts: Any) -> dict[Any, Any]:
    return dict(zip(parts[: len(parts) // 2], parts[len(parts) // 2 :], strict=True))


def _dtype(spelling: str) -> Any:
    return np.lib.format.descr_to_dtype(ast.literal_eval(spelling)) if spelling[0] == "[" else spelling


def _import(name: str) -> Any:
    """Only a data type's module, or a part of a package that the experiment has imported."""
    module = name.partition(":")[0]
    if (holds_data_types(module) or module.partition(".")[0] in sys.modules) and not module.endswith("__main__"):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    return look_up(name)
