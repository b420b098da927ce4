"""A run's logged values and its result, step by step, and the one comparison of two rows."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Any

from toolkit.record.files import read_json
from toolkit.record.folder import RunFolder
from toolkit.record.metrics import LOOP, Row, rows_from
from toolkit.record.values import shorten, spell

RESULT = "result"


def is_ignored(name: str, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(each, glob) for glob in globs for each in (name, name.removeprefix(f"{RESULT}.")))


def logged(folder: RunFolder, first: int, last: int, with_result: bool) -> Iterator[Row]:
    """A row for each step from `first` to `last`. The result joins the last, under names such as `result.score`."""
    rows = takewhile(lambda row: row["step"] <= last, rows_from(folder.metrics, first))
    row = next(rows, None)
    for step in range(first, last + 1):
        values = {"step": step}
        if row and row["step"] == step:
            values, row = row, next(rows, None)
        if step == last and with_result and folder.result.exists():
            values |= dict(_leaves(RESULT, read_json(folder.result)))
        yield values


def differing_names(a: Row, b: Row) -> list[str]:
    """Also those that only one row has. Spellings are compared, since NaN differs from itself and -0.0 equals 0.0."""
    return [name for name in a | b if repr(a.get(name, ...)) != repr(b.get(name, ...))]


def differing_values(a: Row, b: Row) -> dict[str, tuple[Any, Any]]:
    """Of the names that both rows have."""
    return {name: (a[name], b[name]) for name in differing_names(a, b) if name in a and name in b}


def telling_part(row: Row) -> Row:
    """The weights' fingerprint or, without one, the losses.

    Any other value may be a timing, or be logged again after the loop, which a rank cannot tell.
    """
    names = ["fingerprint"] if "fingerprint" in row else [name for name in row if name.endswith("loss")]
    return {name: row[name] for name in ("step", LOOP, *names) if name in row}


def replay_mismatch(recorded: Row, replayed: Row, is_bitwise: bool = True) -> str | None:
    """How a replayed step differs from its record, if it does in its telling part."""
    if recorded.get("step") != replayed["step"]:
        return "the original ended before it"
    if not (is_bitwise and differing_values(telling_part(replayed), recorded)):
        return None
    names = (name for name in differing_values(replayed, recorded) if name.endswith("loss") or name == "fingerprint")
    return "; ".join(describe_change(name, recorded, replayed) for name in names)


def describe_change(name: str, old: Row, new: Row) -> str:
    was, now = (shorten(spell(row[name]), 60) if name in row else "absent" for row in (old, new))
    return f"{name} was {was}, is {now}"


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if value and isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{name}.{key}", item)
    else:
        yield name, value
