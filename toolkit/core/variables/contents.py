"""What an object holds in native memory: an array's elements, a generator's state, an iterator's place."""

import array
import contextlib
import gzip
import io
import itertools
import operator
import pickle
import random
import re
from collections.abc import Iterator
from pathlib import Path
from types import GeneratorType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from toolkit.core.checksum import checksum
from toolkit.core.device import gpu_generators
from toolkit.core.tensors import SCALARS, as_bytes, span_of
from toolkit.core.variables.data_types import is_data_type, is_harmless_type
from toolkit.system.bytecode import needed_variables
from toolkit.system.cpython import held_by, memory_at, read_variables
from toolkit.system.pytorch import edit_count

GENERATORS = (random.Random, np.random.Generator, np.random.BitGenerator, np.random.RandomState, torch.Generator)
# The run seeds these itself.
GLOBAL_GENERATORS = {
    "random:_inst": random.getstate.__self__,  # type: ignore[attr-defined]
    "numpy.random.mtrand:_rand": np.random.rand.__self__,  # type: ignore[attr-defined]
    "torch:default_generator": torch.default_generator,
}
_READERS = (io.BufferedReader, io.TextIOWrapper, io.FileIO, gzip.GzipFile)
_CHANGE_IN_PLACE = {"NDFrame", "ExtensionArray", "BytesIO", "StringIO"}
# A glance reads an array whole up to this size, and beyond it only so many of its elements.
SMALL, _SAMPLED = 2**18, 1024
# Of an array that is this large, only the blocks that have changed are saved.
LARGE, _BLOCK = 2**24, 2**20


class ArrayMark(NamedTuple):
    layout: object
    # One hash, or one for each block. None for a mapped file that nothing has written to.
    hashes: tuple[int, ...] | None


def has_contents(kind: type) -> bool:
    if issubclass(kind, Tensor):
        return kind.__torch_dispatch__ is Tensor.__torch_dispatch__ and not is_harmless_type(kind)
    if issubclass(kind, (np.ndarray, array.array, bytearray, *GENERATORS)):
        return not issubclass(kind, np.memmap | random.SystemRandom)
    # An image from a file would be decoded by a look at it.
    if kind in _READERS or _is_of_ctypes(kind) or (kind.__module__, kind.__name__) == ("PIL.Image", "Image"):
        return True
    return is_data_type(kind) and any(base.__name__ in _CHANGE_IN_PLACE for base in kind.__mro__)


def _is_of_ctypes(kind: type) -> bool:
    """A number or an array of numbers, as in a `multiprocessing.Value`. An address would mean nothing later."""
    while isinstance(code := getattr(kind, "_type_", None), type) and hasattr(kind, "_length_"):
        kind = code
    return isinstance(code, str) and code in "?cbBhHiIlLqQfd"


def bytes_of(thing: Any) -> int:
    if isinstance(thing, Tensor):
        return thing.numel() * thing.element_size() if is_dense(thing) else 0
    return thing.nbytes if isinstance(thing, np.ndarray) else 0


def mark_of(thing: Any, glance: bool = False) -> object:
    """It changes when the contents do. At a `glance`, a few elements of a large array may go unseen."""
    if isinstance(thing, np.ndarray):
        return _mark_of_array(np.asarray(thing), glance) if not thing.dtype.hasobject else None
    if isinstance(thing, Tensor):
        return _mark_of_tensor(thing, glance)
    if isinstance(thing, array.array | bytearray) or _is_of_ctypes(type(thing)):
        return xxhash.xxh3_64_intdigest(thing)
    if isinstance(thing, _READERS):
        return _position_in(thing)
    if isinstance(thing, GENERATORS):
        is_global = any(thing is each for each in (*GLOBAL_GENERATORS.values(), *gpu_generators()))
        state = None if is_global else contents_of(thing)
        return mark_of(state) if isinstance(state, Tensor) else _hash_of_pickle(state)
    if glance and np.prod(shape := getattr(thing, "shape", _SAMPLED + 1)) > _SAMPLED:
        return shape
    return _hash_of_pickle(thing)


