"""Which of an experiment's `run.steps` loops is running, and what a start from a checkpoint restores at each."""

from pathlib import Path

from toolkit.core.checkpoint.restore import Restore
from toolkit.core.checkpoint.state import Progress, RunState
from toolkit.core.context import Context
from toolkit.errors import ToolkitError
from toolkit.protocol.job import TRAIN
from toolkit.record.checkpoints import TRAINING_STATE, Checkpoint
from toolkit.record.earlier_loops import prefix_of


class BeyondTheCheckpoint(BaseException):
    """An evaluation has come to a loop of which its checkpoint holds nothing, and so ends there."""


class Loops:
    """A loop before the checkpoint's own is skipped: its end is restored, and the code after it runs again.

    So each loop begins from the same state in every process, and all that precedes it counts as its set-up.
    """

    def __init__(self, context: Context, state: RunState) -> None:
        self._context, self._state, path = context, state, context.job.checkpoint
        self._checkpoint = Checkpoint.in_folder(Path(path)) if path else None
        self._stored_ends = self._checkpoint.earlier_loops if self._checkpoint else []
        # The last step of each loop before the present one.
        self.ends: list[int] = []

    @property
    def number(self) -> int:
        return len(self.ends) + 1

    @property
    def start(self) -> int:
        """The step that the present loop follows. Steps count through the whole run."""
        return self.ends[-1] if self.ends else 0

    @property
    def is_skipped(self) -> bool:
        return len(self.ends) < len(self._stored_ends)

    @property
    def is_restored(self) -> bool:
        return self._checkpoint is not None and len(self.ends) <= len(self._stored_ends)

    def go_to_next(self, step: int, total: int) -> None:
        if total and self._context.job.mode != TRAIN and not self.is_skipped:
            self._context.notify(f"The checkpoint is of loop {self.number}, so what follows later loops is not run.")
            raise BeyondTheCheckpoint
        self.ends.append(step)

    def restore(self, total: int) -> Progress:
        """`total` is the step at which the loop is to end."""
        assert self._checkpoint
        if not self.is_skipped:
            return Restore(self._context, self._state, self._checkpoint).apply(total)
        progress = Progress(self.start, self.start)  # a loop without steps has no checkpoint
        if self._stored_ends[len(self.ends)] > self.start:
            progress = Restore(self._context, self._state, self._checkpoint, prefix_of(self.number)).apply(total)
        if total != progress.total:
            self._context.notify(f"Loop {self.number} is over, so it keeps its {progress.step - self.start} steps.")
        return progress

    def load_best_again(self, step: int) -> int:
        """What `run.load_best` loaded after the skipped loop that ended at `step`. Returns its step."""
        assert self._checkpoint
        prefix = prefix_of(self._stored_ends.index(step) + 1, is_best=True)
        if f"{prefix}{TRAINING_STATE}.json" not in self._checkpoint.index["files"]:
            return step
        return Restore(self._context, self._state, self._checkpoint, prefix).weights_alone()

    def require_the_checkpoints_loop(self) -> None:
        """The experiment has returned. An evaluation may choose to do that early."""
        if self.is_skipped and self._context.job.mode == TRAIN:
            raise ToolkitError(
                f"The checkpoint is of loop {len(self._stored_ends) + 1}, but the experiment returned before it. It "
                "must come to the same run.steps loops at each start. Undo what has changed that."
            )
