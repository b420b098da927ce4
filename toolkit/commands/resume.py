"""Go on with a run from its newest sound checkpoint, unless that would void its guarantee."""

import sys
from pathlib import Path

from toolkit.attempts.attempt import Ended, complete_mirrors, run_attempt
from toolkit.attempts.attempt_record import Start
from toolkit.attempts.recorded import (
    Differences,
    describe_differences,
    describe_need_of_one_rank,
    moves_since,
    on_allowed_ranks,
    outside_changes,
    recorded_experiment,
    working_folder,
)
from toolkit.commands.rank_zero import on_rank_zero
from toolkit.config.compose import Experiment
from toolkit.config.guarantee import EXACT, RECORDED, REPEATABLE
from toolkit.config.keys import LENGTHS, differences
from toolkit.errors import ToolkitError, abbreviate
from toolkit.launcher.cluster import joined
from toolkit.launcher.placement import place, rank_environment
from toolkit.launcher.supervisor import Outcome
from toolkit.record.checkpoints import Checkpoint, first_sound
from toolkit.record.files import read_json
from toolkit.record.find import known_as
from toolkit.record.findings import standing_of
from toolkit.record.folder import FAILED, FINISHED, SECOND_LOOK, Manifest, RunFolder
from toolkit.record.inheritance import branch_point, branch_step
from toolkit.record.integrity import changes_to_copy
from toolkit.record.metrics import last_step, rows
from toolkit.record.provenance import machine as provenance
from toolkit.record.provenance import source
from toolkit.record.provenance.data import DATA_ROOT, DataHashes
from toolkit.record.provenance.moves import binding_changes
from toolkit.record.provenance.schema import Provenance, read_provenance
from toolkit.replay.restore_check import check_restore, needs_check
from toolkit.trackers.mirrors import require_trackers


def resume(
    folder: RunFolder,
    overrides: list[str],
    allow_changes: bool = False,
    edited_source: bool = False,
    unprotected: bool = False,
) -> Ended:
    experiment = recorded_experiment(folder, overrides)

    def go_on() -> Ended:
        with folder.owned() as lock:
            ended = resume_owned(
                folder, experiment, lock, allow_changes, edited_source, as_recorded=True, unprotected=unprotected
            )
            return restart_after_failures(ended, experiment, lock)

    return on_rank_zero(experiment, None, go_on)


def restart_after_failures(ended: Ended, experiment: Experiment, lock: int) -> Ended:
    most = experiment.keys.max_restarts
    for number in range(1, most + 1):
        if not ended.outcome.calls_for_a_restart:
            break
        notify(f"{ended.outcome.report}\nRestart {number} of {most}.")
        try:
            ended = resume_owned(ended.folder, experiment, lock)
        except ToolkitError:
            complete_mirrors(ended.folder, experiment)
            raise
    if most and ended.outcome.calls_for_a_restart:
        complete_mirrors(ended.folder, experiment)
    return ended


