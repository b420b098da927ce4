"""`verify` and `reproduce`: does a run give the same bits again, whatever its ranks, workers and resumes?"""

import math
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from toolkit.attempts.recorded import describe_need_of_one_rank
from toolkit.config.paths import Place
from toolkit.errors import ToolkitError, abbreviate
from toolkit.launcher.placement import place
from toolkit.record.find import RUNS, folder_for, known_as, lies_in, new_run_path
from toolkit.record.findings import (
    BEYOND,
    DAMAGED,
    DATA,
    DIFFERENT,
    EQUAL,
    FAILED,
    MACHINE,
    OUTPUTS,
    REPRODUCE,
    VERIFY,
    WITHIN,
    Finding,
    append_finding,
)
from toolkit.record.folder import RunFolder
from toolkit.record.integrity import stored_problems
from toolkit.replay import locate
from toolkit.replay.account import keep_finding, point_to_tolerance
from toolkit.replay.plan import (
    Window,
    describe_coverage,
    is_near_the_start,
    named_layout,
    opening_before,
    other_rank_count,
    plan_window,
)
from toolkit.replay.replayer import Layout, Replayer, Request, Say, replaying
from toolkit.replay.tolerance import TolerantJudge, plan_windows
from toolkit.replay.trial import Trial, run_trial
from toolkit.replay.verdict import IGNORED, Judge, Verdict

Checked = tuple[Window, Verdict]


def verify(
    original: RunFolder, request: Request, say: Say, after: str | None, steps: int | None, find_cause: bool
) -> str:
    """Check the stored files, and replay the first steps and `steps` steps from the checkpoint `after`.

    Returns the outcome. For edited source that is FAILED if the recorded source does no better.
    """
    problems = stored_problems(original)
    for problem in problems:
        say(f"Damaged: {problem}")
    with _judging(original, request, say) as (replayer, judge):
        history = replayer.history
        if find_cause and history.failed and history.last_step == history.first_step:
            _say_what_is_known(replayer, say)
            locate.locate_after(replayer, history.last_step, say)
            say("Not verified: the run holds no step.")
            return FAILED
        _require_steps(replayer)
        _say_what_is_known(replayer, say)
        if request.tolerance is None:
            checked = _check_with_opening(replayer, judge, plan_window(replayer, after, steps, say), steps, say)
        else:
            checked = _check_how_close(replayer, judge, plan_windows(replayer, after, steps, say), say)
        window, verdict = checked[-1]
        if find_cause and verdict.equal and window.after and after is None:
            say("That window repeats, so the search goes on from the start.")
            checked += _check_with_opening(replayer, judge, plan_window(replayer, "start", steps, say), steps, say)
            window, verdict = checked[-1]
        finding = _finding(VERIFY, replayer, checked, bool(problems), request.tolerance)
        keep_finding(original, finding, say)
        if find_cause and verdict.step is not None:
            locate.locate(replayer, judge, window, verdict, say)
        elif verdict.step is not None and request.tolerance is None and DATA not in finding.not_as_recorded:
            edited = " --edited-source" * request.edited_source
            say(f"To find the cause, add --locate: toolkit verify --locate {known_as(original)}{edited}")
        elif find_cause and verdict.failed_after is not None and DATA not in finding.not_as_recorded:
            locate.locate_after(replayer, verdict.failed_after, say)
        elif find_cause and verdict.equal and history.failed:
            locate.locate_after(replayer, history.last_step, say)
        _advise_on_changes(replayer, finding, say)
    blames_edits = request.edited_source and finding.outcome in (DIFFERENT, BEYOND)
    outcome = FAILED if blames_edits and not _passes_unedited(original, request, window, say) else finding.outcome
    if not verdict.equal:
        say("Not verified.")
    elif problems:
        say("Not verified: the stored files are damaged.")
    elif request.tolerance is None and history.failed:
        say(f"Verified up to step {history.last_step}, after which the run failed. The stored files are sound.")
    elif request.tolerance is None:
        say("Verified: the stored files are sound too.")
    else:
        say("Within the tolerance, which is no proof of equal bits. The stored files are sound.")
    return outcome


