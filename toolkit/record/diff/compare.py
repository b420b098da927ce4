"""Where two runs' results part: the first step that differs, and the tensors that do."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from toolkit.record.checkpoints import TENSOR_DIGESTS, Checkpoint
from toolkit.record.files import read_json
from toolkit.record.folder import RunFolder
from toolkit.record.metrics import Row, unequal_rows


def first_divergent_step(a: RunFolder, b: RunFolder) -> int | None:
    """The first step of both runs after which their weights differ. A step that only one has is no difference.

    Rows that hold no fingerprint, as an unmodified script's, are compared by the values that both logged.
    """
    for row_a, row_b in unequal_rows(a.metrics, b.metrics, trust_fingerprints=True):
        step: int = row_a["step"]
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

    for row_a, row_b in unequal_rows(a.metrics, b.metrics):
        if values := {name: pair for name, pair in _differing_values(row_a, row_b).items() if counts(name)}:
            return row_a["step"], values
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
