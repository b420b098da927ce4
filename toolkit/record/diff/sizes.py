"""How large a difference is, between two logged values or between the tensors of two checkpoints."""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from toolkit.record.checkpoints import LOOP_VARIABLES, TRAINING_STATE, Checkpoint
from toolkit.record.values import as_number

if TYPE_CHECKING:
    import numpy as np

WEIGHTS, OPTIMIZER, OTHER = "weights", "optimizer state", "other state"
# safetensors' names. numpy lacks bfloat16, which is the upper half of a float32.
_DTYPES = {"BOOL": "u1", "BF16": "<u2"} | {
    f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "FIU" for bits in (8, 16, 32, 64)
}
_CHUNK = 2**16
# As a share of the squares, so that the rest has a thousandth of the difference.
_NEARLY_ALL = 1 - 1e-6


@dataclass(frozen=True)
class Size:
    # The difference's norm, over the greater of the two norms: at most 2, or infinite if only one side is finite.
    relative: float
    # The greatest difference of one element.
    absolute: float

    def __str__(self) -> str:
        return f"relative {self.relative:.2g}, absolute {self.absolute:.2g}"


def size_of_values(a: Any, b: Any, scale: float = 0) -> Size | None:
    """None unless both are numbers. It is relative to `scale`, if that is greater than they are."""
    x, y = as_number(a), as_number(b)
    if x is None or y is None:
        return None
    if x == y or (math.isnan(x) and math.isnan(y)):
        return Size(0, 0)
    if not (math.isfinite(x) and math.isfinite(y)):
        return Size(math.inf, math.inf)
    return Size(abs(x - y) / max(abs(x), abs(y), scale), abs(x - y))


@dataclass(frozen=True)
class TensorSizes:
    """None where nothing can be measured: one side lacks the tensor, or has another shape or an unusual dtype."""

    by_tensor: dict[str, Size | None] = field(default_factory=dict)
    # By WEIGHTS, OPTIMIZER and OTHER.
    by_part: dict[str, Size | None] = field(default_factory=dict)
    # Of the model that differs most, the fewest weights that hold nearly all of that, the greatest first.
    chief_weights: list[str] = field(default_factory=list)


def tensor_sizes(a: Checkpoint, b: Checkpoint, names: Iterable[str]) -> TensorSizes:
    """`names` are those of the tensors that differ.

    One tensor's own size can mislead: a bias whose true gradient is zero holds nothing but rounding errors. So a part
    takes tensors of one sort together, such as a model's weights or all of Adam's `exp_avg`, and has the greatest
    size among its sorts. Equal tensors, such as frozen weights, are left out, or they would hide the rest.
    """
    if not (names := list(names)):
        return TensorSizes()
    in_a, in_b = _stored(a), _stored(b)
    sums = {name: _compare(in_a.get(name), in_b.get(name)) for name in names}
    sorts: dict[str, dict[object, dict[str, _Sums | None]]] = defaultdict(lambda: defaultdict(dict))
    for name, each in sums.items():
        stored = in_a.get(name) or in_b.get(name)
        if stored and stored.stem != TRAINING_STATE:
            sorts[WEIGHTS][stored.stem, "F" in stored.dtype][name] = each
        else:
            part = OPTIMIZER if name.startswith("learners/") else OTHER
            sorts[part][name.rpartition("/")[2]][name] = each
    return TensorSizes(
        {name: _size([each]) for name, each in sums.items()},
        {
            part: _greatest([_size(sort.values()) for sort in sorts[part].values()])
            for part in (WEIGHTS, OPTIMIZER, OTHER)
            if part in sorts
        },
        _chief(max(sorts[WEIGHTS].values(), key=_relative_size, default={})),
    )


def _relative_size(sort: "dict[str, _Sums | None]") -> float:
    return size.relative if (size := _size(sort.values())) else math.inf


def _chief(sort: "dict[str, _Sums | None]") -> list[str]:
    squares = {name: each.difference if each else math.inf for name, each in sort.items()}
    names, enough = sorted(squares, key=lambda name: -squares[name]), _NEARLY_ALL * sum(squares.values())
    before = accumulate(map(squares.__getitem__, names), initial=0.0)
    return [name for name, total in zip(names, before, strict=False) if total < enough]


class _Stored(NamedTuple):
    stem: str
    path: Path
    dtype: str
    shape: list[int]
    offset: int


class _Sums(NamedTuple):
    """Of squares, and the greatest difference."""

    difference: float
    a: float
    b: float
    absolute: float


def _size(tensors: Collection[_Sums | None]) -> Size | None:
    if len(known := [each for each in tensors if each]) < len(tensors):
        return None
    difference, a, b, _ = map(sum, zip(*known, strict=True))
    relative = math.sqrt(difference / max(a, b)) if 0 < difference < math.inf else difference
    return Size(relative, max(each.absolute for each in known))


def _greatest(sizes: list[Size | None]) -> Size | None:
    if len(known := [each for each in sizes if each]) < len(sizes):
        return None
    return Size(max(each.relative for each in known), max(each.absolute for each in known))


def _stored(checkpoint: Checkpoint) -> dict[str, _Stored]:
    """By their names in the list of digests. A file that cannot be read has none."""
    found = {}
    for file in checkpoint.index.get("files", ()):
        stem, path = file.removesuffix(".safetensors"), checkpoint.path / file
        stem = stem.rsplit("-", 3)[0] if "-of-" in stem else stem
        if path.suffix != ".safetensors" or stem == LOOP_VARIABLES:
            continue
        checkpoint.file(file)
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError), path.open("rb") as content:
            length = min(int.from_bytes(content.read(8), "little"), path.stat().st_size)
            header = json.loads(content.read(length))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                stored = _Stored(stem, path, entry["dtype"], entry["shape"], 8 + length + entry["data_offsets"][0])
                found[name if stem == TRAINING_STATE else f"{stem}/{name}"] = stored
    return found


def _compare(a: _Stored | None, b: _Stored | None) -> _Sums | None:
    import numpy as np  # equal runs are compared without it

    if not (a and b) or a.shape != b.shape or not {a.dtype, b.dtype} <= _DTYPES.keys():
        return None
    difference = in_a = in_b = absolute = 0.0
    with suppress(OSError, ValueError, TypeError), np.errstate(all="ignore"):
        for x, y in zip(_chunks(a), _chunks(b), strict=True):
            if not (finite := np.isfinite(x) & np.isfinite(y)).all():  # a mask may hold infinities on both sides
                if not np.array_equal(x[~finite], y[~finite], equal_nan=True):
                    return _Sums(math.inf, in_a, in_b, math.inf)
                x, y = x[finite], y[finite]
            gap, square = x - y, partial(np.einsum, "i,i")
            difference, in_a, in_b = difference + square(gap, gap), in_a + square(x, x), in_b + square(y, y)
            absolute = max(absolute, np.abs(gap).max(initial=0))
        return _Sums(*map(float, (difference, in_a, in_b, absolute)))
    return None


def _chunks(tensor: _Stored) -> "Iterator[np.ndarray]":
    """As float64. Raises ValueError if the file is cut short."""
    import numpy as np

    dtype, count = np.dtype(_DTYPES[tensor.dtype]), math.prod(tensor.shape)
    with tensor.path.open("rb") as file:
        file.seek(tensor.offset)
        for start in range(0, count, _CHUNK):
            length = min(_CHUNK, count - start)
            chunk = np.frombuffer(file.read(length * dtype.itemsize), dtype, length)
            if tensor.dtype == "BF16":
                chunk = (chunk.astype(np.uint32) << 16).view(np.float32)
            yield chunk.astype(np.float64)
