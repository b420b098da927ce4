"""Leave out what stands around a table's data: Markdown, further headers and totals."""

import re
from collections import Counter
from itertools import takewhile
from pathlib import Path

from toolkit.experiments.notices import notify

NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_FENCE = re.compile(r"\s*(`{3,}|~{3,})[\w ]*\s*")
_RULE = re.compile(r"(?=.*[-=]{3})[-=+|:,;\s]*")
# One word with no punctuation, in a script that has spaces.
_NAME = re.compile(r"(?![\u0e00-\u0e7f\u3040-\u9fff]{4})\w[\w-]*:?")
_TOTAL = re.compile(r"((grand |sub ?)?totals?|sum)( rows| count)?[\s:=(]*(\d[\d.,]*( rows| sentences)?\)?)?", re.I)
_MISSING = {"", "-", "?", "na", "n/a", "nan", "none", "null"}
_MOST_WORDS_AMONG_NUMBERS = 5

# The number of the line on which it ends, and its cells.
Row = tuple[int, list[str]]


def without_markdown(lines: list[str], path: Path) -> str:
    """A file that was pasted from a page or a chat. Each line keeps its number, and a table's bars become tabs."""
    fences = [index for index, line in enumerate(lines) if _FENCE.fullmatch(line)]
    kept = range(len(lines))
    if len(fences) == 2 and 2 * (fences[1] - fences[0]) > sum(bool(line.strip()) for line in lines):
        kept = range(*fences)
        if any(line.strip() for line in lines[: fences[0]] + lines[fences[1] + 1 :]):
            notify(f"Only what stands between the two code fences of {path} is read.")
    rules = {index for index, line in enumerate(lines) if _RULE.fullmatch(line)}
    if any("|" in lines[index] for index in rules):
        lines = [re.sub(r"\s*(?<!\\)\|\s*", "\t", line.strip().strip("|")).replace("\\|", "|") + "\n" for line in lines]
    marks = rules.union(fences)
    return "".join(line if index in kept and index not in marks else "\n" for index, line in enumerate(lines))


def data_rows(rows: list[Row], column: int, path: Path, header: list[str] | None = None) -> list[Row]:
    """`column` has the sentences. Headers come first, and again where files were joined. Totals come last."""
    distinct = {tuple(cells) for _, cells in rows}
    widest = max(map(len, distinct), default=0)
    counts = {index: Counter(each[index] for each in distinct if index < len(each)) for index in range(widest)}
    others = {index: _Column(each) for index, each in counts.items() if index != column}

    def describes(row: Row) -> bool:
        cells = row[1]
        has_name = any(map(_NAME.fullmatch, cells[column : column + 1]))
        return any(others[index].stands_out(cell, has_name) for index, cell in enumerate(cells) if index != column)

    def is_total(row: Row) -> bool:
        cells = row[1]
        is_named = any(_TOTAL.fullmatch(cell) and counts[index][cell] == 1 for index, cell in enumerate(cells))
        return is_named or describes(row)

    top, bottom = list(takewhile(describes, rows)), list(takewhile(is_total, reversed(rows)))
    trimmings = {_folded(cells) for cells in (header or [], *(cells for _, cells in top + bottom))}
    if left_out := [str(number) for number, cells in rows if _folded(cells) in trimmings]:
        listed = ", ".join(left_out[:5]) + (" and others" if left_out[5:] else "")
        notify(f"These lines of {path} are read as headers or totals, and are left out: {listed}.")
    return [row for row in rows if _folded(row[1]) not in trimmings]


class _Column:
    """One of those beside the sentences, from how often it holds each value."""

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts
        words = [each for each in counts if not NUMBER.fullmatch(each) and each.casefold() not in _MISSING]
        repeated = [count for count in counts.values() if count > 1]
        numbers = sum(count for each, count in counts.items() if NUMBER.fullmatch(each))
        self._has_numbers = len(words) <= _MOST_WORDS_AMONG_NUMBERS and 2 * numbers >= counts.total()
        self._label_count = len(repeated) if 2 * sum(repeated) > counts.total() else 0

    def stands_out(self, cell: str, is_beside_a_name: bool) -> bool:
        """It is the only one of its kind: a word among numbers, or a new label for what is no sentence."""
        if self._counts[cell] > 1 or cell.casefold() in _MISSING:
            return False
        if NUMBER.fullmatch(cell):
            return is_beside_a_name and self._label_count > 1
        return self._has_numbers or (is_beside_a_name and self._label_count > 0)


def _folded(cells: list[str]) -> tuple[str, ...]:
    return tuple(map(str.casefold, cells))
