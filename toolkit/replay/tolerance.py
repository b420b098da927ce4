"""`verify --tolerance`: how far from the record do short replays land, on a machine that rounds otherwise?

Training magnifies a rounding error, so each window begins afresh from a recorded checkpoint.
"""

import glob
import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from toolkit.errors import abbreviate
from toolkit.record.diff.compare import differing_tensors, tensor_digests
from toolkit.record.diff.sizes import OPTIMIZER, WEIGHTS, size_of_values, tensor_sizes
from toolkit.record.logged import differing_names
from toolkit.record.metrics import Row
from toolkit.record.values import as_number
from toolkit.replay.plan import Window, named_layout, plan_window, sound_starts
from toolkit.replay.replayer import Replayer, Say
from toolkit.replay.trial import Trial
from toolkit.replay.verdict import IGNORED, Judge, Verdict

# A window is stretched up to twice as far to end at a checkpoint, where the tensors can be compared.
_STEPS = 10
_MOST_WINDOWS = 4
_MOST_NAMED = 40
_MOVED_BY_ROUNDING = (
    "The optimizer's state agrees, so their true gradient may be zero, as that of a bias before BatchNorm is. Adam "
    "moves such a weight by its rounding errors, and the running mean and the evaluation follow. If so, leave them out:"
)
_ENDS_ELSEWHERE = (
    "The loop ends at another step here. A value that differs can decide that, as in early stopping, even if it is "
    "ignored. To compare the steps before that, shorten the windows with --steps."
)
_FOLLOWS_THE_IGNORED = "The other tensors agree, so these values may only follow the ignored ones. If so, add:"