def resume_owned(
    folder: RunFolder,
    experiment: Experiment,
    lock: int,
    allow_changes: bool = False,
    edited_source: bool = False,
    as_recorded: bool = False,
    unprotected: bool = False,
) -> Ended:
    """`as_recorded`: the user asked for this run, and not for the result of today's code and data.

    `unprotected`: a replay that checks the restore may run without a sandbox.
    """
    manifest, config = folder.read_manifest(), experiment.config
    if manifest.debug:
        raise ToolkitError(f"{known_as(folder)} is a debug run, which cannot be resumed. Train again without --debug.")
    project = working_folder(manifest)
    changed = differences(folder.read_config(), config, manifest.format_version)
    extended = {key: list(changed.pop(key)) for key in raised_lengths(changed)}
    # A branch may hold an earlier checkpoint too, as its best. It cannot go on from that one.
    checkpoints = [each for each in folder.checkpoints.newest_first() if each.step >= (branch_step(manifest) or 0)]
    checkpoint = first_sound(checkpoints, notify) or branch_point(folder, manifest)
    whole = not checkpoints or checkpoint is checkpoints[0]
    if manifest.attempts[-1].status == FINISHED and whole and not (extended or changed):
        stale = outdated(folder, experiment, _working_source(experiment, project if as_recorded else Path.cwd()))
        if stale and not as_recorded:
            raise ToolkitError(f"{describe_outdated(folder, stale)} Train into another folder, or undo that.")
        notify(f"{known_as(folder)} is finished already. To train it further, raise steps.")
        if stale:
            notify(describe_outdated(folder, stale))
        return Ended(folder, Outcome(FINISHED))

    recorded = read_provenance(folder)
    require_trackers(experiment.keys)
    guarantee = standing_of(folder, manifest).guarantee
    bound_nproc = nproc_that_the_bits_depend_on(manifest, checkpoint) if guarantee == REPEATABLE else None
    device, nproc = place(on_allowed_ranks(config, manifest), bound_nproc, joined.joined_size())
    if manifest.needs_one_rank and nproc == 1:
        notify(describe_need_of_one_rank(manifest))
    environment = rank_environment(experiment.keys, recorded["environment"] if checkpoint else None)
    machine = provenance.collect(project, device, environment)
    data = DataHashes(folder, config, project)
    if DATA_ROOT in data.trees:
        changed.pop(DATA_ROOT, None)  # the files decide, wherever they lie now
    # Without a checkpoint the run begins again, so no earlier machine or data has any part in its result.
    changes = describe_differences(changed)
    moved: list[str] = []
    if checkpoint and experiment.keys.is_portable and folder.read_keys().is_portable:
        moved = _moves(folder, manifest, checkpoint, machine)
        changes += binding_changes(recorded, machine) + data.changes(resuming=True)
    elif checkpoint:
        changes += outside_changes(folder, recorded, machine, data, resuming=True)
    if not edited_source:
        changes += changes_to_copy(folder)
    if checkpoint is None and manifest.attempts[-1].status == FINISHED:
        changes.append("its checkpoints are gone, so it would start over and replace its metrics")
    # Whoever types another rank count has asked for it.
    other_ranks = [f"nproc: was {bound_nproc}, is {nproc}"] if bound_nproc not in (None, nproc) else []
    if experiment.keys.nproc != nproc:
        changes, other_ranks = changes + other_ranks, []
    edits = _edits(folder, experiment, project) if edited_source else None
    is_as_before = not (changes or other_ranks or edits) and guarantee != RECORDED
    has_own_steps = checkpoint and checkpoint.step != branch_step(manifest)
    if checkpoint and has_own_steps and is_as_before and needs_check(folder, checkpoint, bool(extended), bool(moved)):
        placed = config | {"device": device}
        changes += filter(None, [check_restore(folder, checkpoint, placed, notify, moved, unprotected)])
    if changes and not allow_changes:
        raise ToolkitError(
            f"Resuming {known_as(folder)} would void its guarantee ({guarantee}):\n"
            + "".join(f"  - {change}\n" for change in changes)
            + f"Undo that, or go on without the guarantee: toolkit resume --allow-changes {known_as(folder)}"
        )
    if edits:
        changes.append(_adopt_edits(folder, edits, len(manifest.attempts)))
    elif not edited_source:
        way = "another run_dir" if experiment.cells else "resume --edited-source"
        mention_edits(folder, experiment, project, f"The recorded copy runs; {way} runs the edits.")
    if other_ranks and manifest.guarantee == EXACT:  # only a doubt binds it, so this may prove to be no change
        notify(
            f"The result may depend on the number of ranks ({other_ranks[0]}), so the run's guarantee is "
            f"'{RECORDED}' until toolkit reproduce passes on other ranks."
        )
    else:
        changes += other_ranks
    if changes:
        data.accept()
    if checkpoint:
        _mention_lost_rows(folder, checkpoint)
    folder.make_subfolders()
    folder.checkpoints.rewind(checkpoint)
    start = Start(project, nproc, environment, machine, checkpoint, extended, changes, allow_changes, moved=moved)
    looks = _second_looks(folder)
    ended = run_attempt(folder, manifest, experiment, start, lock)
    if ended.outcome.status == FAILED and not ended.outcome.stop_requested and _second_looks(folder) > looks:
        notify(str(ended.outcome.report))
        return resume_owned(folder, experiment, lock, allow_changes, as_recorded=as_recorded)
    return ended


def _moves(folder: RunFolder, manifest: Manifest, checkpoint: Checkpoint, machine: Provenance) -> list[str]:
    """Since the attempt that made the checkpoint, or else since the last, which may have left rows to compare."""
    last = len(manifest.attempts)
    maker = max((n for n, each in enumerate(manifest.attempts, 1) if each.from_step < checkpoint.step), default=1)
    return moves_since(folder, maker, machine) or moves_since(folder, last, machine)


