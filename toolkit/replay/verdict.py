"""Compare all that a replay logged, returned and saved with the record."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from toolkit.errors import abbreviate
from toolkit.record.batches import cause_after_a_move, first_difference
from toolkit.record.diff.compare import differing_tensors, tensor_digests
from toolkit.record.findings import MACHINE
from toolkit.record.logged import describe_change, differing_names, is_ignored
from toolkit.record.metrics import Row
from toolkit.record.timings import measures_the_machine
from toolkit.replay.plan import Window
from toolkit.replay.replayer import Replayer, Say
from toolkit.replay.retry import tries
from toolkit.replay.timings import measure_timings
from toolkit.replay.trial import Trial, scratch_trial

IGNORED = "as --ignore asks"


@dataclass
class Verdict:
    # The first step that differs, if one is known to.
    step: int | None = None
    # The last step of a replay that failed, unless its layout explains that.
    failed_after: int | None = None
    # Why the replay shows nothing, or what differs.
    complaints: list[str] = field(default_factory=list)
    # The logged values that differ, where the weights do not.
    values: list[str] = field(default_factory=list)
    # The names of the values that differ and may, under the reason.
    excused: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    digest: str | None = None
    tensors_differ: bool = False
    # Why the complaints may not be the run's fault.
    doubt: str | None = None
    # The values that depend on files whose state at the window's start is unknown.
    unknowable: set[str] = field(default_factory=set)
    # In a portable run, the first step with other batches or rates, and which of the two differ.
    other_inputs: tuple[int, str] | None = None
    # Under a tolerance, the greatest relative difference of each value, and of the weights and the other tensors.
    sizes: dict[str, float] = field(default_factory=dict)

    @property
    def equal(self) -> bool:
        return not self.complaints

    @property
    def step_of_other_weights(self) -> int | None:
        """None if only logged values differ."""
        return self.step if self.tensors_differ or not self.values else None


class Judge:
    def __init__(self, replayer: Replayer, ignore: Sequence[str], say: Say) -> None:
        self._replayer, self._ignore, self._say = replayer, ignore, say
        self._is_timing: dict[str, bool] = {}

    @contextmanager
    def replay(self, window: Window, save_at: int = 0) -> Iterator[tuple[Trial, Verdict]]:
        """Replay and judge `window`, without blaming the run for the files that the replay began with."""
        with tries(self._replayer, window, lambda trial: self.judge(trial).equal, self._say, save_at) as tried:
            trial, verdict = tried.trial, self.judge(tried.trial)
            others = [each for each in tried.others if each.complete]
            if names := _differing(trial, others).intersection(verdict.values):
                # A value that comes by chance differs between them too, but it does not repeat.
                with scratch_trial(self._replayer, window, save_at=save_at) as again:
                    verdict = self.judge(trial, names - _differing(trial, [again]) if again.complete else ())
            if not verdict.equal and any(each.step != trial.step or not each.complete for each in tried.others):
                verdict.doubt = (
                    f"Files in run.output_dir changed after step {window.first}, so the replay may lack what they held "
                    "then. To rule that out, pass --from start."
                )
            yield trial, verdict

    def judge(self, trial: Trial, unknowable: Collection[str] = ()) -> Verdict:
        verdict = Verdict(unknowable=set(unknowable))
        if trial.departure:
            verdict.step, how = trial.departure
            verdict.complaints.append(f"Step {verdict.step} is the first that differs: {how}.")
        elif not trial.complete:
            return Verdict(complaints=[trial.why_it_ended()], failed_after=trial.step)
        else:
            self._compare_values(trial, verdict)
        self._compare_tensors(trial, verdict)
        verdict.other_inputs = first_difference(self._replayer.original, trial.folder)
        if verdict.equal and not self._compares_something(trial, verdict):
            verdict.complaints.append(
                "Nothing could be compared: these steps have no weights and no metrics. Use run.learner or run.track."
            )
        return verdict

    def report(self, window: Window, verdict: Verdict) -> None:
        for complaint in verdict.complaints:
            self._say(complaint)
        if verdict.doubt:
            self._say(verdict.doubt)
        if self._replayer.experiment.keys.is_portable:
            self._report_on_inputs(verdict)
        if verdict.values:
            self._say("If a value is meant to differ between runs, pass --ignore with its name.")
        if verdict.equal:
            self._say(self._describe_success(window, verdict))
        for reason, names in verdict.excused.items():
            self._say(f"Not compared, {reason}: {abbreviate(sorted(names), 20)}")

    def _describe_success(self, window: Window, verdict: Verdict) -> str:
        first, last = max(window.first, self._replayer.history.first_step), window.last
        steps = f"from step {first + 1} to {last}" if first < last else f"of step {last}"
        digest = f", and so is the digest {verdict.digest} of step {last}" if verdict.digest else ""
        return f"Equal bits: every fingerprint and logged value {steps} is as recorded{digest}."

    def _report_on_inputs(self, verdict: Verdict) -> None:
        step, inputs = verdict.other_inputs or (None, None)
        if inputs:
            effect = ", though without an effect so far" * verdict.equal
            self._say(f"The {inputs} already differ from the record's in step {step}{effect}.")
        elif verdict.step is not None:
            self._say("The batches and the learning rates are as recorded.")
        changed = self._replayer.not_as_recorded(verdict.step_of_other_weights)
        if verdict.step is not None and changed.keys() == {MACHINE}:
            self._say(f"The likely cause is the other machine: {cause_after_a_move(inputs)}.")

    def _compares_something(self, trial: Trial, verdict: Verdict) -> bool:
        return bool(verdict.digest) or any(len(row) > 1 for row in trial.rows())

    def _names_that_differ(self, recorded: Row, replayed: Row) -> list[str]:
        return differing_names(recorded, replayed)

    def _compare_values(self, trial: Trial, verdict: Verdict) -> None:
        history = self._replayer.history
        # The record's row of such a step may also hold what an evaluation logged, which this replay does not run.
        open_ends = {history.last_step, *history.extensions} - history.earlier_ends.difference([trial.step])
        if trial.window.evaluates:
            open_ends.discard(trial.step)
        steps: dict[str, list[int]] = defaultdict(list)
        changes: dict[str, str] = {}
        for recorded, replayed in zip(trial.rows(self._replayer.original), trial.rows(), strict=True):
            for name in self._names_that_differ(recorded, replayed):
                if name not in replayed and replayed["step"] in open_ends:
                    verdict.excused[f"since the original may have logged them after step {replayed['step']}"].add(name)
                elif reason := self._excuse(trial, name, replayed):
                    verdict.excused[reason].add(name)
                elif name not in verdict.unknowable:
                    steps[name].append(replayed["step"])
                    changes[name] = changes.get(name) or describe_change(name, recorded, replayed)
        if unknown := {name: each for name, each in steps.items() if name not in self._is_timing}:
            self._say(
                f"Replaying a few steps under a synthetic clock, to see if these are timings: {abbreviate(unknown)}"
            )
            self._is_timing |= measure_timings(self._replayer, trial, unknown, self._say)
        for name in steps:
            if self._is_timing[name]:
                verdict.excused["as they follow the clock"].add(name)
            else:
                verdict.values.append(name)
        if verdict.values:
            verdict.step = min(steps[name][0] for name in verdict.values)
            at_once = [name for name in verdict.values if steps[name][0] == verdict.step]
            first = abbreviate(changes[name] for name in at_once)
            where = ", or what follows the loop," if trial.window.evaluates and verdict.step == trial.step else ""
            verdict.complaints.append(f"Step {verdict.step}{where} is the first that differs: {first}.")
            if later := [name for name in verdict.values if name not in at_once]:
                verdict.complaints.append(f"These differ later: {abbreviate(later)}")

    def _excuse(self, trial: Trial, name: str, replayed: Row) -> str | None:
        value = replayed.get(name)
        if is_ignored(name, self._ignore):
            return IGNORED
        if measures_the_machine(name):
            return "as their names measure the machine"
        if isinstance(value, str) and any(
            str(each.absolute()) in value for each in (trial.folder.path, self._replayer.sandbox_base.root)
        ):
            return "as they hold the replay's own folder"
        return None

    def _compare_tensors(self, trial: Trial, verdict: Verdict) -> None:
        for ours in reversed(trial.folder.checkpoints.newest_first()):
            theirs = self._replayer.original.checkpoints.at(ours.step)
            if not (ours.index and theirs.index) or theirs.damage():
                continue
            if tensors := differing_tensors(theirs, ours):
                verdict.step = min(ours.step, ours.step if verdict.step is None else verdict.step)
                verdict.tensors_differ = True
                verdict.complaints.append(f"At step {ours.step} these tensors differ: {abbreviate(tensors)}")
                return
            if ours.step == trial.step and tensor_digests(ours):
                verdict.digest = ours.index["digest"]


def _differing(trial: Trial, others: list[Trial]) -> set[str]:
    pairs = (pair for other in others for pair in zip(trial.rows(), other.rows(), strict=False))
    return {name for pair in pairs for name in differing_names(*pair)}
