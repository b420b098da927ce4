"""Note all that some objects hold, and later tell what has changed in it.

Objects of one type and depth are read together, as flat lists, so a million records cost no Python call each.
"""

import copy
import operator
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain, compress, count, islice
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from toolkit.core.own_code import OwnCode
from toolkit.core.variables.contents import LARGE, SMALL, bytes_of, contents_of, mark_of, position_of
from toolkit.core.variables.parts import (
    ABSENT,
    ATOMS,
    CONTENTS,
    ITEMS,
    MAPPINGS,
    MODULE_TABLES,
    NAMES,
    SCOPES,
    SETS,
    WHOLE,
    Kind,
    itself,
    kind_of,
    put,
    step_to,
    used_by,
    variable_behind,
)

# A glance sees only the length and a sample of a longer container, and only so many objects of a type and depth.
_ITEMS_AT_A_GLANCE, MANY = 256, 10_000
# With more changed keys, a mapping has changed as a whole.
_MOST_KEYS = 64


class Rows(NamedTuple):
    """One side of several objects, end to end. A sequence has no keys."""

    lengths: list[int]
    keys: list[Any]
    values: list[Any]

    @classmethod
    def read(cls, things: list[Any], view: Callable[[Any], Any], is_keyed: bool) -> "Rows":
        views = things if view is itself else list(map(view, things))
        items = list(chain.from_iterable(views))
        if not is_keyed:
            return cls(list(map(len, views)), [], items)
        return cls(list(map(len, views)), items, list(chain.from_iterable(map(dict.values, views))))


@dataclass
class Table:
    things: list[Any]
    side: str
    view: Callable[[Any], Any]
    is_keyed: bool
    rows: Rows = field(init=False)

    def __post_init__(self) -> None:
        self.rows = Rows.read(self.things, self.view, self.is_keyed)

    @cached_property
    def starts(self) -> Sequence[int]:
        return array("q", accumulate(self.rows.lengths, initial=0))

    @cached_property
    def places(self) -> dict[int, int]:
        """By id, where each object first lies among the values."""
        values = self.rows.values
        if ATOMS.issuperset(map(type, values)):
            return {}
        return dict(zip(map(id, reversed(values)), reversed(range(len(values))), strict=True))

    def differing(self) -> Iterator[tuple[Any, Any, Any]]:
        """Each object that is not as it was, with its former and its present side."""
        old, new = self.rows, Rows.read(self.things, self.view, self.is_keyed)
        rows: Iterable[int] = range(len(self.things))
        if old.lengths == new.lengths:
            places = chain(_places_that_differ(old.values, new.values), _places_that_differ(old.keys, new.keys))
            if not (rows := sorted({bisect_right(self.starts, place) - 1 for place in places})):
                return
        new_starts = self.starts if old.lengths == new.lengths else [0, *accumulate(new.lengths)]
        for row in rows:
            thing, before, now = self.things[row], slice(*self.starts[row : row + 2]), slice(*new_starts[row : row + 2])
            sides = old.keys[before], old.values[before], new.keys[now], new.values[now]
            if not (_are_same(sides[1], sides[3]) and _are_same(sides[0], sides[2])):
                if self.is_keyed:
                    yield thing, dict(zip(*sides[:2], strict=True)), dict(zip(*sides[2:], strict=True))
                else:
                    yield thing, sides[1], sides[3]


class Place(NamedTuple):
    """Where an object was first met. `step` is None for a set's member or a dict's key, to which no path leads."""

    holder: Any
    side: str
    key: Any
    step: str | int | None


@dataclass(frozen=True, slots=True)
class Change:
    """For a change of contents, `old` and `new` are their marks."""

    holder: Any
    side: str
    key: Any
    old: Any
    new: Any

    @property
    def slot(self) -> tuple[int, Any]:
        holder, key = variable_behind(self.holder, self.key) if self.side == NAMES else (self.holder, self.key)
        return id(holder), key


