"""Whether two runs came to the same result, and if not, what differs in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from toolkit.record.batches import first_difference
from toolkit.record.checkpoints import Checkpoint
from toolkit.record.diff.compare import differing_tensors, first_differing_values, first_divergent_step, tensor_digests
from toolkit.record.diff.sizes import TensorSizes, tensor_sizes
from toolkit.record.diff.written import Comparison, Written, compare_written
from toolkit.record.folder import FINISHED, RunFolder
from toolkit.record.formats import Format
from toolkit.record.logged import differing_values, is_ignored
from toolkit.record.summary import Summary


@dataclass(frozen=True)
class Results:
    a: Summary
    b: Summary
    # Whether the weights were compared at each step. If not, the logged values stand in for them.
    by_fingerprint: bool
    first_divergent_step: int | None
    # The first step at which a logged value differs, and those values.
    first_differing_values: tuple[int, dict[str, tuple[Any, Any]]] | None
    # The checkpoints that were compared, and what differs among their tensors.
    checkpoint_step: int | None
    tensor_count: int
    tensors: list[str]
    outputs: Comparison
    tensor_sizes: TensorSizes
    # The latest values that differ, if both runs end at one step.
    last_differing_values: dict[str, tuple[Any, Any]]
    # For two portable runs, the first step with other batches or rates, and which of the two differ.
    other_inputs: tuple[int, str] | None

    @property
    def differ(self) -> bool:
        found = self.first_differing_values or self.tensors or self.outputs.unequal
        ends_otherwise = self.a.step != self.b.step or len(self.unfinished) == 1
        return bool(found) or self.first_divergent_step is not None or ends_otherwise

    @property
    def unfinished(self) -> list[str]:
        """A run may fail after its last step, and then lacks its evaluation."""
        return [key for key, run in (("A", self.a), ("B", self.b)) if run.status != FINISHED]


def compare_results(a: Summary, b: Summary, ignore: Sequence[str]) -> Results:
    """`ignore` holds globs of the metrics and output files that are expected to differ, such as timings."""
    values = first_differing_values(a.folder, b.folder, ignore, a.step if a.step == b.step else None)
    same_kind = Format(a.format_version).has_plain_fingerprint == Format(b.format_version).has_plain_fingerprint
    by_fingerprint = same_kind and bool(a.fingerprint and b.fingerprint)
    logged_step = values[0] if values else None
    step = first_divergent_step(a.folder, b.folder) if by_fingerprint else logged_step
    pair = _telling_checkpoints(a.folder, b.folder, sorted({*a.checkpoints} & {*b.checkpoints}), step)
    tensors = differing_tensors(*pair) if pair else []
    last = differing_values(a.latest_as_stored, b.latest_as_stored) if values and a.step == b.step else {}
    return Results(
        a,
        b,
        by_fingerprint=by_fingerprint,
        first_divergent_step=step,
        first_differing_values=values,
        checkpoint_step=pair[0].step if pair else None,
        tensor_count=len(tensor_digests(pair[0]) | tensor_digests(pair[1])) if pair else 0,
        tensors=tensors,
        outputs=compare_written(Written.of(a.folder), Written.of(b.folder), ignore),
        tensor_sizes=tensor_sizes(*pair, tensors) if pair else TensorSizes(),
        last_differing_values={name: each for name, each in last.items() if not is_ignored(name, ignore)},
        other_inputs=first_difference(a.folder, b.folder),
    )


def _telling_checkpoints(
    a: RunFolder, b: RunFolder, steps: list[int], divergent_step: int | None
) -> tuple[Checkpoint, Checkpoint] | None:
    """The earliest pair that differs, where a fault has spread least. If none does, and no step, the last pair."""
    pairs = [(a.checkpoints.at(step), b.checkpoints.at(step)) for step in steps]
    differing = (pair for pair in pairs if pair[0].index["digest"] != pair[1].index["digest"])
    return next(differing, pairs[-1] if pairs and divergent_step is None else None)
