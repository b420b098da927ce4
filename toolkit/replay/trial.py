"""Replay a window, in as many processes as it has restores, for as long as its weights are as recorded."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice, pairwise
from pathlib import Path

from toolkit.config.keys import Config
from toolkit.config.toolkit_keys import CheckpointKeys, toolkit_keys
from toolkit.errors import ToolkitError
from toolkit.launcher.supervisor import Outcome
from toolkit.record.checkpoints import Checkpoint, Checkpoints
from toolkit.record.folder import FAILED, FINISHED, INTERRUPTED, RunFolder
from toolkit.record.inheritance import begin_at_branch_point, pass_on, pass_on_branch_point, pass_on_weights
from toolkit.record.logged import logged, replay_mismatch
from toolkit.record.metrics import Row, rows_backwards, rows_from
from toolkit.replay.outputs import likely_outputs
from toolkit.replay.plan import Window
from toolkit.replay.replayer import Replayer

_KEEP_ALL = 1000


@dataclass(frozen=True)
class Trial:
    window: Window
    folder: RunFolder
    # The steps after which its processes began, and the step that it reached.
    starts: list[int]
    step: int
    # How its last process ended, and whether the whole window ran.
    outcome: Outcome
    complete: bool
    # The step at which it left the record, and how.
    departure: tuple[int, str] | None

    def rows(self, folder: RunFolder | None = None) -> Iterator[Row]:
        """What was logged over the steps that ran: by this replay, or by the run in `folder`."""
        first, window = self.window.first, self.window
        begin = first + 1 if 0 < first < window.last else first
        return logged(folder or self.folder, begin, self.step, window.evaluates and self.complete)

    def why_it_ended(self) -> str:
        return f"The replay ended at step {self.step}, before its window did. {self.outcome.report or ''}".rstrip()


def run_trial(
    replayer: Replayer,
    window: Window,
    folder: RunFolder,
    settings: Config,
    traced: bool = False,
    clock_origin: float | None = None,
    is_kept: bool = True,
) -> Trial:
    """A `folder` that `is_kept` becomes a whole run, so it also gets what the original has inherited."""
    window = replace(window, after=window.after or replayer.origin)
    history, after = replayer.history, window.after
    if window.first == window.last == history.last_step and not history.finished:
        raise ToolkitError(f"{replayer.original.path} holds no step of its own to replay. Resume it first.")
    starts = [window.first, *sorted(filter(window.crosses, {*window.restores, *history.extensions}))]
    with folder.owned() as lock:
        if is_kept:
            pass_on_weights(replayer.original, folder)
        if is_kept and replayer.origin:
            pass_on_branch_point(replayer.original, folder)
            begin_at_branch_point(folder, replayer.original, replayer.origin.step)
        if after:
            begin_after(replayer, after, folder, settings, with_best=not is_kept and after.step < window.last)
        for first, until in pairwise([*starts, window.last]):
            final = first == starts[-1]
            runs_out = window.evaluates if final else until in history.earlier_ends
            layout, stop = asdict(window.layout), None if runs_out else until
            outcome = replayer.run(folder, lock, after, stop, settings | layout, traced and final, clock_origin)
            row = next((row for row, _, _ in rows_backwards(folder.metrics)), {"step": first})
            step, departure = row["step"], None
            recorded = next(rows_from(replayer.original.metrics, step), {}) if step > first else row
            if mismatch := replay_mismatch(recorded, row, replayer.is_bitwise):
                departure = step, mismatch
            elif step < until and outcome.status == FINISHED:
                departure = step + 1, f"the replay left its loop after step {step}, and the original went on"
            after = folder.checkpoints.at(until)
            ended_well = outcome.status == FINISHED if runs_out else outcome.status != FAILED
            if not (complete := not departure and step == until and ended_well):
                break
    if outcome.status == INTERRUPTED and not (complete or departure):
        raise KeyboardInterrupt  # a signal ended it, so no further replay is to begin
    return Trial(window, folder, starts, step, outcome, complete, departure)


def begin_after(replayer: Replayer, after: Checkpoint, folder: RunFolder, settings: Config, with_best: bool) -> None:
    """Give `folder` the outputs that the original had at `after`, and perhaps its best checkpoint up to there."""
    if with_best:
        earlier = Checkpoints(after.path.parent).best_first(toolkit_keys(settings).checkpoint, up_to=after.step)
        sound = (each for each in earlier if not each.damage())
        pass_on(islice(sound, 1), folder.checkpoints)
    (replayer.outputs_at.get(after.path) or likely_outputs(after)[0]).copy_to(folder.output)


@contextlib.contextmanager
def scratch_trial(
    replayer: Replayer, window: Window, traced: bool = False, clock_origin: float | None = None, save_at: int = 0
) -> Iterator[Trial]:
    settings = scratch_settings(replayer, window, save_at)
    with tempfile.TemporaryDirectory(prefix="toolkit-verify-") as scratch:
        yield run_trial(replayer, window, RunFolder(Path(scratch)), settings, traced, clock_origin, is_kept=False)


def scratch_settings(replayer: Replayer, window: Window, save_at: int = 0) -> Config:
    """Only the saves at which a process ends are made, that of step `save_at`, and any that `run.load_best` needs."""
    saves = CheckpointKeys(every=save_at, minutes=None, keep=_KEEP_ALL, best_metric=None)
    if _may_load_best(replayer, window):
        recorded = replayer.original.read_keys().checkpoint
        saves = replace(recorded, every=save_at, minutes=None, keep=1, keep_every=save_at or None)
    return {"console": "file", "tensorboard": False, "checkpoint": asdict(saves)}


def _may_load_best(replayer: Replayer, window: Window) -> bool:
    """A look at the code spares all other runs the saves. A library's call shows in a loop's last checkpoint."""
    history = replayer.history
    leaves_the_loop = window.evaluates or history.has_several_loops or any(map(window.crosses, history.earlier_ends))
    recorded = (each.read_bytes() for each in replayer.original.source.rglob("*.py"))
    code = replayer.edits.contents.values() if replayer.edits else recorded
    has_loaded = any("own_row" in each.index for each in replayer.original.checkpoints.newest_first())
    return leaves_the_loop and (has_loaded or any(b"load_best" in each for each in code))
