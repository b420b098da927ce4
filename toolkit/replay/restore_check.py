"""For a resume that has no recorded step beyond its checkpoint: test on earlier steps that a restore loses nothing."""

import json

from toolkit.config.guarantee import EXACT
from toolkit.config.keys import Config, flatten
from toolkit.errors import ToolkitError
from toolkit.record.checkpoints import TRAINING_STATE, Checkpoint
from toolkit.record.files import read_json
from toolkit.record.findings import standing_of
from toolkit.record.folder import RunFolder
from toolkit.record.metrics import rows_backwards
from toolkit.record.provenance.data import DATA_ROOT
from toolkit.replay.plan import Window, named_layout, sound_starts
from toolkit.replay.replayer import Replayer, Say, replaying
from toolkit.replay.retry import tries

_STEPS = 3
# The keys that say how the run can work on this machine. The steps to compare ran without the others.
_PLACEMENT = ("device", "share_gpus", "workers", "prefetch", "timeout", DATA_ROOT)


def needs_check(folder: RunFolder, checkpoint: Checkpoint, is_extended: bool) -> bool:
    """Whether steps are still to come, of which the record has none to compare them with."""
    progress = read_json(checkpoint.path / f"{TRAINING_STATE}.json")["progress"]
    last_rows = (next(rows_backwards(path), None) for path in (folder.metrics, folder.seam))
    has_evidence = any(last and last[0]["step"] > checkpoint.step for last in last_rows)
    return not progress["left_early"] and (is_extended or (checkpoint.step < progress["total"] and not has_evidence))


def check_restore(original: RunFolder, checkpoint: Checkpoint, config: Config, say: Say) -> str | None:
    """How a replay across a restore differs from the record; None if it does not, or if nothing can be compared.

    `checkpoint` and `config` are the resume's own. The replay runs on local ranks and only reads `original`.
    """
    keys = (*_PLACEMENT, "nproc") if standing_of(original, original.read_manifest()).guarantee == EXACT else _PLACEMENT
    now, before = flatten(config), flatten(original.read_config())
    overrides = [f"{key}={json.dumps(now[key], ensure_ascii=False)}" for key in keys if now.get(key) != before.get(key)]
    try:
        with replaying(original, overrides) as replayer:
            replayer.carries_variables = checkpoint.has_variables
            if (window := _window(replayer)) is None:
                return None
            (restored,) = window.restores or (window.first,)
            say(f"Checking that a restore loses nothing, on steps {restored + 1} to {window.last}")
            with tries(replayer, window, lambda trial: trial.complete, say) as tried:
                if (trial := tried.trial).departure:
                    step, how = trial.departure
                    since = f"after a restore at step {restored}" if step > restored else "in a replay from the start"
                    return f"{since}, step {step} differs from the record: {how}"
                obstacle = None if trial.complete else trial.why_it_ended()
    except ToolkitError as error:  # such as too few GPUs on this one machine
        obstacle = str(error)
    if obstacle:
        say(f"The restore could not be checked. {obstacle}")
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
