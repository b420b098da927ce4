"""Note what some objects hold, and later tell what has changed in them."""

import heapq
import itertools
import operator
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch import nn

from toolkit.runtime.own_code import OwnCode
from toolkit.runtime.tensors import SCALARS
from toolkit.runtime.variables.contents import (
    COLLECTIONS,
    bytes_of,
    has_contents,
    is_iterator,
    mark_of,
    position_of,
    set_contents,
)
from toolkit.runtime.variables.parts import ABSENT, MODULE_TABLES, SEQUENCES, parts_of, put

# The key of a change to an object's contents, and not to one of its slots.
CONTENTS: Any = object()
# The items of a longer container are data: it is seen which ones it holds, and not what happens inside them.
_MOST_ITEMS, _MOST_AT_A_GLANCE = 10_000, 256
# Beyond so many objects, those that are one among many in nested containers are left out.
_MOST_OBJECTS, _AMONG_MANY = 50_000, 2_000
_DEEPEST_OF_ANY_KIND = 5
_SCOPES = (FrameType, FunctionType, ModuleType)


@dataclass(slots=True)
class Seen:
    thing: Any
    parent: "Seen | None"
    # Its key in the parent, or its place there if the key is no text.
    step: str | int
    parts: dict[Any, Any] | None = None
    items: list[Any] | None = None
    mark: object = None

    def lineage(self) -> list["Seen"]:
        return [*(self.parent.lineage() if self.parent else []), self]

    @property
    def spelling(self) -> str:
        return Change(self, CONTENTS, None, None).spelling


@dataclass(frozen=True)
class Change:
    holder: Seen
    key: Any
    old: Any
    new: Any

    @property
    def spelling(self) -> str:
        """As the experiment would write it, such as `model.head.count`."""
        return "".join(text for text, _ in self._steps()).lstrip(".")

    def name(self, own: OwnCode) -> str:
        """The last part of the spelling that the experiment's code has a name for. An attribute keeps its dot."""
        named = [(text, holder) for text, holder in self._steps() if text[0] == "." and _is_named_by(holder, own)]
        return "".join(text[isinstance(holder, _SCOPES) :] for text, holder in named[-1:])

    def undo(self) -> None:
        """As far as it can be: the old contents of an array or a generator are not kept."""
        if self.key is not CONTENTS:
            put(self.holder.thing, self.key, self.old)
        elif self.holder.items is not None:
            set_contents(self.holder.thing, self.old)
        elif type(self.holder.thing) is list:
            del self.holder.thing[self.old[0] :]

    def is_own(self, own: OwnCode) -> bool:
        """Whether the slot is the experiment's, and not one in which a library's object keeps its books."""
        owners = [holder for text, holder in self._steps() if text[0] == "."]
        return owners[-1] is None or _is_named_by(owners[-1], own)

    def _steps(self) -> list[tuple[str, Any]]:
        lineage = self.holder.lineage()
        keys = [each.step for each in lineage[1:]] + ([] if self.key is CONTENTS else [self.key])
        steps: list[tuple[str, Any]] = [(f".{lineage[0].step}", None)]
        for holder, key in zip(lineage, keys, strict=False):
            owner = holder.parent.thing if holder.parent and holder.step in MODULE_TABLES else holder.thing
            if isinstance(owner, _SCOPES):
                steps = []
            if isinstance(owner, (dict, *SEQUENCES)):
                steps.append((f"[{key!r}]" if isinstance(key, SCALARS) else "[...]", owner))
            elif key not in (*MODULE_TABLES, "__class__", "__func__", "__self__"):
                steps.append((f".{key}", owner))
        return steps


