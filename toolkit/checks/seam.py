"""A resume proves itself: it takes steps that the earlier process also took, and must come to the same state.

The weights may not move for many steps, so the loop's tensors, arrays and integers are compared too.
"""

import json
from collections.abc import Callable

from toolkit.core.context import Context
from toolkit.errors import ToolkitError, abbreviate
from toolkit.launcher.folder_watch import FolderWatch
from toolkit.record.folder import RunFolder
from toolkit.record.logged import replay_mismatch, telling_part
from toolkit.record.metrics import Row, rows, rows_from

# The newest checkpoint may not reach the disk, or be damaged there.
_CHECKPOINTS_WITH_EVIDENCE = 3
_VARIABLES, _TIMED = "variables", "timed"


class Seam:
    """Rank 0's. The evidence stays in a file until it has been met, so that a refused resume is refused again."""

    def __init__(
        self, context: Context, restored_step: int | None, digests: Callable[[], dict[str, list[int]]]
    ) -> None:
        """Make it before the rows that follow the checkpoint are dropped."""
        self._context, self._restored_step, self._digests = context, restored_step, digests
        folder = RunFolder.pinned(FolderWatch.in_rank(context.job).anchor)
        self._path = folder.seam
        # What the earlier process left, and what this one leaves.
        self._evidence: dict[int, Row] = {}
        self._own: list[Row] = []
        if restored_step is not None and not (context.job.changed or context.job.extended):
            for row in (*map(telling_part, rows_from(folder.metrics, restored_step + 1)), *rows(self._path)):
                if row["step"] > restored_step:
                    self._evidence[row["step"]] = self._evidence.get(row["step"], {}) | row
        self._store()

    def compare(self, row: Row, left_early: bool) -> None:
        if (earlier := self._evidence.get(row["step"])) is None:
            return
        goes_on = max(self._evidence) > row["step"] if left_early else False
        mismatch = replay_mismatch(telling_part(earlier), telling_part(row)) or self._differing_variables(earlier)
        if mismatch := mismatch or (goes_on and "the loop ends, where it went on") or None:
            self._refuse(f"step {row['step']} differs from what the earlier process made of it ({mismatch})")
        if mismatch or row["step"] + 1 not in self._evidence:
            self._evidence = {}
            self._store()

    def add(self, row: Row, follows_a_stop: bool) -> None:
        """The first step after a checkpoint, or any beyond that of a stop."""
        digests = self._digests()
        if digests or follows_a_stop:  # the record has the row itself
            own = telling_part(row) | ({_VARIABLES: digests, _TIMED: self._context.clocks.were_read} if digests else {})
            self._own = [*self._own[1 - _CHECKPOINTS_WITH_EVIDENCE :], own]
            self._store()

    def close(self) -> None:
        """The last checkpoint is on the disk."""
        self._own = []
        self._store()

    def _differing_variables(self, earlier: Row) -> str | None:
        if _VARIABLES not in earlier:
            return None
        # Once a clock has been read, an integer may be a timing too.
        which, now = int(earlier[_TIMED] or self._context.clocks.were_read), self._digests()
        names = [
            name for name, digests in earlier[_VARIABLES].items() if now.get(name, digests)[which] != digests[which]
        ]
        return f"in {abbreviate(map(repr, names))}" if names else None

    def _refuse(self, finding: str) -> None:
        if not self._context.job.allow_changes:
            raise ToolkitError(
                f"After the resume from step {self._restored_step}, {finding}. Something that the steps depend on is "
                "not in the checkpoint, such as an object of native code. Give it a state_dict, pass it to "
                f"run.track, and train anew; `toolkit verify --locate {self._context.job.run_dir}` helps to "
                "find it. To go on without the guarantee, resume with --allow-changes."
            )
        self._context.accept_change(finding)

    def _store(self) -> None:
        if evidence := self._evidence | {row["step"]: row for row in self._own}:
            partial = self._path.with_suffix(".partial")
            partial.write_text("".join(json.dumps(row) + "\n" for _, row in sorted(evidence.items())))
            partial.replace(self._path)
        else:
            self._path.unlink(missing_ok=True)