def reproduce(original: RunFolder, request: Request, say: Say, run_dir: Place | None) -> bool:
    """Run it all again, into a new run folder."""
    with replaying(original, request.overrides, unprotected=request.unprotected) as replayer:
        _require_steps(replayer)
        _say_what_is_known(replayer, say)
        folder, config, history = new_folder_for_copy(original, run_dir), replayer.experiment.config, replayer.history
        is_doubted = replayer.manifest.doubts and "nproc" not in replayer.named
        nproc = (other_rank_count(replayer, 0, history.last_step) if is_doubted else None) or place(config)[1]
        window = Window(None, history.last_step, Layout(nproc, replayer.experiment.keys.workers), history.finished)
        judge, trial = Judge(replayer, request.ignore, say), run_trial(replayer, window, folder, {})
        judge.report(window, verdict := judge.judge(trial))
        # A record that was edited explains a difference, and checking it is not worth the time otherwise.
        problems = [] if verdict.equal else stored_problems(original)
        for problem in problems:
            say(f"Damaged: {problem}")
        finding = _finding(REPRODUCE, replayer, [(window, verdict)], bool(problems))
        keep_finding(original, finding, say)
        _advise_on_changes(replayer, finding, say)
        # To the copy, the original is a replay on the ranks that it had.
        had = history.rank_counts(0, history.last_step)
        mirrored = replace(
            finding, attempts=len(folder.read_manifest().attempts), nproc=nproc if nproc in had else min(had)
        )
        append_finding(folder, mirrored)
    if verdict.equal:
        say(f"Reproduced in {known_as(folder)}")
    else:
        say(f"The replay is in {known_as(folder)}. To compare: toolkit diff {known_as(original)} {known_as(folder)}")
    return verdict.equal


def new_folder_for_copy(original: RunFolder, run_dir: Place | None) -> RunFolder:
    if lies_in(run_dir or RUNS, original) or (run_dir and folder_for(run_dir).holds_a_run()):
        raise ToolkitError(f"{run_dir or RUNS.absolute()} is a run, or lies in one. Give --run-dir a new folder.")
    return folder_for(run_dir or new_run_path(f"{original.read_manifest().name}-reproduced", secrets.token_hex(2)))


@contextmanager
def _judging(original: RunFolder, request: Request, say: Say) -> Iterator[tuple[Replayer, Judge]]:
    ignore, tolerance = request.ignore, request.tolerance
    options = request.overrides, request.edited_source, request.unprotected
    with replaying(original, *options, is_bitwise=tolerance is None) as each:
        yield each, Judge(each, ignore, say) if tolerance is None else TolerantJudge(each, ignore, say, tolerance)


def _passes_unedited(original: RunFolder, request: Request, window: Window, say: Say) -> bool:
    say("Replaying the recorded source too, to see whether the edits are the cause")
    with _judging(original, replace(request, edited_source=False), say) as (replayer, judge):
        passes = _replay(replayer, judge, window)[1].equal
    say("That passes, so they are." if passes else "That does not pass either, so the edits cannot be tested here.")
    return passes


def _advise_on_changes(replayer: Replayer, finding: Finding, say: Say) -> None:
    """After a portable run's move, the verdict has named the cause already."""
    if finding.outcome not in (EQUAL, WITHIN) and (changes := replayer.not_as_recorded().get(DATA)):
        say(f"The likely cause is that the files are not those of the run ({'; '.join(changes)}). Put those in place.")
    elif (
        finding.outcome == DIFFERENT and MACHINE in finding.not_as_recorded and not replayer.experiment.keys.is_portable
    ):
        say(point_to_tolerance(replayer.original))


def _require_steps(replayer: Replayer) -> None:
    if not (replayer.history.last_step or replayer.history.finished):
        raise ToolkitError(f"{known_as(replayer.original)} holds no step to replay. Train or resume it first.")


def _say_what_is_known(replayer: Replayer, say: Say) -> None:
    say(replayer.source_note)
    if replayer.history.failed:
        say(f"The run failed after step {replayer.history.last_step}. Only the steps up to there can be compared.")
    is_portable = replayer.experiment.keys.is_portable
    for change in replayer.known_changes():
        allowed = ", as arithmetic=portable allows" if is_portable and change in replayer.moves() else ""
        say(f"Not as recorded{allowed}: {change}")
    if replayer.manifest.needs_one_rank and "nproc" not in replayer.named:
        say(describe_need_of_one_rank(replayer.manifest))


def _finding(
    command: str, replayer: Replayer, checked: list[Checked], is_damaged: bool, tolerance: float | None = None
) -> Finding:
    """The last of `checked` decides."""
    (window, verdict), first_step = checked[-1], replayer.history.first_step
    passed, differed = (EQUAL, DIFFERENT) if tolerance is None else (WITHIN, BEYOND)
    greatest = max((size for _, each in checked for size in each.sizes.values()), default=0.0)
    is_measured = tolerance is not None and math.isfinite(greatest) and (verdict.equal or greatest > tolerance)
    return Finding(
        command,
        DAMAGED if is_damaged else passed if verdict.equal else FAILED if verdict.step is None else differed,
        len(replayer.manifest.attempts),
        window.layout.nproc,
        steps=[(min(max(each.first, first_step) + 1, each.last), each.last) for each, _ in checked],
        not_as_recorded=[*replayer.not_as_recorded(verdict.step_of_other_weights), *[OUTPUTS] * bool(verdict.doubt)],
        first_differing_step=verdict.step,
        differing_values=[] if verdict.tensors_differ else verdict.values,
        ignored_values=sorted({name for _, each in checked for name in each.excused.get(IGNORED, ())}),
        tolerance=tolerance,
        relative_difference=greatest if is_measured else None,
    )


