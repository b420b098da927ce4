"""Checked access to the JSON files that describe cameras."""

import json
import reprlib
import sys
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from toolkit import ToolkitError

# Loose enough for matrices that were printed with two decimals.
ROTATION_TOLERANCE = 0.02


class Entry:
    """A JSON object that knows its place, for messages."""

    def __init__(self, fields: object, place: str) -> None:
        if not isinstance(fields, dict):
            raise ToolkitError(f"{place} is {reprlib.repr(fields)}, but must be a JSON object. Correct it.")
        self.fields: dict[str, Any] = fields
        self.place = place

    def value(self, key: str) -> Any:
        if key not in self.fields:
            raise ToolkitError(f"{self.place} has no '{key}', which the format requires. Add it.")
        return self.fields[key]

    def number(self, key: str, default: float | None = None) -> float:
        value = self.value(key) if default is None else self.fields.get(key, default)
        if not _is_number(value):
            raise self.refusal(key, "a finite number")
        return float(value)

    def homogeneous_matrix(self, key: str, size: int) -> NDArray[np.float64]:
        rows = self.value(key)
        if not (_is_list(rows, size) and all(_is_list(row, size) and all(map(_is_number, row)) for row in rows)):
            raise self.refusal(key, f"{size} rows of {size} finite numbers")
        last_row = [0] * (size - 1) + [1]
        if not np.allclose(rows[-1], last_row, atol=1e-4):
            raise self.refusal(key, f"a list of rows, not columns, whose last is {last_row}")
        return np.array(rows, dtype=np.float64)

    def rigid_motion(self, key: str) -> NDArray[np.float64]:
        matrix = self.homogeneous_matrix(key, 4)
        rotation = matrix[:3, :3]
        if not np.allclose(rotation @ rotation.T, np.eye(3), atol=ROTATION_TOLERANCE) or np.linalg.det(rotation) < 0:
            raise self.refusal(key, "a rotation and a translation, with no scale, shear or mirror")
        return matrix

    def refusal(self, key: str, rule: str) -> ToolkitError:
        found = reprlib.repr(self.fields[key])
        return ToolkitError(f"{self.place}: '{key}' is {found}, but must be {rule}. Correct it.")


def read_json(path: Path) -> Entry:
    try:
        # Given bytes, `json` handles a byte-order mark and UTF-16 itself.
        return Entry(json.loads(path.read_bytes()), str(path))
    except (OSError, ValueError, RecursionError) as error:
        raise ToolkitError(f"{path} is not readable as JSON ({error}). Repair or restore it.") from error


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


def _is_list(value: object, length: int) -> bool:
    return isinstance(value, list) and len(value) == length
