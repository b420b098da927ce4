"""Objects that change in place: tensors, arrays, sequences, random generators and iterators."""

import gc
import io
import itertools
import operator
import random
import zlib
from collections import deque
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.runtime.checksum import checksum
from toolkit.runtime.tensors import SCALARS, as_bytes, span_of
from toolkit.runtime.variables.frames import needed_variables, read_variables

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
COLLECTIONS = (list, deque, set, bytearray)
# A glance reads an array whole up to this size, and beyond it only so many of its elements.
_WHOLE_BYTES, _SAMPLED = 2**18, 1024


def has_contents(thing: Any) -> bool:
    kind = type(thing)
    if kind in (Tensor, torch.nn.Parameter):
        return thing.layout == torch.strided and not (thing.is_meta or thing.is_quantized or thing.is_nested)
    if issubclass(kind, np.ndarray):
        return kind is not np.memmap and thing.flags.writeable and not thing.dtype.hasobject
    if issubclass(kind, GENERATORS):
        # The run seeds the global ones itself.
        shared = (torch.default_generator, vars(np.random.mtrand)["_rand"], *torch.cuda.default_generators)
        return kind is not random.SystemRandom and not any(thing is each for each in shared)
    return False


def bytes_of(thing: Any) -> int:
    is_array = issubclass(type(thing), np.ndarray) or (issubclass(type(thing), Tensor) and has_contents(thing))
    return int(thing.nbytes) if is_array else 0


def is_iterator(thing: Any) -> bool:
    return issubclass(type(thing), Iterator) and not issubclass(type(thing), io.IOBase)


def contents_of(thing: Any) -> Any:
    if isinstance(thing, random.Random):
        return thing.getstate()
    if isinstance(thing, np.random.Generator):
        return thing.bit_generator.state
    if isinstance(thing, np.random.RandomState | torch.Generator):
        return thing.get_state()
    if isinstance(thing, Tensor):
        return thing.detach()
    return thing.view() if isinstance(thing, np.ndarray) else list(thing)


def set_contents(thing: Any, contents: Any) -> None:
    if isinstance(thing, random.Random):
        thing.setstate(contents)
    elif isinstance(thing, np.random.Generator):
        thing.bit_generator.state = contents
    elif isinstance(thing, np.random.RandomState | torch.Generator):
        thing.set_state(contents)
    elif isinstance(thing, Tensor):
        if (thing.shape, thing.dtype) == (contents.shape, contents.dtype):
            thing.data.copy_(contents)
        else:
            thing.data = contents
    elif isinstance(thing, np.ndarray):
        thing[...] = contents
    else:
        thing.clear()
        (thing.update if isinstance(thing, set) else thing.extend)(contents)


def mark_of(thing: Any, glance: bool) -> int:
    """A number that changes when the contents do. At a `glance`, a few elements of a large array may go unseen."""
    if isinstance(thing, GENERATORS):
        state = contents_of(thing)
        parts = state.values() if isinstance(state, dict) else state if isinstance(state, tuple) else [state]
        return hash(tuple(map(_mark_of_state, parts)))
    if isinstance(thing, np.ndarray):
        stride = thing.size // _SAMPLED | 1 if glance and thing.nbytes > _WHOLE_BYTES else 1
        return zlib.crc32(np.ascontiguousarray(thing.flat[::stride] if stride > 1 else thing).view(np.uint8).data)
    plain = thing.detach()
    # Its memory and not its elements, where that is less: sliding windows overlap.
    if 0 < (span := span_of(plain)) <= plain.numel():
        plain = plain.as_strided((span,), (1,))
    if glance and plain.nbytes > _WHOLE_BYTES:
        plain = plain[:: len(plain) // _SAMPLED | 1]
    return zlib.crc32(as_bytes(plain).numpy().data) if plain.is_cpu else checksum([plain])


def _mark_of_state(part: Any) -> object:
    if isinstance(part, dict):
        return tuple(map(_mark_of_state, part.values()))
    return mark_of(part, glance=False) if isinstance(part, Tensor | np.ndarray) else part


def position_of(iterator: Any, depth: int = 4) -> list[object]:
    """Whatever tells how far an iterator has come. Empty for one that keeps no place, such as a run's loader."""
    kind = type(iterator)
    if not depth or kind.__module__.startswith("toolkit.runtime"):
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
    held = [part for each in gc.get_referents(iterator) for part in (each if type(each) is tuple else [each])]
    inner = [place for each in held if is_iterator(each) for place in position_of(each, depth - 1)]
    return [value for value in kept.values() if isinstance(value, SCALARS) and value != -1] + inner