class Snapshot:
    """Nothing is seen inside an object whose id is in `closed`.

    A `glance` is quick enough for every step, and may miss a few changed items among many. If `narrow`, a method of
    the experiment's leads only to the attributes that it uses.
    """

    def __init__(
        self,
        own: OwnCode,
        roots: dict[str, Any],
        closed: Iterable[int] = (),
        glance: bool = False,
        narrow: bool = False,
    ) -> None:
        self.own, self._closed, self._glance, self._narrow = own, set(closed), glance, narrow
        self._roots = dict(roots)
        # By id, the depth at which each object was met.
        self.depths: dict[int, int] = {}
        self.groups: list[list[Any]] = []
        self.tables: list[Table] = []
        self._marks: list[tuple[list[Any], Callable[[Any], object], list[object]]] = []
        self._levels: list[list[Table]] = []
        self._copies: dict[int, Any] = {}
        self._walk()

    def __contains__(self, thing: Any) -> bool:
        return id(thing) in self.depths

    def of_type(self, kind: type) -> list[Any]:
        return [each for group in self.groups if issubclass(type(group[0]), kind) for each in group]

    def functions(self) -> list[FunctionType]:
        """The experiment's own."""
        return [each for each in self.of_type(FunctionType) if self.own.has_namespace(each.__globals__)]

    @property
    def is_large(self) -> bool:
        """Whether it takes more than a few hundredths of a second."""
        marked = (each for things, _, _ in self._marks for each in things)
        return sum(len(each.rows.values) for each in self.tables) > 10 * MANY or sum(map(bytes_of, marked)) > 4 * LARGE

    def changes(self, quickly: bool = False) -> list[Change]:
        """If `quickly`, large arrays and objects that are one among many are passed over."""
        found: dict[tuple[int, Any], Change] = {}
        for table in self.tables:
            if not (quickly and len(table.things) > MANY):
                for thing, old, new in table.differing():
                    for change in _changes_in(thing, table.side, old, new):
                        found.setdefault(change.slot, change)
        changes = list(found.values())
        for things, mark, marks in self._marks:
            for thing, old in zip(things, marks, strict=True) if not (quickly and len(things) > MANY) else ():
                if old is not None and not (quickly and bytes_of(thing) > 4 * LARGE):
                    new = mark(thing)
                    if new is not None and not (_are_same(old, new) if mark is _sample else old == new):
                        changes.append(Change(thing, ITEMS if mark is _sample else CONTENTS, WHOLE, old, new))
        return changes

    def keep_copies(self, changing: Iterable[Any] | None = None) -> "Snapshot":
        """For `undo`. Given `changing`, any other array is copied only if it is small."""
        wanted = self.depths if changing is None else set(map(id, changing))
        for things, mark, marks in self._marks:
            for thing, old in zip(things, marks, strict=True):
                if mark in (_sample, position_of) or old is None:
                    continue
                if id(thing) in wanted or (len(things) <= MANY and 0 <= _size_of(thing) <= SMALL):
                    contents = contents_of(thing)
                    self._copies[id(thing)] = contents.clone() if isinstance(thing, Tensor) else copy.deepcopy(contents)
        return self

    def undo(self, changes: Iterable[Change]) -> list[Change]:
        """Returns those that cannot be undone."""
        left = []
        for change in changes:
            thing = change.holder
            if change.side == CONTENTS and id(thing) in self._copies:
                put(thing, CONTENTS, WHOLE, self._copies[id(thing)])
            elif isinstance(change.old, Sample) and isinstance(thing, list) and len(thing) > change.old[0]:
                put(thing, ITEMS, change.old[0], [])
            elif change.side == CONTENTS or isinstance(change.old, Sample):
                left.append(change)
            else:
                put(thing, change.side, change.key, change.old)
        return left

    def place_of(self, thing: Any) -> Place:
        """A root's holder is None."""
        level = self._levels[self.depths[id(thing)]]
        table, position = next((each, each.places[id(thing)]) for each in level if id(thing) in each.places)
        row = bisect_right(table.starts, position) - 1
        holder, place = table.things[row], position - table.starts[row]
        if table.side == "members":
            return Place(holder, ITEMS, WHOLE, None)
        key = table.rows.keys[position] if table.is_keyed else place
        if holder is self._roots:
            return Place(None, NAMES, key, key)
        is_beside_keys = table.side == NAMES and isinstance(holder, dict)
        return Place(holder, table.side, key, f".{key}" if is_beside_keys else step_to(key, place))

    def lineage(self, thing: Any) -> list[Place]:
        """From its root, or from the last variable on the way."""
        places = [self.place_of(thing)]
        while places[-1].holder is not None and not isinstance(places[-1].holder, SCOPES):
            places.append(self.place_of(places[-1].holder))
        return places[::-1]

    def way_to(self, change: Change) -> list[Place]:
        last = [] if change.key is WHOLE else [Place(change.holder, change.side, change.key, None)]
        return last if last and isinstance(change.holder, SCOPES) else self.lineage(change.holder) + last

    def name_of(self, thing: Any) -> str:
        return self.spell(Change(thing, CONTENTS, WHOLE, None, None))

    def spell(self, change: Change) -> str:
        """As the experiment would write it, such as `model.head.count`."""
        text, is_in_a_table = "", False
        for _, side, key, _ in self.way_to(change):
            if key in (*MODULE_TABLES, "__class__", "__func__", "__self__") and side == NAMES:
                pass
            elif side == NAMES or is_in_a_table:
                text += f".{key}"
            else:
                text += f"[{key!r}]" if type(key) in ATOMS else "[...]"
            is_in_a_table = side == NAMES and key in MODULE_TABLES
        return text.lstrip(".")

    def _walk(self) -> None:
        level, members = [Table([self._roots], NAMES, dict, True)], list[Table]()
        while level or members:
            if not level:  # last, since an object is better known by a place that has a path
                level, members = members, []
            self._levels.append(level)
            by_type, level = self._first_met_in(level), []
            for kind, things in by_type.items():
                self.groups.append(things)
                things = things[:MANY] if self._glance else things
                if self._closed and not self._closed.isdisjoint(map(id, things)):
                    things = [each for each in things if id(each) not in self._closed]
                if things:
                    self._read(things, self._kind_of(kind), level, members)

    def _first_met_in(self, level: list[Table]) -> dict[type, list[Any]]:
        """By type. This is the one Python loop over all values."""
        depths, depth, by_type = self.depths, len(self._levels) - 1, defaultdict(list)
        for table in level:
            for thing in table.rows.values:
                if (kind := type(thing)) not in ATOMS and (key := id(thing)) not in depths:
                    depths[key] = depth
                    by_type[kind].append(thing)
        return by_type

    def _read(self, things: list[Any], kind: Kind, level: list[Table], members: list[Table]) -> None:
        if kind.has_contents or kind.is_iterator:
            mark = position_of if kind.is_iterator else _glance_at if self._glance else mark_of
            self._marks.append((things, mark, list(map(mark, things))))
        if kind.names:
            level.append(table := Table(things, NAMES, kind.names, True))
            self.tables.append(table)
            if kind.native:  # the class may hold state too
                level.append(Table(things[:1], NAMES, _class_of, True))
        if kind.items:
            if self._glance and (long := [each for each in things if _is_long(each, kind)]):
                self._marks.append((long, _sample, list(map(_sample, long))))
                things = [each for each in things if not _is_long(each, kind)]
            table = Table(things, ITEMS, kind.items, kind.native in MAPPINGS)
            if kind.native not in (tuple, frozenset):
                self.tables.append(table)
            if kind.native not in SETS:
                level.append(table)
            if kind.native in SETS or not ATOMS.issuperset(map(type, table.rows.keys)):
                members.append(Table(things, "members", kind.items, False))

    def _kind_of(self, kind: type) -> Kind:
        usual = kind_of(kind, self.own)
        if self._narrow and kind is MethodType and (names := usual.names):
            return Kind(lambda each: used_by(each) if self.own.has_definition(each) else names(each))
        return usual


