"""`verify --locate`: replay up to the first bad step with one thing changed at a time, and name what matters."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from toolkit.errors import abbreviate
from toolkit.record.diff.compare import differing_tensors
from toolkit.record.logged import differing_names
from toolkit.replay.plan import Window, recorded_layout, sound_starts
from toolkit.replay.replayer import Replayer, Say
from toolkit.replay.trace import first_other_operation, suspects
from toolkit.replay.trial import Trial, scratch_trial
from toolkit.replay.verdict import Judge, Verdict

_LOST = (
    "Look for a variable, object or generator that changes in the loop and that no checkpoint holds. "
    "Pass it to run.track."
)
_RANKS = (
    "Look for a use of run.rank or run.world_size, a collective of your own, or a side effect in a loss or run.map."
)
_WORKERS = "Look for a data set or collate function that keeps state, or that reads what the loop changes."
_CHANCE = "Look for a clock or os.urandom."


def locate(replayer: Replayer, judge: Judge, failed: Window, verdict: Verdict, say: Say) -> None:
    with ExitStack() as scratch:
        _Search(replayer, judge, scratch, say).run(failed, verdict)


def locate_after(replayer: Replayer, last: int, say: Say) -> None:
    """Look for chance in the step after `last`, in which the run or a replay of it failed."""
    start = next(iter(sound_starts(replayer, last + 1)), replayer.origin)
    window = Window(start, last + 1, recorded_layout(replayer, last))
    say(f"The failure came after step {last}. Running any next step twice, operation by operation")
    with _traced_twice(replayer, window) as (one, other):
        ending = [] if one.complete else [one.why_it_ended()]
        lines = _signs_of_chance(one, other, []) or ["No operation differs between the reruns.", *ending]
        say("\n".join([*lines, *suspects(one.folder.logs, other.folder.logs)]))


@contextmanager
def _traced_twice(replayer: Replayer, window: Window) -> Iterator[tuple[Trial, Trial]]:
    with scratch_trial(replayer, window, traced=True) as one, scratch_trial(replayer, window, traced=True) as other:
        yield one, other


def _signs_of_chance(one: Trial, other: Trial, values: list[str]) -> list[str]:
    """Of two equal reruns. Only the logged `values` count, since others may be timings."""
    if lines := first_other_operation(one.folder.logs, other.folder.logs, one.complete and other.complete):
        return lines
    if names := _unsteady(one, other, values):
        return [f"The cause is chance: two equal reruns differ in {abbreviate(names)}. {_CHANCE}"]
    return []


def _unsteady(one: Trial, other: Trial, values: list[str]) -> list[str]:
    names = {name for pair in zip(one.rows(), other.rows(), strict=False) for name in differing_names(*pair)}
    return sorted(names.intersection(["fingerprint", *values])) + ["the number of steps"] * (one.step != other.step)


class _Search:
    def __init__(self, replayer: Replayer, judge: Judge, scratch: ExitStack, say: Say) -> None:
        self._replayer, self._judge, self._scratch, self._say = replayer, judge, scratch, say

    def run(self, failed: Window, verdict: Verdict) -> None:
        step = max(verdict.step or 0, min(failed.first + 1, failed.last))
        evaluates = failed.evaluates and step == failed.last and bool(verdict.values)
        plain = Window(failed.after, step, recorded_layout(self._replayer, max(0, step - 1)), evaluates)
        restores = tuple(filter(plain.crosses, failed.restores))
        variants = {
            f"lost state: a restore after step {abbreviate(map(str, restores))} changes the result. {_LOST}": replace(
                plain, restores=restores
            ),
            f"the rank count: nproc={failed.layout.nproc} changes the result. {_RANKS}": replace(
                plain, layout=replace(plain.layout, nproc=failed.layout.nproc)
            ),
            f"the worker count: workers={failed.layout.workers} changes the result. {_WORKERS}": replace(
                plain, layout=replace(plain.layout, workers=failed.layout.workers)
            ),
        }
        variants = {cause: window for cause, window in variants.items() if window != plain}
        if variants:
            self._say(
                f"Replaying to step {step} without a stop and with {plain.layout}, then with one change at a time"
            )
            control = self._play(plain)
            if self._judge.judge(control).equal and self._name_variants(control, variants):
                return
        self._say(f"Running step {step} twice more, operation by operation")
        one, other = self._scratch.enter_context(_traced_twice(self._replayer, plain))
        if lines := _signs_of_chance(one, other, verdict.values):
            self._say("\n".join(lines))
        elif self._judge.judge(one).equal:
            self._say(
                "The reruns agree with the record, so the difference comes only now and then, or takes several "
                f"changes together. {_CHANCE}"
            )
        elif self._name_restore(plain, one):
            return
        else:
            changes = self._replayer.known_changes()
            if (had := self._replayer.history.nproc_after(max(0, step - 1))) != plain.layout.nproc:
                changes.append(f"the original had {had} ranks, which this machine cannot run")
            known = "; ".join(changes) or "none is known; look at environment variables and files outside the project"
            self._say(
                "The reruns agree with each other, so the cause is a rare chance in the original, or a change since "
                f"the run was made: {known}."
            )
        for line in suspects(one.folder.logs, other.folder.logs):
            self._say(line)

    def _name_variants(self, control: Trial, variants: dict[str, Window]) -> bool:
        """A change is blamed only if it makes the same difference twice, which chance does not."""
        found = False
        for cause, window in variants.items():
            trial = self._play(window)
            if not (verdict := self._judge.judge(trial)).equal and not _unsteady(
                trial, self._play(window), verdict.values
            ):
                found = True
                self._name(cause, verdict.complaints[:1], control, trial)
        return found

    def _name_restore(self, plain: Window, straight: Trial) -> bool:
        """A replay without a stop repeats, but not the record. Did the original's restore lose state, or ours?"""
        replayer, history = self._replayer, self._replayer.history
        crossed = list(filter(plain.crosses, history.resumes))
        if crossed:
            stored = replayer.original.checkpoints.at(crossed[-1])
            like_it = replace(plain, restores=tuple(crossed)) if stored.damage() else replace(plain, after=stored)
            if self._judge.judge(trial := self._play(like_it)).equal:
                cause = f"lost state: the original was resumed at step {crossed[-1]}, and that changed its result."
                self._name(
                    f"{cause} {_LOST}", ["Only a replay that restores there too gives the record."], straight, trial
                )
                return True
        if plain.first > history.first_step and replayer.origin in sound_starts(replayer, 1):
            self._say(f"Replaying from the start to step {plain.last}")
            if self._judge.judge(trial := self._play(replace(plain, after=replayer.origin))).equal:
                cause = f"lost state: a restore after step {plain.first} changes the result. {_LOST}"
                self._name(cause, ["A replay from the start gives the record."], trial, straight)
                return True
        if crossed and plain.last == crossed[-1] + 1 and not replayer.known_changes():
            self._say(f"The likely cause is lost state: the original was resumed just before that step. {_LOST}")
            return True
        return False

    def _name(self, cause: str, evidence: list[str], one: Trial, other: Trial) -> None:
        self._say(f"The cause is {cause}")
        saved = [trial.folder.checkpoints.at(other.step) for trial in (one, other)]
        if all(each.index for each in saved) and (tensors := differing_tensors(*saved)):
            evidence = [*evidence, f"At step {other.step} these tensors differ: {abbreviate(tensors)}"]
        for line in evidence:
            self._say(f"  {line}")

    def _play(self, window: Window) -> Trial:
        return self._scratch.enter_context(scratch_trial(self._replayer, window))