def _second_looks(folder: RunFolder) -> int:
    return sum(SECOND_LOOK in row for row in rows(folder.seam)) if folder.holds_a_run() else 0


def nproc_that_the_bits_depend_on(manifest: Manifest, checkpoint: Checkpoint | None) -> int | None:
    is_doubted = manifest.guarantee == EXACT and manifest.doubts
    if not (manifest.guarantee == REPEATABLE or is_doubted) or checkpoint is None:
        return None
    return next((each.nproc for each in reversed(manifest.attempts) if each.from_step < checkpoint.step), None)


def raised_lengths(changed: Differences) -> list[str]:
    numbers = [key for key in LENGTHS if key in changed and all(isinstance(n, int | float) for n in changed[key])]
    return [key for key in numbers if changed[key][1] > changed[key][0]]


def outdated(folder: RunFolder, experiment: Experiment, working: source.Snapshot | None) -> list[str]:
    """How the data, and the `working` files of the code that the run ran, differ from its record."""
    data = DataHashes(folder, experiment.config, working_folder(folder.read_manifest()))
    recorded = source.recorded_hashes(folder)
    ran = _may_have_run(folder, list(recorded)) if data.notes.code is None else data.notes.code
    edited = [name for name in source.differing(recorded, working.hashes()) if name in ran] if working else []
    code = [f"code, edited: {abbreviate(name.partition('/')[2] for name in edited)}"] if edited else []
    return data.changes() + data.changed_caches() + code


def _may_have_run(folder: RunFolder, names: list[str]) -> list[str]:
    """For a record that does not list the files which ran, only the top-level modules."""
    imported = {*read_json(folder.imports), "experiments"} if folder.imports.exists() else None
    code = (name for name in names if name.endswith(".py"))
    return [name for name in code if source.may_have_run(Path(name.partition("/")[2]), imported)]


def describe_outdated(folder: RunFolder, changes: list[str]) -> str:
    return f"{known_as(folder)} was made from other data or code than today's ({'; '.join(changes)})."


def mention_edits(folder: RunFolder, experiment: Experiment, project: Path, consequence: str) -> None:
    if (snapshot := _working_source(experiment, project)) is None:
        return
    recorded, working = source.recorded_hashes(folder), snapshot.hashes()
    if edited := [name for name in source.differing(recorded, working) if name in recorded and _is_code(name)]:
        names = abbreviate(name.partition("/")[2] for name in edited)
        notify(f"Edited since the run began: {names}. {consequence}")


def _is_code(name: str) -> bool:
    return name.endswith(".py") or name.startswith(f"{source.CELLS}/")


def _mention_lost_rows(folder: RunFolder, checkpoint: Checkpoint) -> None:
    """No crash loses these, since they reach the disk before the checkpoint, which also holds its own step's row."""
    first, last = last_step(folder.metrics) + 1, checkpoint.step - 1
    if first <= last:
        notify(
            f"{folder.metrics} was cut short: the rows of steps {first} to {last} are missing. The run goes on to "
            "the same weights, but toolkit verify will report the gap."
        )


def _working_source(experiment: Experiment, project: Path) -> source.Snapshot | None:
    try:
        return source.take_snapshot(experiment.config, project, experiment.secrets, experiment.cells)
    except ToolkitError:  # the project is gone or has grown: the copy does not need it
        return None


def _edits(folder: RunFolder, experiment: Experiment, project: Path) -> source.Snapshot | None:
    """The working files, if they differ from the record's copy."""
    snapshot = source.take_snapshot(experiment.config, project, experiment.secrets, experiment.cells)
    return snapshot if source.differing(source.hashes_of_copy(folder), snapshot.hashes()) else None


def _adopt_edits(folder: RunFolder, snapshot: source.Snapshot, attempts: int) -> str:
    """Make the working files the record's source, and keep the copy that the earlier attempts ran."""
    edited = source.differing(source.hashes_of_copy(folder), snapshot.hashes())
    earlier = folder.provenance(attempts).with_name(f"source-until-attempt-{attempts}")
    if not earlier.exists():
        folder.source.rename(earlier)
    snapshot.store(folder)
    return f"source: edited {abbreviate(edited)}"


def notify(text: str) -> None:
    print(text, file=sys.stderr)
