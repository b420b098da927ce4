"""A resume proves itself: it takes steps that the earlier process also took, and must come to the same state.

The weights may not move for many steps, so the loop's tensors, arrays and integers are compared too. So are the
batches and the learning rates of a portable run that has moved to another machine.
"""

import json
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np

from toolkit.checks.batches import BatchLog
from toolkit.checks.clocks import Clocks
from toolkit.checks.overtime import Overtime, exit_as_interrupted
from toolkit.config.guarantee import RECORDED
from toolkit.core.checkpoint.state import RunState
from toolkit.core.context import Context
from toolkit.core.loop import Loop
from toolkit.core.plugins import Hook, Plugin
from toolkit.core.variables.caches import Slots
from toolkit.core.variables.digest import TIMES
from toolkit.core.variables.snapshot import Change
from toolkit.errors import ToolkitError, abbreviate
from toolkit.launcher.folder_watch import FolderWatch
from toolkit.record.batches import cause_after_a_move, what_differs
from toolkit.record.checkpoints import Checkpoint
from toolkit.record.folder import SECOND_LOOK, RunFolder
from toolkit.record.logged import replay_mismatch, telling_part
from toolkit.record.metrics import Row, begins_a_loop, rows, rows_from

# The newest checkpoint may not reach the disk, or be damaged there.
_CHECKPOINTS_WITH_EVIDENCE = 3
_MOST_VARIABLES = 200
_VARIABLES, _TIMED, _BATCHES = "variables", "timed", "batches_and_rates"


class SeamCheck(Plugin):
    """It leaves evidence after each checkpoint and after a stop, and meets the evidence that it finds."""

    def __init__(
        self, context: Context, state: RunState, clocks: Clocks, leftovers: Slots, batches: BatchLog | None
    ) -> None:
        self._context, self._state, self._clocks, self._leftovers = context, state, clocks, leftovers
        self._batches = batches
        self._seam: _Seam | None = None
        self._overtime: Overtime | None = None
        self._follows_a_checkpoint = self._lacks_variables = False

    def loop_began(self, loop: Loop) -> None:
        context, self._loop, checkpoint = self._context, loop, self._context.job.checkpoint
        if context.world.rank == 0:
            self._seam = _Seam(context, loop.step if checkpoint else None, self._digests, self._clocks, self._batches)
            self._follows_a_checkpoint = checkpoint is not None
            self._lacks_variables = checkpoint is not None and not Checkpoint.in_folder(Path(checkpoint)).has_variables

    def step_ended(self, row: Row, left_early: bool) -> Hook | None:
        if self._overtime:
            return self._end_step_after_the_stop(self._overtime, row, left_early)
        if self._seam:
            self._seam.compare(row, left_early)
            if self._follows_a_checkpoint:
                self._seam.add(row, follows_a_stop=False)
        self._follows_a_checkpoint, self.sees_every_call = False, self._seam is not None and self._seam.has_evidence
        return None

    def saving(self) -> None:
        self._follows_a_checkpoint = self.sees_every_call = True
        if self._lacks_variables and (names := self._variables_begun_afresh()):
            self._lacks_variables = False
            change = f"a checkpoint of 0.1.0 holds none of the loop's variables, so {abbreviate(names)} began afresh"
            self._context.events.change(change)
            self._context.notify(f"The run's guarantee is now '{RECORDED}': {change}.")

    def stopping(self) -> bool:
        self._overtime = Overtime(self._context.job, self._loop.step)
        return True

    def finished(self, result: object) -> None:
        if self._seam:
            self._seam.close()

    def _end_step_after_the_stop(self, overtime: Overtime, row: Row, left_early: bool) -> Hook:
        if self._seam:
            self._seam.add(row, follows_a_stop=True)
        if any((yield left_early or row["step"] == self._loop.total or overtime.is_over(row["step"]))):
            if left_early:  # Python would drop the exception, and the evaluation would run
                exit_as_interrupted()
            overtime.end()

    def _changes(self, quickly: bool) -> list[Change]:
        variables = self._state.variables
        return [each for each in variables.changes(quickly) if not self._leftovers.has(variables.snapshot, each)]

    def _digests(self) -> dict[str, list[int]]:
        """By variable: of its tensors, arrays and integers, and of those among them that cannot be timings."""
        variables, never = self._state.variables, (*TIMES, str, bytes)
        return {
            name: [variables.digest(each, never), variables.digest(each, (*never, int, np.int64))]
            for each in islice(self._changes(quickly=True), _MOST_VARIABLES)
            if "[...]" not in (name := variables.snapshot.spell(each)) and not isinstance(each.new, never)
        }

    def _variables_begun_afresh(self) -> list[str]:
        """Apart from the loop's own counter, and from timings."""
        variables, step = self._state.variables, self._loop.step
        changed = (each for each in self._changes(quickly=False) if not (type(each.new) is int and each.new == step))
        values = {variables.snapshot.spell(each): each.new for each in changed} | variables.kept_by_the_loop()
        return [name for name, value in values.items() if not (self._clocks.were_read and isinstance(value, TIMES))]


