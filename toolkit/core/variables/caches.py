"""What a data set fills in while it is loaded, and can fill in again. No checkpoint holds that."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from toolkit.core.own_code import OwnCode
from toolkit.core.variables.contents import bytes_of, has_contents, mark_of
from toolkit.core.variables.parts import ABSENT, NAMES, SCOPES, WHOLE
from toolkit.core.variables.snapshot import Change, Snapshot

# A dict with more keys is a table, and with fewer a record whose fields have roles of their own.
_MOST_FIELDS = 16


class Slots:
    """Places that were seen to change, and their like: the same attribute of a class's other objects, or other rows."""

    def __init__(self) -> None:
        # The holders are kept, so that their ids stay theirs.
        self._holders: dict[object, Any] = {}

    def add(self, snapshot: Snapshot, changes: Iterable[Change]) -> None:
        self._holders |= {each: change.holder for change in changes for each in _likenesses(snapshot, change)}

    def has(self, snapshot: Snapshot, change: Change) -> bool:
        return bool(self._holders) and any(each in self._holders for each in _likenesses(snapshot, change))


class Caches(Slots):
    def __init__(self, own: OwnCode) -> None:
        super().__init__()
        self._own = own
        # By id, each array that loading has put in a slot, and its mark at that time.
        self._arrays: dict[int, tuple[Any, object]] = {}

    def add(self, snapshot: Snapshot, changes: Iterable[Change]) -> None:
        super().add(snapshot, changes := list(changes))
        arrays = (
            each.new for each in changes if each.side == NAMES and has_contents(type(each.new)) and bytes_of(each.new)
        )
        self._arrays |= {id(each): (each, mark_of(each)) for each in arrays}

    def can_fill_in(self, snapshot: Snapshot, change: Change) -> bool:
        """Not an array that has been edited since it was loaded."""
        is_edited = id(change.new) in self._arrays and self._arrays[id(change.new)][1] != mark_of(change.new)
        return self.has(snapshot, change) and not is_edited

    @contextmanager
    def filled_in(self, data: Any) -> Iterator[None]:
        """A stretch in which `data` is only read, so whatever changes in it is a cache."""
        snapshot = Snapshot(self._own, {"data": data}, narrow=True)
        yield
        self.add(snapshot, snapshot.changes())


def _likenesses(snapshot: Snapshot, change: Change) -> Iterator[object]:
    holder, key = change.holder, change.key
    if change.side == NAMES:
        yield change.slot if isinstance(holder, (*SCOPES, type)) else (type(holder), key)
        return
    is_field = type(key) is str and len(holder) <= _MOST_FIELDS
    # A dict that has gained one key will gain others.
    own_key = key if is_field and change.old is not ABSENT else WHOLE
    yield id(holder), own_key
    way = snapshot.lineage(holder)[::-1]
    depth, (owner, _, name, _) = next((depth, place) for depth, place in enumerate(way) if place.side == NAMES)
    if owner is not None and not isinstance(owner, SCOPES):
        yield type(owner), name, depth, key if depth and is_field else own_key
