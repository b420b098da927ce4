"""Hash each entry of a loaded checkpoint under its name, apart from those that tell of the time and the place."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import Any

import numpy as np

from toolkit.record.diff.moments import lasting_part, names_the_run
from toolkit.record.diff.pickles import Inert, Storage
from toolkit.record.timings import measures_the_machine

Place = tuple[str | int, ...]

_OF_THE_MOMENT = re.compile(r"(datetime|uuid|time)\.")
_ARRAYS = re.compile(r"numpy\..*\.(_reconstruct|_frombuffer)")
_SCALARS = re.compile(r"numpy\..*\.scalar")
_PATH = re.compile(r"/.+/|.*\.(ckpt|pth?|safetensors)$")
_DENSE = "torch._utils._rebuild_tensor_v2"
# A vocabulary or a history shares one name, so that the record stays small.
_MOST_NAMED_VALUES = 200


class Entries:
    def __init__(
        self, during: tuple[float, float], folder: re.Pattern[str], prefix: str, bytes_of: Callable[[Storage], Any]
    ) -> None:
        """`during` is the time of the run, and `folder` finds its own folders' names. `bytes_of` gives a buffer."""
        self._during, self._folder, self._prefix, self._bytes_of = during, folder, prefix, bytes_of
        self.folders: dict[str, None] = {}
        self.has_tensors = False
        self._hashes: dict[bool, dict[str, Any]] = {kind: defaultdict(hashlib.sha256) for kind in (True, False)}
        self._visited: dict[int, Place] = {}
        self.texts: list[str] = []

    def digests(self, counts: bool) -> dict[str, str]:
        return {name: each.hexdigest()[:16] for name, each in sorted(self._hashes[counts].items())}

    def add_tensor(self, place: Place, form: object, content: Any) -> None:
        self.has_tensors = True
        self._hashes[True][_name(place)].update(repr(form).encode() + hashlib.sha256(content).digest())

    def add(self, place: Place, value: Any, counts: bool = True, shared: bool = False) -> None:
        """With `shared`, a plain value takes the name of what holds it."""
        if isinstance(value, Storage):
            self.add_tensor(place, value.kind, self._bytes_of(value))
        elif isinstance(value, tuple):
            self._add_all(place, enumerate(value), counts)
        elif isinstance(value, set | frozenset):
            self._add_all(place, enumerate(sorted(value, key=_spelling)), counts)
        elif not isinstance(value, Inert | dict | list):
            self._add_plain(place, value, counts, shared)
        elif isinstance(value, Inert) and value.name == _DENSE:
            self._add_dense(place, *value.arguments)
        elif id(value) in self._visited:
            self._add_plain(place, self._visited[id(value)], counts, shared)
        else:
            self._visited[id(value)] = place
            if isinstance(value, Inert):
                self._add_object(place, value, counts)
            else:
                self._add_all(place, value.items() if isinstance(value, dict) else enumerate(value), counts)

    def _add_all(self, place: Place, items: Iterable[tuple[Any, Any]], counts: bool) -> None:
        pairs = list(items)
        for position, (key, value) in enumerate(pairs):
            # Lightning keeps its best scores under the checkpoints' paths.
            if not isinstance(key, str | int) or (isinstance(key, str) and _PATH.match(key)):
                self.add((*place, position), key, counts)
                key = position
            self.add((*place, key), value, counts, len(pairs) > _MOST_NAMED_VALUES)

    def _add_object(self, place: Place, made: Inert, counts: bool) -> None:
        counts = counts and not _OF_THE_MOMENT.match(made.name)
        if _SCALARS.fullmatch(made.name):
            (code, *_), content = made.arguments[0].arguments, made.arguments[1]
            self._add_plain(place, np.frombuffer(content, code).item() if content else "", counts, False)
            return
        if made.name.startswith("pathlib."):
            self._add_plain(place, str(PurePath(*made.arguments)), counts, False)
            return
        if _ARRAYS.fullmatch(made.name):
            self.has_tensors = True
        self._add_plain(place, made.name.encode(), counts, False)
        for part in (*made.arguments, made.state):
            if part is not None:
                self.add(place, part, counts)
        self._add_all(place, made.items.items(), counts)

    def _add_dense(self, place: Place, storage: Storage, offset: int, shape: Any, strides: Any, *more: Any) -> None:
        """Only the tensor's own values count: the rest of its storage may never have been filled."""
        size, values = storage.item_bytes, b""
        if 0 not in shape:
            steps = [stride * size for stride in strides]
            view = np.ndarray(shape, f"V{size}", self._bytes_of(storage), offset * size, steps)
            values = np.ascontiguousarray(view).reshape(-1).view(np.uint8)  # type: ignore[assignment]
        # After the gradient's switch and hooks come the marks of a conjugate or a negative view.
        self.add_tensor(place, (storage.kind, tuple(shape), more[2:]), values)

    def _add_plain(self, place: Place, value: Any, counts: bool, shared: bool) -> None:
        if isinstance(value, str):
            self.texts.append(f"{place} {value}")
            lasting = self._lasting_part(place, value) if counts else ""
            if lasting != value:
                self._hash(place, value, False, shared)
            value = lasting
        elif isinstance(value, int | float) and self._is_a_timing(place, value):
            counts = False
        self._hash(place, value, counts, shared)

    def _lasting_part(self, place: Place, text: str) -> str:
        if _is_named_a_timing(place) or any(names_the_run(str(key)) for key in place[-1:]):
            return ""
        text = text.replace(self._prefix, "")
        self.folders.update(dict.fromkeys(self._folder.findall(text)))
        return lasting_part(self._folder.sub("_", text))

    def _hash(self, place: Place, value: Any, counts: bool, shared: bool) -> None:
        name = _name("*" if isinstance(key, int) else key for key in (place[:-1] if shared else place))
        content = value if isinstance(value, bytes) else _spelling(value).encode(errors="backslashreplace")
        self._hashes[counts][name].update(repr(place).encode() + content)

    def _is_a_timing(self, place: Place, number: float) -> bool:
        if _is_named_a_timing(place):
            return True
        began, ended = self._during
        may_be_a_date = isinstance(number, float) or (bool(place) and isinstance(place[-1], str))
        return may_be_a_date and any((began - 1) * unit <= number <= (ended + 1) * unit for unit in (1, 1e3, 1e9))


def _is_named_a_timing(place: Place) -> bool:
    """A value or a list of them. What lies deeper, as an agent's `memory` of transitions does, is a result."""
    keys = [key for key in place if isinstance(key, str)]
    is_near = any(isinstance(key, str) for key in place[-2:])
    return is_near and any(measures_the_machine(" ".join(keys[-count:])) for count in (1, 2))


def _name(place: Iterable[str | int]) -> str:
    return ".".join(map(str, place)) or "."


def _spelling(value: Any) -> str:
    return value.name if isinstance(value, Inert | type) else repr(value)  # type: ignore[union-attr]
