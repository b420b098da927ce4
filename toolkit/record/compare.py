"""Where two runs' results part: the first step that differs, and the tensors that do."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from toolkit.record.checkpoints import TENSOR_DIGESTS, Checkpoint
from toolkit.record.files import read_json
from toolkit.record.folder import RunFolder
from toolkit.record.metrics import Row, parse_row

_BLOCK = 2**18
_STEP, _FINGERPRINT = b'{"step": ', b'"fingerprint": "'


def first_divergent_step(a: RunFolder, b: RunFolder) -> int | None:
    """The first step of both runs after which their weights differ. A step that only one has is no difference.

    Rows that hold no fingerprint, as an unmodified script's, are compared by the values that both logged.
    """
    for step, line_a, line_b in _unequal_lines(a.metrics, b.metrics):
        fingerprint = _fingerprint_of(line_a)
        if fingerprint and fingerprint == _fingerprint_of(line_b):
            continue
        row_a, row_b = parse_row(line_a) or {}, parse_row(line_b) or {}
        if "fingerprint" in row_a and "fingerprint" in row_b:
            if row_a["fingerprint"] != row_b["fingerprint"]:
                return step
        elif step > 0 and _differing_values(row_a, row_b):  # row 0 is the set-up's, not a step's
            return step
    return None


def first_differing_values(
    a: RunFolder, b: RunFolder, ignore: Sequence[str] = ()
) -> tuple[int, dict[str, tuple[Any, Any]]] | None:
    """The first step at which a metric that both runs logged differs, with those values. `ignore` holds globs."""

    @cache
    def counts(name: str) -> bool:
        return name != "fingerprint" and not any(fnmatchcase(name, pattern) for pattern in ignore)

    for step, line_a, line_b in _unequal_lines(a.metrics, b.metrics):
        values = _differing_values(parse_row(line_a) or {}, parse_row(line_b) or {})
        if values := {name: pair for name, pair in values.items() if counts(name)}:
            return step, values
    return None


def differing_tensors(a: Checkpoint, b: Checkpoint) -> list[str]:
    """The names of the tensors that differ, or that only one checkpoint has."""
    in_a, in_b = tensor_digests(a), tensor_digests(b)
    return sorted(name for name in in_a.keys() | in_b.keys() if in_a.get(name) != in_b.get(name))


def tensor_digests(checkpoint: Checkpoint) -> dict[str, str]:
    digests: dict[str, str] = read_json(checkpoint.path / TENSOR_DIGESTS)
    return digests


def _differing_values(a: Row, b: Row) -> dict[str, tuple[Any, Any]]:
    # NaN differs from itself; its spelling does not.
    return {
        name: (value, b[name])
        for name, value in a.items()
        if name in b and value != b[name] and repr(value) != repr(b[name])
    }


def _unequal_lines(a: Path, b: Path) -> Iterator[tuple[int, bytes, bytes]]:
    """Each step that both files have and spell differently. Parsing is left to the caller, since it is the cost."""
    if not (a.exists() and b.exists()):
        return
    start = _end_of_equal_lines(a, b)
    lines_b = _lines(b, start)
    step_b, line_b = -1, b""
    for step, line_a in _lines(a, start):
        while step_b < step:
            if (following := next(lines_b, None)) is None:
                return
            step_b, line_b = following
        if step_b == step and line_a != line_b:
            yield step, line_a, line_b


def _end_of_equal_lines(a: Path, b: Path) -> int:
    end = 0
    with a.open("rb") as file_a, b.open("rb") as file_b:
        while (block := file_a.read(_BLOCK) + file_a.readline()) and block == file_b.read(len(block)):
            end += len(block)
    return end


def _lines(path: Path, start: int) -> Iterator[tuple[int, bytes]]:
    with path.open("rb") as file:
        file.seek(start, os.SEEK_SET)
        for line in file:
            digits = line[len(_STEP) : line.find(b",")]
            if line.startswith(_STEP) and line.endswith(b"}\n") and digits.isdigit():
                yield int(digits), line
            elif row := parse_row(line):
                yield row["step"], line


def _fingerprint_of(line: bytes) -> bytes:
    start = line.rfind(_FINGERPRINT)
    return line[start : line.find(b'"', start + len(_FINGERPRINT))] if start >= 0 else b""
