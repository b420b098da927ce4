"""A replay from a checkpoint can fail only because `run.output_dir` is not as it was then. Rule that out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp

from toolkit.record.checkpoints import Checkpoint
from toolkit.replay.outputs import Outputs, likely_outputs, may_have_had_outputs
from toolkit.replay.plan import Window, is_near_the_start, named_layout
from toolkit.replay.replayer import Replayer, Say
from toolkit.replay.trial import Trial, scratch_trial


@dataclass
class Tries:
    # The one that counts. Later replays from its checkpoint begin with the same outputs.
    trial: Trial
    # If none passed and the outputs at the checkpoint stay unknown: those that began with other outputs.
    others: list[Trial] = field(default_factory=list)


@contextmanager
def tries(
    replayer: Replayer, window: Window, passes: Callable[[Trial], bool], say: Say, save_at: int = 0
) -> Iterator[Tries]:
    """Replay `window`, and if that does not pass, again with the true outputs or else with other likely ones."""
    with ExitStack() as scratch:

        def play() -> Trial:
            return scratch.enter_context(scratch_trial(replayer, window, save_at=save_at))

        trial, after = play(), window.after
        if passes(trial) or not after or after.path in replayer.outputs_at or not may_have_had_outputs(after):
            yield Tries(trial)
        elif is_near_the_start(replayer, after.step):
            begin = replayer.history.first_step + 1
            say(f"Replaying steps {begin} to {after.step} too, to learn what run.output_dir held after them")
            yield Tries(play() if _rebuild_outputs(replayer, after) else trial)
        else:
            first, *guesses = likely_outputs(after)
            played = {first: trial}
            for guess in guesses:
                say(f"Replaying again, with other files that run.output_dir may have held after step {after.step}")
                replayer.outputs_at[after.path] = guess
                if passes(played.setdefault(guess, play())):
                    yield Tries(played[guess])
                    return
            furthest = max(played, key=lambda each: (played[each].complete, played[each].step))
            replayer.outputs_at[after.path] = furthest
            yield Tries(played.pop(furthest), list(played.values()))


def _rebuild_outputs(replayer: Replayer, checkpoint: Checkpoint) -> bool:
    with scratch_trial(replayer, Window(None, checkpoint.step, named_layout(replayer, 0))) as trial:
        if trial.complete:
            kept = trial.folder.output.rename(Path(mkdtemp(dir=replayer.scratch), "output"))
            replayer.outputs_at[checkpoint.path] = Outputs.all_in(kept)
        return trial.complete
