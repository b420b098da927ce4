"""Where two runs' results part: the first step that differs, and the tensors that do."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain
from typing import Any

from toolkit.record.checkpoints import TENSOR_DIGESTS, Checkpoint
from toolkit.record.files import read_json
from toolkit.record.folder import RunFolder
from toolkit.record.logged import differing_values, is_ignored, logged
from toolkit.record.metrics import Row, unequal_rows
from toolkit.record.provenance.source import differing


def first_divergent_step(a: RunFolder, b: RunFolder) -> int | None:
    """The first step of both runs after which their weights differ. A step that only one has is no difference."""
    for row_a, row_b in unequal_rows(a.metrics, b.metrics, trust_fingerprints=True):
        if "fingerprint" in differing_values(row_a, row_b):
            return int(row_a["step"])
    return None


def first_differing_values(
    a: RunFolder, b: RunFolder, ignore: Sequence[str], shared_end: int | None
) -> tuple[int, dict[str, tuple[Any, Any]]] | None:
    """The first step at which a metric that both runs logged differs, with those values. `ignore` holds globs.

    If both end at one step, the `shared_end`, then what they returned counts as logged there.
    """

    @cache
    def counts(name: str) -> bool:
        return name != "fingerprint" and not is_ignored(name, ignore)

    pairs: Iterable[tuple[Row, Row]] = unequal_rows(a.metrics, b.metrics)
    if shared_end is not None:
        pairs = chain(pairs, zip(*(logged(each, shared_end, shared_end, True) for each in (a, b)), strict=True))
    for row_a, row_b in pairs:
        if values := {name: pair for name, pair in differing_values(row_a, row_b).items() if counts(name)}:
            return row_a["step"], values
    return None


def differing_tensors(a: Checkpoint, b: Checkpoint) -> list[str]:
    """The names of the tensors that differ, or that only one checkpoint has."""
    return differing(tensor_digests(a), tensor_digests(b))


def tensor_digests(checkpoint: Checkpoint) -> dict[str, str]:
    digests: dict[str, str] = read_json(checkpoint.file(TENSOR_DIGESTS))
    return digests
