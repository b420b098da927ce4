"""`toolkit resume --debug`: a replay in one process, which keeps the terminal and stops where its user says."""

import shlex
from dataclasses import asdict

from toolkit.config.guarantee import EXACT
from toolkit.errors import ToolkitError, abbreviate
from toolkit.launcher.supervisor import Outcome
from toolkit.record.checkpoints import Checkpoint
from toolkit.record.find import known_as
from toolkit.record.findings import standing_of
from toolkit.record.folder import RunFolder
from toolkit.replay.breakpoint_edits import Edits, edits_since
from toolkit.replay.plan import Window, recorded_layout, sound_starts
from toolkit.replay.replayer import Layout, Replayer, Request, Say, replaying
from toolkit.replay.trial import begin_after, run_trial, scratch_settings

_ONE_PROCESS = Layout(nproc=1, workers=0)


def debug(original: RunFolder, request: Request, step: int | None, say: Say) -> Outcome:
    """Without a `step`, only a breakpoint, an exception or Ctrl-C opens the debugger."""
    edits = Edits() if request.edited_source else edits_since(original)
    with replaying(
        original, request.overrides, request.edited_source, request.unprotected, swapped=edits.only_breakpoints
    ) as replayer:
        keys = replayer.experiment.keys
        if ("nproc" in replayer.named and keys.nproc != 1) or ("workers" in replayer.named and keys.workers):
            raise ToolkitError("--debug runs in one process. Leave out nproc and workers.")
        after = _start_before(replayer, step)
        _say_what_runs(replayer, edits, say)
        folder, history = RunFolder(replayer.scratch / "run"), replayer.history
        settings = scratch_settings(replayer, Window(after, history.last_step, _ONE_PROCESS, evaluates=True))
        is_caught_up = False
        if lead_in := _lead_in(replayer, after, step, say):
            say(f"Replaying steps {lead_in.first + 1} to {lead_in.last} as they ran, with {lead_in.layout}")
            trial = run_trial(replayer, lead_in, folder, settings, is_kept=False)
            if trial.departure:
                raise ToolkitError(
                    f"Step {trial.departure[0]} differs from the record: {trial.departure[1]}. To find the cause: "
                    f"toolkit verify --locate {shlex.quote(str(known_as(original)))}"
                )
            if not trial.complete:
                raise ToolkitError(trial.why_it_ended())
            after, is_caught_up = folder.checkpoints.at(lead_in.last), True
        first = after.step if after else 0
        say(
            f"Debugging {known_as(original)} from {f'step {first}' if first else 'its start'}, in one process. "
            "Nothing that it writes is kept."
        )
        # Beyond an extension, the recorded steps had another length to go by.
        compared = min((each for each in history.extensions if each > first), default=history.last_step)
        with folder.owned() as lock:
            if after and not is_caught_up:
                begin_after(replayer, after, folder, settings, with_best=True)
            return replayer.run(folder, lock, after, compared, settings | asdict(_ONE_PROCESS), debug_step=step or 0)


def _start_before(replayer: Replayer, step: int | None) -> Checkpoint | None:
    """A finished run's last checkpoint would leave no step to look at."""
    history, path = replayer.history, known_as(replayer.original)
    earliest = max(history.first_step, history.changed_at) + 1
    if step is not None and history.finished and step > history.last_step:
        raise ToolkitError(f"--step is {step}, but {path} finished at step {history.last_step}. Choose an earlier one.")
    if step is not None and step < earliest:
        why = "it ran with other code, settings or data" if history.changed_at else "its steps are its parent's"
        raise ToolkitError(
            f"--step is {step}, but {path} cannot be replayed before step {earliest}: until then {why}. "
            "Choose a later step."
        )
    wanted = step or max(earliest, history.last_step + (not history.finished))
    for start in sound_starts(replayer, wanted):
        return start
    raise ToolkitError(
        f"{path} was changed at step {history.changed_at}, and has no sound checkpoint between there and step "
        f"{wanted}. Choose a --step after one of those that toolkit show lists."
    )


def _lead_in(replayer: Replayer, after: Checkpoint | None, step: int | None, say: Say) -> Window | None:
    """The steps that one process cannot take as they ran: those before an extension, or on the ranks that they need."""
    history, first = replayer.history, after.step if after else 0
    before = min(step - 1, history.last_step) if step else history.last_step - history.finished
    last = max((each for each in history.extensions if each <= before), default=0)
    layout, guarantee = _ONE_PROCESS, standing_of(replayer.original, replayer.manifest).guarantee
    if guarantee != EXACT and history.rank_counts(first, history.last_step) != {1}:
        layout, last = recorded_layout(replayer, first), before if step else last
        say(f"The run is '{guarantee}' and had several ranks, so the steps in one process may have other bits.")
    return Window(after, last, layout) if last > first else None


def _say_what_runs(replayer: Replayer, edits: Edits, say: Say) -> None:
    if replayer.edits:
        say(replayer.source_note)
    if names := [path.name for path in edits.only_breakpoints.values()]:
        say(f"Taking the breakpoints from your working {abbreviate(names)}.")
    if names := [path.name for path in edits.others]:
        say(
            f"Edited since the run: {abbreviate(names)}. The recorded copy runs, without any breakpoint() that you "
            "have added. Pass --edited-source to run the edits."
        )
    for change in replayer.known_changes():
        say(f"Not as recorded: {change}")