def _check_how_close(replayer: Replayer, judge: Judge, windows: list[Window], say: Say) -> list[Checked]:
    """Replay `windows`, for as long as they stay within the tolerance."""
    checked: list[Checked] = []
    for window in windows:
        checked.append(_check(replayer, judge, window, say))
        if not checked[-1][1].equal:
            return checked
    history, replayed = replayer.history, sum(each.last - each.first for each in windows)
    if missed := history.last_step - history.first_step - replayed:
        say(f"Not covered: the other {missed:,} steps.")
    if not any(verdict.digest for _, verdict in checked):
        say("Not covered: the tensors, since no window ends at a checkpoint. --from and --steps can choose one.")
    return checked


def _check_with_opening(replayer: Replayer, judge: Judge, window: Window, steps: int | None, say: Say) -> list[Checked]:
    """Replay the run's first steps and then `window`, for as long as they are as recorded."""
    checked = []
    if opening := opening_before(replayer, window, steps):
        opening, verdict = _check(replayer, judge, opening, say)
        checked.append((opening, verdict))
        if not verdict.equal:
            return checked
        window = replace(window, layout=replace(window.layout, workers=opening.layout.workers))
    window, verdict = _check(replayer, judge, window, say)
    if opening and replayer.edits and not verdict.equal:
        say(f"The checkpoint of step {window.first} holds the recorded code's variables, which you may have renamed.")
        if is_near_the_start(replayer, window.last):
            return _check_with_opening(replayer, judge, replace(window, after=replayer.origin), steps, say)
        say(f"To rule that out, pass --from start --steps {window.last - replayer.history.first_step}.")
    if verdict.equal:
        covered, missed = describe_coverage(replayer, window, opening)
        if names := abbreviate(sorted(verdict.unknowable)):
            missed.append(f"what depends on files in run.output_dir that changed after the checkpoint: {names}")
        for heading, parts in (("Covered:", covered), ("Not covered:", missed)):
            if parts:
                say("\n  - ".join([heading, *parts]))
    return [*checked, (window, verdict)]


def _check(replayer: Replayer, judge: Judge, window: Window, say: Say) -> Checked:
    """Replay `window` and report on it. Returns the window that the verdict is about."""
    steps = f"steps {window.first + 1} to {window.last}" if window.first < window.last else "what follows the loop"
    say(f"Replaying {steps} of {known_as(replayer.original)} with {window.layout}")
    trial, verdict = _replay(replayer, judge, window)
    judge.report(window, verdict)
    usual = named_layout(replayer, window.first)
    is_explained = any(each.startswith("data, missing") for each in replayer.not_as_recorded().get(DATA, ()))
    if trial.complete or trial.departure or window.layout == usual or is_explained:
        return window, verdict
    if window.layout.workers > usual.workers and not trial.outcome.bad_input:
        # Many a sound data set cannot be used in a forked process, such as one that lies on the GPU.
        say("That may be due to the workers, which the original did not have.")
        return _check(replayer, judge, replace(window, layout=replace(window.layout, workers=usual.workers)), say)
    _, as_recorded = _replay(replayer, judge, replace(window, layout=usual))
    # The layout is blamed only if the failure comes twice at one step, which chance does not.
    if as_recorded.equal and _replay(replayer, judge, window)[1].failed_after == verdict.failed_after:
        verdict.failed_after = None
        say(f"The cause is the layout: the replay fails with {window.layout}, and gives equal bits with {usual}.")
        say(f"To test that layout alone: toolkit verify {known_as(replayer.original)} {usual}")
    elif as_recorded.step is not None:
        say(f"With {usual}, as recorded:")
        judge.report(window, as_recorded)
        return replace(window, layout=usual), as_recorded
    return window, verdict


def _replay(replayer: Replayer, judge: Judge, window: Window) -> tuple[Trial, Verdict]:
    if not (
        window.restores and any(map(window.crosses, set(replayer.history.resumes) - set(replayer.history.extensions)))
    ):
        with judge.replay(window) as judged:
            return judged
    # Our own restore could lose just what the original's did, so the first process saves there but goes on.
    (middle,) = window.restores
    straight = replace(window, restores=())
    with judge.replay(straight, save_at=middle) as (trial, first):
        if not first.equal:
            return trial, first
        with judge.replay(replace(straight, after=trial.folder.checkpoints.at(middle))) as (restored, second):
            second.unknowable |= first.unknowable
    for reason, names in first.excused.items():
        second.excused[reason] |= names
    return restored, second
