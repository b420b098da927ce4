"""`verify` and `reproduce`: does a run give the same bits again?"""

import contextlib
import secrets
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from toolkit.actions.replay import Replayer, replaying
from toolkit.errors import ToolkitError, abbreviate
from toolkit.launcher.supervisor import Outcome
from toolkit.record.checkpoints import Checkpoint
from toolkit.record.compare import differing_tensors
from toolkit.record.find import RUNS, new_run_path
from toolkit.record.folder import FAILED, FINISHED, RunFolder
from toolkit.record.integrity import stored_problems
from toolkit.record.metrics import replay_mismatch, rows_backwards, rows_from
from toolkit.record.trace import explain_traces

Say = Callable[[str], None]
WINDOW = 20
# A window is stretched this far to end on a checkpoint, whose digest also covers the optimizer.
_LONGEST_WINDOW = 100
_NO_SAVES = {"every": 0, "minutes": None, "keep": 1, "best_metric": None, "best_mode": "min"}


def verify(
    original: RunFolder,
    overrides: list[str],
    say: Say,
    after: str | None = None,
    steps: int | None = None,
    locate: bool = False,
) -> bool:
    """Check the stored files, and replay `steps` steps from the checkpoint `after` (a step, or `start`)."""
    problems = stored_problems(original)
    for problem in problems:
        say(f"Damaged: {problem}")
    with replaying(original, overrides) as replayer:
        _say_known_changes(replayer, say)
        checkpoint = _starting_point(replayer, after, say)
        until = _window_end(replayer, checkpoint, steps)
        equal, bad_step = _check_window(replayer, checkpoint, until, say)
        if locate and equal and checkpoint and after is None:
            say("That window repeats, so the search goes on from the start.")
            checkpoint = None
            equal, bad_step = _check_window(replayer, None, _window_end(replayer, None, steps), say)
        if locate and bad_step is not None:
            _locate(replayer, checkpoint, bad_step, say)
        elif bad_step is not None:
            say(f"To find the operation that differs: toolkit verify --locate {original.path}")
    if equal:
        say("Not verified: the stored files are damaged." if problems else "Verified: the stored files are sound too.")
    return equal and not problems


def reproduce(original: RunFolder, overrides: list[str], say: Say, run_dir: Path | None = None) -> bool:
    """Run it all again, into a new run folder."""
    with replaying(original, overrides) as replayer:
        _say_known_changes(replayer, say)
        folder = new_folder_for_copy(original, run_dir)
        finished = replayer.manifest.attempts[-1].status == FINISHED
        with folder.owned() as lock:
            for leg in replayer.legs:
                end = replayer.leg_after(leg.from_step)[1]
                after = folder.checkpoints.at(leg.from_step) if leg.from_step else None
                runs_out = finished and leg is replayer.legs[-1]
                outcome = replayer.run(folder, lock, after, None if runs_out else end)
                if _judge(original, folder, outcome, leg.from_step, end, say) != (True, None):
                    say(f"The replay is in {folder.path}. To compare: toolkit diff {original.path} {folder.path}")
                    return False
    say(f"Reproduced in {folder.path}")
    return True


def new_folder_for_copy(original: RunFolder, run_dir: Path | None) -> RunFolder:
    if (run_dir or RUNS).resolve().is_relative_to(original.path.resolve()) or (
        run_dir and RunFolder(run_dir).holds_a_run()
    ):
        raise ToolkitError(f"{(run_dir or RUNS).absolute()} is a run, or lies in one. Give --run-dir a new folder.")
    return RunFolder(run_dir or new_run_path(f"{original.read_manifest().name}-reproduced", secrets.token_hex(2)))


def _say_known_changes(replayer: Replayer, say: Say) -> None:
    if not replayer.last_step and not replayer.original.checkpoints.newest_first():
        raise ToolkitError(f"{replayer.original.path} holds no step to replay. Train or resume it first.")
    for change in replayer.known_changes():
        say(f"Not as recorded: {change}")