class Sample(list[Any]):
    """A long container's length, and then some of its items."""


def is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in ATOMS and repr(old) == repr(new))


def common_length(old: list[Any], new: list[Any]) -> int:
    """How many items both begin with."""
    suspects = _places_that_differ(old, new)
    return next((place for place in suspects if not is_same(old[place], new[place])), min(len(old), len(new)))


def _changes_in(thing: Any, side: str, old: Any, new: Any) -> list[Change]:
    if isinstance(old, dict):
        pairs = ((key, old.get(key, ABSENT), new.get(key, ABSENT)) for key in old | new)
        changes = [Change(thing, side, *each) for each in pairs if not is_same(*each[1:])]
        # A dict's order is state too, as in a cache that drops its oldest entry.
        is_in_order = side == NAMES or _are_same([key for key in old | new if key in new], list(new))
        if side == NAMES or (is_in_order and len(changes) <= _MOST_KEYS):
            return changes
    return [Change(thing, side, WHOLE, old, new)]


def _places_that_differ(old: list[Any], new: list[Any]) -> Iterator[int]:
    """By identity, which is quick."""
    return compress(count(), map(operator.is_not, old, new))


def _are_same(old: Any, new: Any) -> bool:
    return len(old) == len(new) == common_length(old, new)


def _is_long(thing: Any, kind: Kind) -> bool:
    size = thing.size * (thing.dtype == object) if kind.has_contents else kind.native.__len__(thing)
    return bool(size > _ITEMS_AT_A_GLANCE)


def _sample(thing: Collection[Any]) -> Sample:
    if type(thing) in (list, tuple):
        return Sample([len(thing), *thing[:: len(thing) // _ITEMS_AT_A_GLANCE + 1]])  # type: ignore[index]
    items = dict.values(thing) if isinstance(thing, dict) else getattr(thing, "flat", thing)
    return Sample([len(thing), *islice(items, _ITEMS_AT_A_GLANCE)])


def _size_of(thing: Any) -> int:
    """-1 for a data frame or its like, which may be large."""
    return bytes_of(thing) if isinstance(thing, Tensor | np.ndarray) else -hasattr(thing, "shape")


def _glance_at(thing: Any) -> object:
    return mark_of(thing, glance=True)


def _class_of(thing: Any) -> dict[str, Any]:
    return {"__class__": type(thing)}
