"""For a resume that has no recorded step beyond its checkpoint: test on earlier steps that a restore loses nothing."""

from toolkit.actions.replay import Replayer, Say, replaying
from toolkit.actions.replay_plan import Window, named_layout, sound_starts
from toolkit.actions.replay_trial import scratch_trial
from toolkit.config.guarantee import EXACT
from toolkit.config.overrides import parse_override
from toolkit.errors import ToolkitError
from toolkit.record.data import DATA_ROOT
from toolkit.record.folder import RunFolder

_STEPS = 3
# The overrides that say how the run can work on this machine. The steps to compare ran without the others.
_PLACEMENT = ("device", "share_gpus", "workers", "prefetch", "timeout", DATA_ROOT)


def check_restore(original: RunFolder, overrides: list[str], say: Say) -> str | None:
    """How a replay across a restore differs from the record; None if it does not, or if nothing can be compared.

    `overrides` are the resume's own. The replay runs on local ranks and only reads `original`.
    """
    keys = (*_PLACEMENT, "nproc") if original.read_manifest().guarantee == EXACT else _PLACEMENT
    kept = [each for each in overrides if parse_override(each).key_or_group in keys]
    try:
        with replaying(original, kept) as replayer:
            if (window := _window(replayer)) is None:
                return None
            (restored,) = window.restores or (window.first,)
            say(f"Checking that a restore loses nothing, on steps {restored + 1} to {window.last}")
            with scratch_trial(replayer, window) as trial:
                if trial.departure:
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
        if start is None and (last := end_after(0, 2 * _STEPS)) > 1:
            return Window(None, last, named_layout(replayer, 0), restores=(last // 2,))
        # Where the original was resumed too, it lost whatever a replay would lose.
        if start and start.step not in history.resumes:
            return Window(start, end_after(start.step, _STEPS), named_layout(replayer, start.step))
    return None