class _Seam:
    """Rank 0's. The evidence stays in a file until it has been met, so that a refused resume is refused again."""

    def __init__(
        self,
        context: Context,
        restored_step: int | None,
        digests: Callable[[], dict[str, list[int]]],
        clocks: Clocks,
        batches: BatchLog | None,
    ) -> None:
        """Make it before the rows that follow the checkpoint are dropped."""
        self._context, self._restored_step, self._digests = context, restored_step, digests
        self._clocks, self._batches = clocks, batches
        folder = RunFolder.pinned(FolderWatch.in_rank(context.job).anchor)
        self._path = folder.seam
        # What the earlier process left, and what this one leaves.
        self._evidence: dict[int, Row] = {}
        self._own: list[Row] = []
        self._timings: set[str] = set()
        if restored_step is not None and not (context.job.changed or context.job.extended):
            for row in (*map(telling_part, rows_from(folder.metrics, restored_step + 1)), *rows(self._path)):
                if row["step"] > restored_step:
                    self._evidence[row["step"]] = self._evidence.get(row["step"], {}) | row
            for row in rows_from(folder.batches, restored_step + 1):
                self._evidence.get(row["step"], {}).setdefault(_BATCHES, row)
        self._store()

    @property
    def has_evidence(self) -> bool:
        return bool(self._evidence)

    def compare(self, row: Row, left_early: bool) -> None:
        if (earlier := self._evidence.get(row["step"])) is None:
            return
        later = [step for step in self._evidence if step > row["step"]] if left_early else []
        goes_on = bool(later) and not begins_a_loop(row, self._evidence[min(later)])
        inputs = self._differing_inputs(earlier)
        mismatch = f"in its {inputs}" if inputs else replay_mismatch(telling_part(earlier), telling_part(row))
        mismatch = mismatch or self._differing_variables(earlier)
        if mismatch := mismatch or (goes_on and "the loop ends, where it went on") or None:
            self._refuse(f"step {row['step']} differs from what the earlier process made of it ({mismatch})", inputs)
        if mismatch or row["step"] + 1 not in self._evidence:
            self._evidence = {}
            self._store()

    def add(self, row: Row, follows_a_stop: bool) -> None:
        """The first step after a checkpoint, or any beyond that of a stop."""
        digests = self._digests()
        if digests or follows_a_stop:  # the record has the row itself
            own = telling_part(row) | ({_VARIABLES: digests, _TIMED: self._clocks.were_read} if digests else {})
            own |= {_BATCHES: self._batches.of_this_step()} if self._batches else {}
            self._own = [*self._own[1 - _CHECKPOINTS_WITH_EVIDENCE :], own]
            self._store()

    def close(self) -> None:
        """The last checkpoint is on the disk."""
        self._own = []
        self._store()

    def _differing_inputs(self, earlier: Row) -> str | None:
        """On the same machine the weights decide, since a batch may also hold what does not count, such as a timing."""
        if not (self._batches and self._context.job.moved):
            return None
        return what_differs(earlier.get(_BATCHES, {}), self._batches.of_this_step())

    def _differing_variables(self, earlier: Row) -> str | None:
        if _VARIABLES not in earlier:
            return None
        # Once a clock has been read, an integer may be a timing too.
        is_timed, now = earlier[_TIMED] or self._clocks.were_read, self._digests()
        then = {name: each[is_timed] for name, each in earlier[_VARIABLES].items() if name not in self._timings}
        differing = {
            name: each[is_timed] for name, each in now.items() if then.get(name, each[is_timed]) != each[is_timed]
        }
        if differing and is_timed and SECOND_LOOK not in earlier:
            earlier[SECOND_LOOK] = differing
            self._store()
            raise ToolkitError(f"The resume starts once more, to see whether {abbreviate(differing)} holds timings.")
        # Lost state goes wrong in the same way in each resume, and a timing does not.
        names = [name for name, each in differing.items() if not is_timed or earlier[SECOND_LOOK].get(name) == each]
        self._timings |= differing.keys()
        return f"in {abbreviate(map(repr, names))}" if names else None

    def _refuse(self, finding: str, inputs: str | None) -> None:
        job = self._context.job
        if job.moved and not job.allow_changes:
            raise ToolkitError(
                f"After the resume from step {self._restored_step}, {finding}. The run has moved "
                f"({'; '.join(job.moved)}). {cause_after_a_move(inputs)}. Nothing is lost: resume it on a machine "
                "like the earlier one, with the earlier versions. To go on here without the guarantee, resume with "
                "--allow-changes."
            )
        if not job.allow_changes:
            raise ToolkitError(
                f"After the resume from step {self._restored_step}, {finding}. Something that the steps depend on is "
                "not in the checkpoint, such as an object of native code. Give it a state_dict, pass it to "
                f"run.track, and train anew; `toolkit verify --locate {job.run_dir}` helps to "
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
