"""A run's logged values and its result, step by step, and the names that plainly measure the machine."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from itertools import takewhile
from typing import Any

from toolkit.record.files import read_json
from toolkit.record.folder import RunFolder
from toolkit.record.metrics import Row, rows_from
from toolkit.record.values import shorten, spell

RESULT = "result"
_MEASURE = (
    r"time|times|timing|timestamp|elapsed|duration|runtime|walltime|wallclock|eta|throughput|fps|sps"
    r"|sec|secs|second|seconds|ms|millis|milliseconds|minutes|hours|per s|it s"
    r"|memory|mem|rss|vram|world size|nproc|num ranks|workers|hostname|pid"
)
# What may stand beside a measure. Any other word, as in `time_error` or `survival_time`, may make it a result.
_QUALIFIER = (
    r"per|s|in|num|total|mean|avg|max|peak|wall|clock|remaining|used|allocated|reserved|[kmg]i?b|bytes"
    r"|(?:step|iter|iteration|it|epoch|sample|token|image|ray|frame|example|update)s?|batch|batches"
    r"|train|training|val|eval|test|data|load|loading|forward|backward|optimizer|gpu|cpu|cuda|perf|sys|system|result"
)
_MACHINE = re.compile(rf"(?:(?:{_QUALIFIER}) )*(?:{_MEASURE})(?: (?:{_MEASURE}|{_QUALIFIER}))*")


@cache
def measures_the_machine(name: str) -> bool:
    return _MACHINE.fullmatch(" ".join(re.findall(r"[^\W\d_]+", name.lower()))) is not None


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


def describe_change(name: str, old: Row, new: Row) -> str:
    was, now = (shorten(spell(row[name]), 60) if name in row else "absent" for row in (old, new))
    return f"{name} was {was}, is {now}"


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if value and isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{name}.{key}", item)
    else:
        yield name, value