def contents_of(thing: Any) -> Any:
    """What `set_contents` takes. An array's are not copied."""
    if isinstance(thing, random.Random):
        return thing.getstate()
    if isinstance(thing, np.random.Generator | np.random.BitGenerator):
        return _bits_of(thing).state | {"spawned": getattr(_bits_of(thing).seed_seq, "n_children_spawned", 0)}
    if isinstance(thing, np.random.RandomState):
        return thing.get_state(legacy=False)
    if isinstance(thing, torch.Generator):
        return thing.get_state()
    if isinstance(thing, Tensor):
        return thing.detach().as_subclass(Tensor)
    if isinstance(thing, np.ndarray):
        return np.asarray(thing).view()
    if isinstance(thing, array.array | bytearray):
        return thing[:]
    if isinstance(thing, _READERS):
        return _position_in(thing)
    if _is_of_ctypes(type(thing)):
        return bytes(thing)
    return thing.__reduce_ex__(4)[2]


def set_contents(thing: Any, contents: Any) -> None:
    if isinstance(thing, random.Random):
        thing.setstate(contents)
    elif isinstance(thing, np.random.Generator | np.random.BitGenerator):
        (bits := _bits_of(thing)).state = contents
        if (behind := contents.get("spawned", 0) - getattr(bits.seed_seq, "n_children_spawned", 0)) > 0:
            bits.seed_seq.spawn(behind)
    elif isinstance(thing, np.random.RandomState | torch.Generator):
        thing.set_state(contents)
    elif isinstance(thing, Tensor | np.ndarray):
        _set_elements(thing, contents)
    elif isinstance(thing, array.array | bytearray):
        thing[:] = contents
    elif isinstance(thing, _READERS):
        if isinstance(contents, int):
            thing.seek(contents)
    elif _is_of_ctypes(type(thing)):
        np.frombuffer(thing, np.uint8)[:] = np.frombuffer(contents, np.uint8)
    else:
        thing.__setstate__(contents)


def changed_blocks(thing: Any, before: object, now: object) -> dict[int, Any] | None:
    """The bytes that differ, by their offsets. None if the array must be saved whole."""
    if not (isinstance(before, ArrayMark) and isinstance(now, ArrayMark) and before.layout == now.layout):
        return None
    pairs = list(zip(before.hashes or (), now.hashes or (), strict=False))
    offsets = [number * _BLOCK for number, (old, new) in enumerate(pairs) if old != new]
    if len(offsets) == len(pairs):
        return None
    memory = _memory_of(thing)
    return {offset: memory[offset : offset + _BLOCK] for offset in offsets}


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def _set_elements(thing: Any, contents: Any) -> None:
    if isinstance(contents, dict):
        memory = _memory_of(thing)
        for offset, block in contents.items():
            memory[offset : offset + len(block)] = block
    elif isinstance(thing, np.ndarray):
        if thing.shape != contents.shape:
            thing.resize(contents.shape, refcheck=False)
        np.asarray(thing)[...] = contents
    elif is_dense(thing) and (thing.shape, thing.dtype) == (contents.shape, contents.dtype):
        _without_repeats(thing.data, thing).copy_(_without_repeats(contents, thing))
    else:
        thing.data = contents


def _without_repeats(tensor: Tensor, like: Tensor) -> Tensor:
    """An expanded tensor cannot be written to."""
    return tensor[tuple(slice(None if stride else 1) for stride in like.stride())]


def _memory_of(thing: Any) -> Any:
    return as_bytes(thing).numpy() if isinstance(thing, Tensor) else np.asarray(thing).reshape(-1).view(np.uint8)


def is_dense(tensor: Tensor) -> bool:
    is_odd = tensor.is_meta or tensor.is_quantized or tensor.is_nested or torch.nn.parameter.is_lazy(tensor)
    return not is_odd and tensor.layout == torch.strided