def plan_windows(replayer: Replayer, after: str | None, steps: int | None, say: Say) -> list[Window]:
    """From the start and from checkpoints that are spread over the run, and then through the evaluation."""
    history, checkpoints = replayer.history, replayer.original.checkpoints
    saved = [each.step for each in checkpoints.newest_first()]

    def short(window: Window) -> Window:
        first = window.first
        near = [] if steps else [step for step in saved if first < step <= first + 2 * _STEPS]
        last = min(max(near, default=first + (steps or _STEPS)), history.last_step)
        return Window(window.after, last, named_layout(replayer, first), history.finished and last == history.last_step)

    if after is not None:
        return [short(plan_window(replayer, after, steps, say))]
    windows: list[Window] = []
    for start in reversed(list(sound_starts(replayer, history.last_step))):
        window = short(Window(start, 0, named_layout(replayer, 0)))
        if not windows or window.first >= windows[-1].last:
            windows.append(window)
    if (count := len(windows)) > _MOST_WINDOWS:
        windows = [windows[place * (count - 1) // (_MOST_WINDOWS - 1)] for place in range(_MOST_WINDOWS)]
    last = checkpoints.at(history.last_step)
    if history.finished and not any(each.evaluates for each in windows) and not last.damage():
        windows.append(Window(last, last.step, named_layout(replayer, last.step), evaluates=True))
    return windows or [short(plan_window(replayer, "start", steps, say))]


class TolerantJudge(Judge):
    """Its verdicts are `equal` if all stays within the tolerance, and have the `sizes`."""

    def __init__(self, replayer: Replayer, ignore: Sequence[str], say: Say, tolerance: float) -> None:
        super().__init__(replayer, ignore, say)
        self._tolerance = tolerance
        # By name, the greatest magnitude in the window. A value that crosses zero is not judged by that one step.
        self._scales: dict[str, float] = {}

    def report(self, window: Window, verdict: Verdict) -> None:
        if sizes := sorted(verdict.sizes.items(), key=lambda pair: -pair[1]):
            self._say(f"Relative differences: {abbreviate((f'{name} {size:.2g}' for name, size in sizes), 12)}")
        if verdict.step is not None:
            self._say(f"That is beyond the tolerance of {self._tolerance:g}:")
        super().report(window, verdict)

    def judge(self, trial: Trial, unknowable: Collection[str] = ()) -> Verdict:
        verdict = super().judge(trial, unknowable)
        if trial.departure:  # under a tolerance, only the loop's end can be one
            verdict.complaints.insert(1, _ENDS_ELSEWHERE)
        return verdict

    def _describe_success(self, window: Window, verdict: Verdict) -> str:
        what = "every logged value" + (f", and the tensors of step {window.last}" if verdict.digest else "")
        return f"Within {self._tolerance:g} of the record: {what}."

    def _compare_values(self, trial: Trial, verdict: Verdict) -> None:
        pairs = list(zip(trial.rows(self._replayer.original), trial.rows(), strict=True))
        self._scales = defaultdict(float)
        for name, value in (item for pair in pairs for row in pair for item in row.items()):
            if (number := as_number(value)) is not None and math.isfinite(number):
                self._scales[name] = max(self._scales[name], abs(number))
        super()._compare_values(trial, verdict)
        passed_over = verdict.unknowable.union(*verdict.excused.values())
        for recorded, replayed in pairs:
            for name, size in self._sizes(recorded, replayed).items():
                if name not in passed_over and not self._excuse(trial, name, replayed):
                    verdict.sizes[name] = max(size, verdict.sizes.get(name, 0))

    def _names_that_differ(self, recorded: Row, replayed: Row) -> list[str]:
        return [name for name, size in self._sizes(recorded, replayed).items() if size > self._tolerance]

    def _sizes(self, recorded: Row, replayed: Row) -> dict[str, float]:
        """Other text, or a value that is missing, is beyond any tolerance."""
        found = {
            name: size_of_values(recorded.get(name), replayed.get(name), self._scales[name])
            for name in differing_names(recorded, replayed)
            if name != "fingerprint"
        }
        return {name: size.relative if size else math.inf for name, size in found.items()}

    def _compare_tensors(self, trial: Trial, verdict: Verdict) -> None:
        ours, theirs = (each.checkpoints.at(trial.step) for each in (trial.folder, self._replayer.original))
        if not (ours.index and theirs.index) or theirs.damage() or trial.step == trial.window.first > 0:
            return
        verdict.digest = ours.index["digest"] if tensor_digests(ours) else None
        differing = differing_tensors(theirs, ours)
        # Only by their full names, so that no pattern for logged values can excuse the weights.
        if ignored := set(differing).intersection(self._ignore):
            verdict.excused[IGNORED] |= ignored
        sizes = tensor_sizes(theirs, ours, (name for name in differing if name not in ignored))
        for part, size in sizes.by_part.items():
            verdict.sizes[part] = size.relative if size else math.inf
            if verdict.sizes[part] > self._tolerance:
                verdict.step, verdict.tensors_differ = trial.step if verdict.step is None else verdict.step, True
                how = f"by {size.relative:.2g}" if size else "in names, shapes or types"
                verdict.complaints.append(f"At step {trial.step}, the record's {part} and the replay's differ {how}.")
        # What every step logs is training's, which a weight without a gradient cannot move.
        counts = Counter(name for row in trial.rows(self._replayer.original) for name in row)
        of_evaluation = [glob.escape(name) for name in verdict.values if counts[name] < trial.step - trial.window.first]
        if verdict.sizes.get(WEIGHTS, 0) > self._tolerance:
            verdict.complaints.append(f"Nearly all of the weights' difference is in {abbreviate(sizes.chief_weights)}.")
            if verdict.sizes.get(OPTIMIZER, math.inf) <= self._tolerance:
                verdict.complaints.append(f"{_MOVED_BY_ROUNDING} {_ignoring(sizes.chief_weights + of_evaluation)}")
        elif ignored and of_evaluation and not verdict.tensors_differ:
            verdict.complaints.append(f"{_FOLLOWS_THE_IGNORED} {_ignoring(of_evaluation)}")

    def _compares_something(self, trial: Trial, verdict: Verdict) -> bool:
        """A fingerprint tells nothing of a distance."""
        return bool(verdict.digest) or any(
            as_number(value) is not None and name != "step" and not self._excuse(trial, name, row)
            for row in trial.rows()
            for name, value in row.items()
            if not any(name in names for names in verdict.excused.values())
        )


def _ignoring(names: list[str]) -> str:
    return shlex.join(f"--ignore={name}" for name in names[:_MOST_NAMED])