def _starting_point(replayer: Replayer, after: str | None, say: Say) -> Checkpoint | None:
    checkpoints = replayer.original.checkpoints
    if after is None:
        earlier = (each for each in checkpoints.newest_first() if each.step < replayer.last_step)
        return next((each for each in earlier if not each.damage()), None)
    chosen = (
        None if after in ("start", "0") else checkpoints.choose(after, replayer.experiment.config["checkpoint"], say)
    )
    if chosen and chosen.step >= replayer.last_step:
        raise ToolkitError(f"No step follows the checkpoint {chosen.step}. Choose an earlier one, or --from start.")
    return chosen


def _window_end(replayer: Replayer, checkpoint: Checkpoint | None, steps: int | None) -> int:
    first = checkpoint.step if checkpoint else 0
    saved = [each.step - first for each in replayer.original.checkpoints.newest_first()]
    length = steps or min((gap for gap in saved if 0 < gap <= _LONGEST_WINDOW), default=WINDOW)
    return min(first + length, replayer.leg_after(first)[1])


@contextlib.contextmanager
def _scratch_replay(
    replayer: Replayer, checkpoint: Checkpoint | None, until: int, traced: bool = False
) -> Iterator[tuple[RunFolder, Outcome]]:
    # Loader workers are processes of their own, which a trace would miss.
    settings = {"console": "file", "tensorboard": False, "checkpoint": _NO_SAVES} | ({"workers": 0} if traced else {})
    with tempfile.TemporaryDirectory(prefix="toolkit-verify-") as scratch:
        folder = RunFolder(Path(scratch))
        with folder.owned() as lock:
            yield folder, replayer.run(folder, lock, checkpoint, until, traced, **settings)


def _check_window(replayer: Replayer, checkpoint: Checkpoint | None, until: int, say: Say) -> tuple[bool, int | None]:
    first = checkpoint.step if checkpoint else 0
    say(f"Replaying steps {first + 1} to {until} of {replayer.original.path}")
    with _scratch_replay(replayer, checkpoint, until) as (folder, outcome):
        return _judge(replayer.original, folder, outcome, first, until, say)


def _judge(
    original: RunFolder, replay: RunFolder, outcome: Outcome, first: int, until: int, say: Say
) -> tuple[bool, int | None]:
    """Whether the bits are equal and, if a step is known to differ, that step. A replay stops at the first."""
    row = next((row for row, _, _ in rows_backwards(replay.metrics)), {"step": first})
    step = row["step"]
    recorded = next(rows_from(original.metrics, step), {}) if step > first else row
    ours, theirs = replay.checkpoints.at(step), original.checkpoints.at(step)
    tensors = differing_tensors(theirs, ours) if ours.index and theirs.index and not theirs.damage() else None
    if mismatch := replay_mismatch(recorded, row):
        say(f"Step {step} is the first that differs: {mismatch}.")
    elif outcome.status == FAILED or step < until:
        say(f"The replay ended at step {step}, before it could show anything. {outcome.report or ''}".rstrip())
        return False, None
    elif tensors is None and (step == first or len(row) < 2):
        say("Nothing could be compared: these steps have no weights and no metrics. Use run.learner or run.track.")
        return False, None
    if tensors:
        say(f"At step {step} these tensors differ: {abbreviate(tensors)}")
    if mismatch or tensors:
        return False, step
    digest = "" if tensors is None else f", and so is the digest {ours.index['digest']}"
    compared = "fingerprint" if "fingerprint" in row else "metric"
    say(f"Equal bits: every {compared} from step {first + 1} to {until} is as recorded{digest}.")
    return True, None


def _locate(replayer: Replayer, checkpoint: Checkpoint | None, step: int, say: Say) -> None:
    say(f"Running step {step} twice more, operation by operation")
    with contextlib.ExitStack() as stack:
        reruns = [stack.enter_context(_scratch_replay(replayer, checkpoint, step, traced=True))[0] for _ in range(2)]
        findings = explain_traces(reruns[0].logs, reruns[1].logs)
    for line in findings:
        say(line)
    if not findings:
        changes = "; ".join(replayer.known_changes()) or "none is known; try the recorded nproc"
        say(f"The reruns agree with each other, so the cause is a change since the run was made: {changes}.")
