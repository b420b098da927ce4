"""Read runs from Python: `toolkit.open_run` and `toolkit.find_runs`. Nothing here writes, or runs a record's code."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.config.paths import typed_place
from toolkit.errors import ToolkitError
from toolkit.record.find import RUNS, find_run, folder_at, known_as, runs_at_or_under
from toolkit.record.folder import RunFolder
from toolkit.record.summary import Summary


@dataclass(frozen=True, repr=False, eq=False)
class RunRecord(Summary):
    """A run as it stood when it was opened. `metrics` and `weights` read the folder anew at each call."""

    def weights(self, name: str = "model", checkpoint: str | int = "best") -> dict[str, Any]:
        """The whole `state_dict` of a learner's model or a tracked module, on the CPU and checked for damage.

        `checkpoint` is "best" (the last, if no step logged the metric), "last" or a step.
        """
        from toolkit.core.stored_weights import read_weights  # it imports torch

        self.folder.refresh()
        return read_weights(self.folder, name, str(checkpoint))


def open_run(run: str | os.PathLike[str]) -> RunRecord:
    """Read a run from its folder, archive or URL, or under ./runs by the start of its id or as "latest"."""
    return _open(find_run(_as_text(run, "open_run", "a run folder, the start of a run's id, or 'latest'")))


def find_runs(folder: str | os.PathLike[str] = "runs") -> list[RunRecord]:
    """The runs in `folder`, at any depth, oldest first. One that cannot be read is left out with a warning."""
    root = typed_place(_as_text(folder, "find_runs", "a folder that holds runs"))
    if isinstance(root, Path) and not root.exists() and root != RUNS:
        raise ToolkitError(f"'{root}' is not a folder. Give a folder that holds runs.")
    found = []
    for each in runs_at_or_under([root]):
        try:
            found.append(_open(each))
        except (ToolkitError, OSError) as error:
            warnings.warn(f"A run is left out: {error}", stacklevel=2)
    return sorted(found, key=lambda run: run.created)


def _open(folder: RunFolder) -> RunRecord:
    """By its absolute path, since a notebook may change its working folder later."""
    place = known_as(folder)
    return RunRecord.read(folder_at(place.absolute() if isinstance(place, Path) else place))


def _as_text(value: object, function: str, wanted: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ToolkitError(f"{function} got {value!r}, but takes text or a path: {wanted}.")
    return os.fsdecode(value)
