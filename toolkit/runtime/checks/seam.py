"""A resume proves itself: it takes steps that the earlier process also took, and must come to the same weights."""

import json

from toolkit.errors import ToolkitError
from toolkit.launcher.folder_watch import FolderWatch
from toolkit.record.folder import RunFolder
from toolkit.record.metrics import Row, replay_mismatch, rows, rows_from
from toolkit.runtime.context import Context


class Seam:
    """Rank 0's. The evidence stays in a file until it has been met, so that a refused resume is refused again."""

    def __init__(self, context: Context, restored_step: int | None) -> None:
        """Make it before the rows that follow the checkpoint are dropped."""
        self._context, self._restored_step = context, restored_step
        folder = RunFolder.pinned(FolderWatch.in_rank(context.job).anchor)
        self._path = folder.seam
        self._evidence: dict[int, Row] = {}
        if restored_step is not None and not (context.job.changed or context.job.extended):
            found = [*rows(self._path), *rows_from(folder.metrics, restored_step + 1)]
            self._evidence = {row["step"]: _telling(row) for row in found if row["step"] > restored_step}
        self._store()

    def compare(self, row: Row, left_early: bool) -> None:
        if (earlier := self._evidence.get(row["step"])) is None:
            return
        goes_on = max(self._evidence) > row["step"] if left_early else False
        if mismatch := replay_mismatch(earlier, _telling(row)) or (goes_on and "the loop ends, where it went on"):
            self._refuse(f"step {row['step']} differs from what the earlier process made of it ({mismatch})")
        if mismatch or row["step"] + 1 not in self._evidence:
            self._evidence = {}
            self._store()

    def add(self, row: Row) -> None:
        """A step beyond the checkpoint of a stop."""
        self._evidence[row["step"]] = _telling(row)
        self._store()

    def _refuse(self, finding: str) -> None:
        if not self._context.job.allow_changes:
            raise ToolkitError(
                f"After the resume from step {self._restored_step}, {finding}. Something that the steps depend on is "
                "not in the checkpoint, such as an iterator or a library's object, or is not seeded. Pass it to "
                f"run.track, and train anew; `toolkit verify --locate {self._context.job.run_dir}` helps to "
                "find it. To go on without the guarantee, resume with --allow-changes."
            )
        self._context.accept_change(finding)

    def _store(self) -> None:
        if self._evidence:
            partial = self._path.with_suffix(".partial")
            partial.write_text("".join(json.dumps(row) + "\n" for _, row in sorted(self._evidence.items())))
            partial.replace(self._path)
        else:
            self._path.unlink(missing_ok=True)


def _telling(row: Row) -> Row:
    """Any other value may be a timing. The weights are enough where there are any."""
    names = ["fingerprint"] if "fingerprint" in row else [name for name in row if name.endswith("loss")]
    return {"step": row["step"], **{name: row[name] for name in names}}
