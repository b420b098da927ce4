"""Find the line to quote in a message about a variable. No verdict depends on it."""

from collections.abc import Iterable
from types import CodeType, FrameType

from toolkit.core.own_code import quote
from toolkit.core.variables.parts import MODULE_TABLES, NAMES
from toolkit.core.variables.snapshot import Change, Snapshot
from toolkit.system.bytecode import names_used


def line_that_changes(snapshot: Snapshot, change: Change) -> str:
    way = snapshot.way_to(change)
    is_named = [each.side == NAMES for each in way]
    names = [each.key for place, each in enumerate(way) if is_named[place] or way[place - 1].key in MODULE_TABLES]
    return line_that_sets(snapshot, reversed(names))


def line_that_sets(snapshot: Snapshot, names: Iterable[str]) -> str:
    """For the first of `names` that a loop or a function of the experiment's refers to. Empty if there is none."""
    frames: list[FrameType] = snapshot.of_type(FrameType)
    stretches = [(each.f_code, names_used(each.f_code, each.f_lasti)) for each in frames]
    running = {each.f_code for each in snapshot.own.frames()}
    codes: list[CodeType] = [each.__code__ for each in snapshot.functions()]
    stretches += [(each, names_used(each)) for each in codes if each not in running and each.co_name != "__init__"]
    for name in names:
        uses = [
            (not is_set, code.co_filename, line)
            for code, used in stretches
            for each, is_set, line in used
            if each == name
        ]
        if uses:
            return quote(*min(uses, key=lambda use: use[0])[1:])
    return ""
