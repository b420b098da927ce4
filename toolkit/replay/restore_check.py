"""For a resume that has no recorded step beyond its checkpoint: test on earlier steps that a restore loses nothing.

For a portable run that has moved, the same replay tests that this machine computes what the earlier one did.
"""

import json
from collections.abc import Sequence
from itertools import chain

from toolkit.config.guarantee import EXACT
from toolkit.config.keys import Config, flatten
from toolkit.errors import ToolkitError
from toolkit.record.batches import cause_after_a_move, first_difference
from toolkit.record.checkpoints import TRAINING_STATE, Checkpoint
from toolkit.record.files import read_json
from toolkit.record.findings import standing_of
from toolkit.record.folder import RunFolder
from toolkit.record.logged import differing_values, telling_part
from toolkit.record.metrics import Row, rows, rows_backwards, rows_from
from toolkit.record.provenance.data import DATA_ROOT
from toolkit.replay.plan import Window, named_layout, sound_starts
from toolkit.replay.replayer import Replayer, Say, replaying
from toolkit.replay.retry import tries
from toolkit.replay.trial import Trial

_STEPS = 3
# The keys that say how the run can work on this machine. The steps to compare ran without the others.
_PLACEMENT = ("device", "threads", "share_gpus", "workers", "prefetch", "timeout", DATA_ROOT)


def needs_check(folder: RunFolder, checkpoint: Checkpoint, is_extended: bool, has_moved: bool = False) -> bool:
    """Whether steps are still to come, of which the record has none to compare them with.

    A move needs one that changes the weights, since no other shows how this machine trains.
    """
    if has_moved:
        evidence = chain(rows(folder.seam), rows_from(folder.metrics, checkpoint.step + 1))
        later = (row for row in evidence if row["step"] > checkpoint.step)
        if is_extended or not any(_has_trained(checkpoint.index["row"], row) for row in later):
            return True
    progress = read_json(checkpoint.path / f"{TRAINING_STATE}.json")["progress"]
    last_rows = (next(rows_backwards(path), None) for path in (folder.metrics, folder.seam))
    has_evidence = any(last and last[0]["step"] > checkpoint.step for last in last_rows)
    return not progress["left_early"] and (is_extended or (checkpoint.step < progress["total"] and not has_evidence))


def check_restore(
    original: RunFolder,
    checkpoint: Checkpoint,
    config: Config,
    say: Say,
    moved: Sequence[str] = (),
    unprotected: bool = False,
) -> str | None:
    """How a replay across a restore differs from the record; None if it does not.

    If nothing can be compared, that counts only against a run that has `moved`. `checkpoint` and `config` are the
    resume's own. The replay runs on local ranks and only reads `original`.
    """
    keys = (*_PLACEMENT, "nproc") if standing_of(original, original.read_manifest()).guarantee == EXACT else _PLACEMENT
    now, before = flatten(config), flatten(original.read_config())
    overrides = [f"{key}={json.dumps(now[key], ensure_ascii=False)}" for key in keys if now.get(key) != before.get(key)]
    move = f"the run has moved ({'; '.join(moved)})"
    try:
        with replaying(original, overrides, unprotected=unprotected) as replayer:
            replayer.carries_variables = checkpoint.has_variables
            if (window := _window_for_a_move(replayer) if moved else _window(replayer)) is None:
                return f"{move}, and it has no weights or loss by which to compare this machine" if moved else None
            (restored,) = window.restores or (window.first,)
            if moved:
                say(f"Checking that this machine gives the recorded bits, on steps {window.first + 1} to {window.last}")
            else:
                say(f"Checking that a restore loses nothing, on steps {restored + 1} to {window.last}")
            with tries(replayer, window, lambda trial: trial.complete, say) as tried:
                trial = tried.trial
                if moved and (difference := _difference_after_a_move(original, trial)):
                    return f"{move}, and {difference}"
                if trial.departure:
                    step, how = trial.departure
                    since = f"after a restore at step {restored}" if step > restored else "in a replay from the start"
                    return f"{since}, step {step} differs from the record: {how}"
                obstacle = None if trial.complete else trial.why_it_ended()
    except ToolkitError as error:  # such as too few GPUs on this one machine
        obstacle = str(error)
    if obstacle and moved:
        return f"{move}, and this machine could not be compared with the record. {obstacle}"
    if obstacle:
        say(f"The restore could not be checked. {obstacle}")
    return None


def _difference_after_a_move(original: RunFolder, trial: Trial) -> str | None:
    if found := first_difference(original, trial.folder):
        step, inputs = found
        how = f"in its {inputs}"
    elif trial.departure:
        (step, how), inputs = trial.departure, None
    else:
        return None
    return f"step {step} differs from the record ({how}). {cause_after_a_move(inputs)}."


def _has_trained(before: Row, after: Row) -> bool:
    return bool(differing_values(telling_part(before), after).keys() - {"step"})


def _window_for_a_move(replayer: Replayer) -> Window | None:
    """The latest that reaches a step which changes the weights. If none has yet, the run's first steps."""
    history, metrics = replayer.history, replayer.original.metrics
    for start in sound_starts(replayer, history.last_step):
        first = start.step if start else 0
        recorded = rows_from(metrics, max(1, first))
        before = next(recorded, {"step": first})
        trained = next((row["step"] for row in recorded if _has_trained(before, row)), None)
        if trained or (start is replayer.origin and len(telling_part(before)) > 1):
            last = min(max(trained or 0, first + _STEPS), history.last_step)
            restores = (first + 1,) if start is None and last > 1 else ()
            return Window(start, last, named_layout(replayer, first), restores=restores)
    return None


def _window(replayer: Replayer) -> Window | None:
    history = replayer.history

    def end_after(first: int, steps: int) -> int:
        return min(first + steps, history.last_step, *(step for step in history.extensions if step > first))

    for start in sound_starts(replayer, history.last_step):
        if start is replayer.origin:
            first, last = history.first_step, end_after(history.first_step, 2 * _STEPS)
            middle = (first + last) // 2
            return Window(start, last, named_layout(replayer, first), restores=(middle,)) if middle > first else None
        # Where the original was resumed too, it lost whatever a replay would lose.
        if start and start.step not in history.resumes:
            return Window(start, end_after(start.step, _STEPS), named_layout(replayer, start.step))
    return None