def _mark_of_array(elements: Any, glance: bool) -> object:
    layout = elements.shape, elements.dtype
    if not elements.flags.writeable:
        return None
    if elements.nbytes <= SMALL:
        return ArrayMark(layout, (xxhash.xxh3_64_intdigest(elements.tobytes()),))
    if glance:
        return ArrayMark(layout, (xxhash.xxh3_64_intdigest(elements.flat[:: elements.size // _SAMPLED | 1].tobytes()),))
    if elements.nbytes >= LARGE and not elements.flags.owndata and _is_as_in_its_file(elements.ctypes.data):
        return ArrayMark(layout, None)
    if elements.flags.c_contiguous:
        memory = elements.reshape(-1).view(np.uint8)
        step = _BLOCK if len(memory) >= LARGE else len(memory)
        starts = range(0, len(memory), step)
        return ArrayMark(layout, tuple(xxhash.xxh3_64_intdigest(memory[start : start + step]) for start in starts))
    digest = xxhash.xxh3_64()
    for piece in np.array_split(elements, min(len(elements), elements.nbytes // LARGE + 1)):
        digest.update(piece.tobytes())
    return ArrayMark(layout, (digest.intdigest(),))


def _mark_of_tensor(tensor: Tensor, glance: bool) -> object:
    if not is_dense(tensor):
        return None if tensor.is_inference() or torch.nn.parameter.is_lazy(tensor) else edit_count(tensor)
    layout: tuple[object, ...] = tensor.shape, tensor.dtype
    is_contiguous = tensor.is_contiguous()
    if is_contiguous and tensor.is_cpu and (size := tensor.nbytes) <= SMALL:
        return ArrayMark(layout, (xxhash.xxh3_64_intdigest(memory_at(tensor.data_ptr(), size)),))
    plain = tensor.detach().as_subclass(Tensor)
    # Its memory and not its elements, where that is less: sliding windows overlap.
    if 0 < (span := span_of(plain)) <= plain.numel():
        plain = plain.as_strided((span,), (1,))
    if glance and plain.nbytes > SMALL:
        plain = plain[:: len(plain) // _SAMPLED | 1]
        layout = (*layout, 0 if tensor.is_inference() else edit_count(tensor))
    if not plain.is_cpu:
        return ArrayMark(layout, (checksum([plain]),))
    mark: Any = _mark_of_array(as_bytes(plain).numpy(), glance=False)
    return ArrayMark(layout, mark.hashes if is_contiguous else (hash(mark.hashes),))


def _is_as_in_its_file(address: int) -> bool:
    """A mapped data set may be far larger than the memory, and the kernel knows whether a page of it was copied."""
    mappings = re.findall(
        rb"(?ms)^(\w+)-(\w+) (?:\S+ ){4} *(.*?)$.*?^Anonymous: +(\d+)", Path("/proc/self/smaps").read_bytes()
    )
    for start, end, file, copied in mappings:
        if int(start, 16) <= address < int(end, 16):
            return file.startswith(b"/") and not (file.startswith(b"/dev/") or b"(deleted)" in file or int(copied))
    return False


def _hash_of_pickle(value: Any) -> int | None:
    """The pickle is only hashed, and never stored or loaded."""
    digest = xxhash.xxh3_64()
    try:
        digest.update(pickle.dumps(value, 5, buffer_callback=lambda buffer: digest.update(buffer.raw())))
    except (pickle.PicklingError, TypeError, AttributeError, ValueError):
        return None
    return digest.intdigest()


def _position_in(file: Any) -> object:
    """Of a file that is being read. A text file hides it while it serves as an iterator."""
    with contextlib.suppress(ValueError):  # closed
        if file.writable() or not file.seekable():
            return None
        with contextlib.suppress(OSError):
            return file.tell()
        return [file.buffer.tell()]
    return None


def is_iterator(kind: type) -> bool:
    return issubclass(kind, Iterator) and not (issubclass(kind, io.IOBase) or is_harmless_type(kind))


def position_of(iterator: Any, depth: int = 4) -> list[object]:
    """Whatever tells how far an iterator has come. Empty for one that keeps no place."""
    kind = type(iterator)
    if not depth:
        return []
    if kind is itertools.count:
        return [repr(iterator)]
    if kind is GeneratorType:
        # A running one drives the loop itself. One that has not begun has no place yet.
        frame = iterator.gi_frame
        if iterator.gi_running or (frame and not iterator.gi_suspended):
            return []
        kept = read_variables(frame, needed_variables(frame.f_code, frame.f_lasti)) if frame else {"ended": True}
        arguments = iterator.gi_code.co_varnames[: iterator.gi_code.co_argcount]
        kept = {name: value for name, value in kept.items() if name not in arguments}
    else:
        kept = getattr(iterator, "__dict__", {}) | {"left": operator.length_hint(iterator, -1)}
        kept["line"] = getattr(iterator, "line_num", -1)  # of a CSV reader
    held = held_by(iterator)
    inner = [place for each in held if is_iterator(type(each)) for place in position_of(each, depth - 1)]
    return [value for value in kept.values() if isinstance(value, SCALARS) and value != -1] + inner
