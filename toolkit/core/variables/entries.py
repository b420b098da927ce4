"""One change that the loop has made, as a checkpoint holds it."""

from typing import Any, NamedTuple

from toolkit.core.variables.contents import changed_blocks, contents_of
from toolkit.core.variables.encoding import ByValue
from toolkit.core.variables.parts import ABSENT, CONTENTS, WHOLE
from toolkit.core.variables.snapshot import Change, common_length


class Entry(NamedTuple):
    holder: Any
    # The name of the holder's type. Another rank may have None where rank 0 has a list.
    kind: str
    side: str
    key: Any
    value: Any
    # The number that the set-up had put there, by which a changed setting is told.
    was: str | None = None
    # A mapped function left it behind, so with other inputs it may be out of date.
    is_cache: bool = False

    def stored(self) -> tuple[Any, ...]:
        key, value = (() if each is mark else (each,) for each, mark in ((self.key, WHOLE), (self.value, ABSENT)))
        return self.holder, self.kind, self.side, self.was, self.is_cache, len(key), *key, *value

    @classmethod
    def from_stored(cls, holder: Any, kind: str, side: str, was: Any, is_cache: bool, keys: int, *rest: Any) -> "Entry":
        return cls(holder, kind, side, rest[0] if keys else WHOLE, rest[-1] if rest[keys:] else ABSENT, was, is_cache)


def entry_of(change: Change) -> Entry:
    """Of a large array only the changed blocks, with its shape as `was`, and of a list only the new end."""
    holder, key, value, was = change.holder, change.key, change.new, None
    if change.side == CONTENTS:
        if has_advanced(change):
            value = iter(())  # which cannot be saved
        elif (blocks := changed_blocks(holder, change.old, change.new)) is not None:
            value, was = {offset: ByValue(each) for offset, each in blocks.items()}, str(tuple(holder.shape))
        elif hasattr(value := contents_of(holder), "dtype"):
            value = ByValue(value)
    elif key is WHOLE and isinstance(holder, list):
        key = common_length(change.old, value)
        value = value[key:]
    elif type(change.old) in (int, float):
        was = repr(change.old)
    return Entry(holder, type(holder).__name__, change.side, key, value, was)


def has_advanced(change: Change) -> bool:
    """Whether its holder is an iterator, or a file that serves as one. Only their marks are lists."""
    return change.side == CONTENTS and isinstance(change.new, list)
