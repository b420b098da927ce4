"""A look at what a function can reach that is cheap enough for every call: which values, lengths and versions."""

import operator
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from types import CellType, FrameType, MethodType
from typing import Any

from torch import Tensor

from toolkit.core.variables.contents import SMALL, bytes_of
from toolkit.core.variables.parts import NAMES, attributes_of, variable_behind
from toolkit.core.variables.snapshot import Snapshot

_MOST_PROBES = 2_000
_NUMBERS = (int, float, bool, type(None), Tensor)
# A slot is no longer looked at once it has called in this many checks, and passed them.
MOST_ALARMS = 6

# What is looked at, as its holder's id and a name, and how.
_Probe = tuple[tuple[int, Any], Callable[[], Any]]


class Pulse:
    def __init__(self, snapshot: Snapshot, closed: dict[int, Any], alarms: Counter[tuple[int, Any]]) -> None:
        self._alarms = alarms
        self._probes = dict(islice(_probes_in(snapshot, closed), _MOST_PROBES))
        self._drop_the_tested()
        self._before: list[Any] = []

    def begin(self) -> None:
        self._before = list(map(operator.call, self._probes.values()))

    def end(self) -> list[Any]:
        """The names of the slots that have changed, with None for a length or a tensor's elements."""
        before, self._before, now = self._before, [], list(map(operator.call, self._probes.values()))
        if all(map(operator.is_, before, now)):
            return []
        moved = [slot for slot, old, new in zip(self._probes, before, now, strict=True) if not _is_same(old, new)]
        if moved:
            self._alarms.update(moved)
            self._drop_the_tested()
        return [name for _, name in moved]

    def _drop_the_tested(self) -> None:
        self._probes = {slot: read for slot, read in self._probes.items() if self._alarms[slot] < MOST_ALARMS}


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) is int and old == new)


def _probes_in(snapshot: Snapshot, closed: dict[int, Any]) -> Iterator[_Probe]:
    for table in snapshot.tables:
        keys, values = iter(table.rows.keys), iter(table.rows.values)
        for thing, length in zip(table.things, table.rows.lengths, strict=True):
            if table.side != NAMES and isinstance(thing, list | dict | set | deque):
                yield (
                    (id(thing), None),
                    thing.__len__ if type(thing) in (list, dict, set, deque) else partial(len, thing),
                )
            pairs = zip(islice(keys, length) if table.is_keyed else range(length), islice(values, length), strict=True)
            for key, value in list(pairs):
                if isinstance(value, _NUMBERS) and id(value) not in closed and key != "training":
                    yield from _probe_of(thing, table.side, key)
    for tensor in snapshot.of_type(Tensor):
        if id(tensor) not in closed and bytes_of(tensor) <= SMALL and not tensor.is_inference():
            yield (id(tensor), None), partial(getattr, tensor, "_version")


def _probe_of(thing: Any, side: str, key: Any) -> Iterator[_Probe]:
    holder, name = variable_behind(thing, key) if side == NAMES else (thing, key)
    if type(holder) is CellType:
        yield (id(holder), key), partial(_contents_of, holder)
    elif isinstance(holder, dict) and (side != NAMES or holder is not thing):
        yield (id(holder), key), partial(dict.get, holder, key)
    elif type(holder) is list:
        yield (id(holder), key), partial(_item_of, holder, key)
    elif isinstance(holder, type):
        yield (id(holder), key), partial(vars(holder).get, name)
    elif side == NAMES and type(holder) not in (FrameType, MethodType):
        names = attributes_of(holder)
        read = partial(names.get, name) if names is attributes_of(holder) else partial(getattr, holder, name, None)
        yield (id(holder), key), read


def _contents_of(cell: CellType) -> Any:
    return cell.cell_contents if cell != _EMPTY else None


def _item_of(items: list[Any], place: int) -> Any:
    return items[place] if place < len(items) else None


_EMPTY = CellType()
