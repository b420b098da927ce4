"""CPython's frames, native types, raw memory and collector."""

import atexit
import ctypes
import datetime
import gc
import glob
import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import FrameType
from typing import Any

from toolkit.system.interfaces import CHANGED, PYTHON, interface


@interface(PYTHON, "sys._getframe", "finding the caller's line quickly", "Steps are a little slower.")
def _frames() -> bool:
    return caller(0).f_code is _frames.probe.__code__


def caller(depth: int = 1) -> FrameType:
    """The frame that called the function which asks. At depth 0, that function's own."""
    try:
        return sys._getframe(depth + 1)
    except CHANGED as error:
        _frames.do_without(error)
        frame: Any = error.__traceback__ and error.__traceback__.tb_frame
    for _ in range(depth + 1):
        frame = frame.f_back
    return frame  # type: ignore[no-any-return]


@interface(PYTHON, "f_locals and PyFrame_LocalsToFast", "resuming a loop that carries variables")
def _variables() -> bool:
    total = 0
    set_variable(caller(0), "total", 1)
    return total == 1 and read_variables(caller(0)) == {"total": 1}


def read_variables(frame: FrameType, needed: Collection[str] | None = None) -> dict[str, Any]:
    live = frame.f_locals
    found = {name: value for name, value in live.items() if needed is None or name in needed}
    if type(live) is dict and live is not frame.f_globals and "locals" not in frame.f_code.co_names:
        live.clear()  # before Python 3.13 this is a copy, which would keep the step's tensors alive
    return found


@_variables.required
def set_variable(frame: FrameType, name: str, value: Any) -> None:
    live = frame.f_locals
    live[name] = value
    if type(live) is dict:  # before Python 3.13 the copy has to be written back
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


@interface(
    PYTHON,
    "PyType_Modified",
    "watching datetime.now and the methods of torch.Generator",
    "Time with the time module, and seed torch with torch.manual_seed alone.",
)
def _native_types() -> bool:
    was_there = hasattr(datetime.date, "probe")  # Python remembers this answer
    return set_on_native_type(datetime.date, "probe", 1) and hasattr(datetime.date, "probe") and not was_there


def set_on_native_type(kind: type, name: str, value: Any) -> bool:
    """A compiled class refuses new attributes, so this goes into the dict behind its read-only view, if it can."""
    try:
        forget_lookups = ctypes.pythonapi.PyType_Modified
        gc.get_referents(vars(kind))[0][name] = value
    except (*CHANGED, IndexError) as error:
        _native_types.do_without(error)
        return False
    forget_lookups(ctypes.py_object(kind))
    return True


@interface(
    PYTHON, "glob._StringGlobber", "sorting what Path.glob finds", "It keeps the file system's order, so sort it."
)
def _globbing() -> bool:
    usual, listed = os.scandir, []

    def scandir(path: Any) -> Any:
        listed.append(path)
        return usual(path)

    replace_scandir(scandir)
    return bool(list(Path(__file__).parent.glob("*")) and listed)


def replace_scandir(scandir: Callable[..., Any]) -> None:
    vars(os)["scandir"] = scandir
    if sys.version_info >= (3, 13):  # `Path.glob` holds on to the function
        try:
            glob._StringGlobber.scandir = staticmethod(scandir)  # type: ignore[attr-defined]
        except CHANGED as error:
            _globbing.do_without(error)


@interface(PYTHON, "a namespace package's _path", "finding source files in folders without __init__.py")
def _namespaces() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "part").mkdir()
        spec: Any = PathFinder.find_spec("part", [folder])
        locations = spec.submodule_search_locations
        return hasattr(locations, "_path") and search_path(locations) == [f"{folder}/part"]


def search_path(locations: Any) -> list[str]:
    """A package's folders. Iterating over those of a namespace package would need its parent to be imported."""
    return list(getattr(locations, "_path", locations))


@interface(PYTHON, "what an iterator refers to", "noticing that a loop advances an iterator within another")
def _referents() -> bool:
    inner = itertools.count()
    return inner in held_by(enumerate(inner)) and inner in held_by(zip(inner, strict=True))


def held_by(thing: object) -> list[Any]:
    return [part for each in gc.get_referents(thing) for part in (each if type(each) is tuple else [each])]


@interface(PYTHON, "the count within an enumerate", "resuming a loop over enumerate(run.steps(...))")
def _counts() -> bool:
    wrapper = enumerate("", 12345)
    return _count_of(wrapper).value == 12345


def advance_enumerate(wrapper: "enumerate[Any]", count: int) -> None:
    """As if it had given `count` more items. It may be waiting for the next."""
    _counts.require()
    _count_of(wrapper).value += count


def _count_of(wrapper: "enumerate[Any]") -> ctypes.c_ssize_t:
    return ctypes.c_ssize_t.from_address(id(wrapper) + object.__basicsize__)


def objects_of_type(*kinds: type) -> list[Any]:
    return [each for each in gc.get_objects() if type(each) in kinds]


def collect_garbage() -> None:
    gc.collect()


@contextmanager
def never_collected() -> Iterator[None]:
    """All that exists by the end of the block is left out of later collections."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()
    if "triton" in sys.modules:  # its bindings would list their objects as leaks. Elsewhere, the exit stays quick.
        atexit.register(gc.unfreeze)


def memory_at(address: int, size: int) -> bytes:
    return ctypes.string_at(address, size)


def keep_garbage_from_forks() -> None:
    """From now on, a fork of this process collects only the objects that it has made itself."""
    were_enabled: list[bool] = []

    def before() -> None:
        were_enabled.append(gc.isenabled())
        gc.disable()  # other handlers run in the fork before ours

    def after() -> None:
        if were_enabled.pop():
            gc.enable()

    os.register_at_fork(after_in_child=gc.freeze)
    os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)