class Watch:
    """Nothing is seen inside an object whose id is in `closed`.

    A `glance` is quick enough for every step, and may miss a few changed items among many. With `any_object`, it
    also looks a little way into the objects of libraries.
    """

    def __init__(
        self, own: OwnCode, closed: Container[int] = (), glance: bool = False, any_object: bool = False
    ) -> None:
        self.own, self._closed, self._glance, self._any_object = own, closed, glance, any_object
        self.seen: dict[int, Seen] = {}

    def add(self, roots: dict[str, Any], largest_array: float = float("inf")) -> "Watch":
        """What is one among few comes first, so that a large data set cannot use up the limit."""
        order = itertools.count()
        waiting = [(1, next(order), Seen(thing, None, name)) for name, thing in roots.items()]
        while waiting:
            among, _, seen = heapq.heappop(waiting)
            if among > _AMONG_MANY and len(self.seen) > _MOST_OBJECTS:
                break
            if id(seen.thing) in self.seen or isinstance(seen.thing, SCALARS):
                continue
            self.seen[id(seen.thing)] = seen
            if id(seen.thing) not in self._closed:
                self._look_at(seen, largest_array)
                inside = steps_into(seen.parts if seen.items is None else seen.items)
                among *= max(1, len(inside)) if isinstance(seen.thing, (dict, *SEQUENCES)) else 1
                for step, part in inside:
                    if not isinstance(part, SCALARS):
                        heapq.heappush(waiting, (among, next(order), Seen(part, seen, step)))
        return self

    def changes(self, in_arrays: bool = True) -> Iterator[Change]:
        for seen in self.seen.values():
            if seen.parts is not None:
                now = self._parts(seen) or {}
                if not (_are_identical(now, seen.parts) and _are_identical(now.values(), seen.parts.values())):
                    for key in seen.parts | now:
                        if not _is_same(old := seen.parts.get(key, ABSENT), new := now.get(key, ABSENT)):
                            yield Change(seen, key, old, new)
            elif seen.items is not None and not _are_same(items := list(seen.thing), seen.items):
                yield Change(seen, CONTENTS, seen.items, items)
            is_compared = seen.mark is not None and (in_arrays or not has_contents(seen.thing))
            if is_compared and (mark := self._mark(seen.thing)) != seen.mark:
                yield Change(seen, CONTENTS, seen.mark, mark)

    @contextmanager
    def undoing(self, select: Callable[[Iterator[Change]], list[Change]] = list) -> Iterator[list[Change]]:
        """At the block's end the selected changes are put back. They are then in the list that this yields."""
        changes: list[Change] = []
        yield changes
        changes += select(self.changes())
        for change in changes:
            change.undo()

    def functions(self) -> list[FunctionType]:
        """The experiment's own, of those that were met."""
        things = (seen.thing for seen in self.seen.values())
        return [each for each in things if type(each) is FunctionType and self.own.has_namespace(each.__globals__)]

    def modules(self) -> list[Seen]:
        return [seen for seen in self.seen.values() if issubclass(type(seen.thing), nn.Module)]

    def _look_at(self, seen: Seen, largest_array: float) -> None:
        thing, kind = seen.thing, type(seen.thing)
        if has_contents(thing):
            seen.mark = self._mark(thing) if bytes_of(thing) <= largest_array else None
        elif issubclass(kind, (dict, *SEQUENCES, *COLLECTIONS)) and self._glance and len(thing) > _MOST_AT_A_GLANCE:
            seen.mark = self._mark(thing)
        elif issubclass(kind, (*SEQUENCES, *COLLECTIONS)):
            seen.items = list(thing)
        else:
            seen.parts = self._parts(seen)
            if seen.parts is None and is_iterator(thing):
                seen.mark = self._mark(thing)

    def _parts(self, seen: Seen) -> dict[Any, Any] | None:
        return parts_of(seen.thing, self.own, self._any_object and len(seen.lineage()) <= _DEEPEST_OF_ANY_KIND)

    def _mark(self, thing: Any) -> object:
        if has_contents(thing):
            return mark_of(thing, self._glance)
        if is_iterator(thing):
            return position_of(thing)
        spread = thing[:: len(thing) // _MOST_AT_A_GLANCE + 1] if type(thing) in (list, tuple) else thing
        sample = itertools.islice(spread.values() if isinstance(spread, dict) else spread, _MOST_AT_A_GLANCE)
        return len(thing), [repr(each) if isinstance(each, SCALARS) else id(each) for each in sample]


def steps_into(content: dict[Any, Any] | list[Any] | None) -> list[tuple[str | int, Any]]:
    if not content or len(content) > _MOST_ITEMS:
        return []
    if isinstance(content, list):
        return list(enumerate(content))
    return [(key if isinstance(key, str) else place, part) for place, (key, part) in enumerate(content.items())]


def _is_named_by(holder: Any, own: OwnCode) -> bool:
    return isinstance(holder, (*_SCOPES, type)) or any(map(own.has_definition, type(holder).__mro__))


def _are_identical(now: Any, before: Any) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _are_same(now: list[Any], before: list[Any]) -> bool:
    return _are_identical(now, before) or (len(now) == len(before) and all(map(_is_same, now, before)))


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, SCALARS) and repr(old) == repr(new))
