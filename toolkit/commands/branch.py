"""`toolkit branch`: a new run that goes on from another run's checkpoint, with all of its state and other settings."""

import contextlib
import os
import secrets
import shutil
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from toolkit.attempts.attempt import Ended, run_attempt
from toolkit.attempts.attempt_record import Start
from toolkit.attempts.recorded import (
    describe_differences,
    on_allowed_ranks,
    outside_changes,
    recorded_experiment,
    working_folder,
)
from toolkit.commands.init_from import parent_at
from toolkit.commands.rank_zero import on_rank_zero
from toolkit.commands.resume import (
    mention_edits,
    notify,
    nproc_that_the_bits_depend_on,
    raised_lengths,
    restart_after_failures,
    resume_owned,
)
from toolkit.config.compose import Experiment, dependent_overrides
from toolkit.config.entry_process import end_entry_processes
from toolkit.config.guarantee import RECORDED, guarantee_of
from toolkit.config.hydra_job import HYDRA_JOB_FILE
from toolkit.config.keys import BRANCH_DIGEST, differences, identity
from toolkit.config.paths import typed_place
from toolkit.errors import ToolkitError, abbreviate
from toolkit.launcher.cluster import joined
from toolkit.launcher.cluster.environment import launch_id
from toolkit.launcher.placement import place, rank_environment
from toolkit.record.files import now, read_json
from toolkit.record.find import folder_for, known_as, lies_in, new_run_path
from toolkit.record.findings import standing_of
from toolkit.record.folder import BRANCH, Manifest, Parent, RunFolder
from toolkit.record.inheritance import (
    HeldCheckpoint,
    begin_at_branch_point,
    branch_step,
    hold,
    inherited,
    initial_weights,
    pass_on_weights,
)
from toolkit.record.integrity import changes_to_copy
from toolkit.record.metrics import MetricsWriter, is_followed_by_a_loop, rows_from
from toolkit.record.output_files import OutputFiles, begin_listing
from toolkit.record.provenance import machine as provenance
from toolkit.record.provenance import source
from toolkit.record.provenance.data import DATA_ROOT, DataHashes, Notes
from toolkit.record.provenance.data_file import additions_of
from toolkit.record.provenance.journal import journal_of
from toolkit.record.provenance.schema import read_provenance
from toolkit.replay.history import History
from toolkit.replay.replayer import copy_source_and_configs
from toolkit.trackers.mirrors import require_trackers

# A branch without a change must repeat this many of its parent's steps, as a resume must.
_STEPS_COMPARED = 100


def branch(parent: RunFolder, which: str, overrides: list[str], edited_source: bool = False) -> Ended:
    """`which` is `last`, `best` or a step."""
    experiment = _experiment(parent, overrides)
    end_entry_processes()
    return on_rank_zero(experiment, None, lambda: _branch(parent, which, experiment, edited_source))


def _experiment(parent: RunFolder, overrides: list[str]) -> Experiment:
    experiment, manifest = recorded_experiment(parent, overrides, for_new_run=True), parent.read_manifest()
    if manifest.debug:
        raise ToolkitError(
            f"{known_as(parent)} is a debug run, which cannot be continued. Train again without --debug."
        )
    if (parent.cfgs / HYDRA_JOB_FILE).exists():
        typed = read_json(parent.cfgs / HYDRA_JOB_FILE)["overrides"]
    else:
        typed = [word for word in manifest.attempts[0].command[1:] if "=" in word and not word.startswith("-")]
    try:
        implied = dependent_overrides(
            parent.read_config(), experiment.config, parent.cfgs, manifest.name, typed, manifest.format_version
        )
    except ToolkitError as error:
        notify(f"Only the keys that you name change, and none that interpolates them. {error}")
        implied = []
    if implied:
        experiment = recorded_experiment(parent, [*overrides, *implied], for_new_run=True)
    return replace(experiment, name=manifest.name)


def _branch(parent: RunFolder, which: str, experiment: Experiment, edited_source: bool) -> Ended:
    theirs, config, keys = parent.read_manifest(), experiment.config, experiment.keys
    project, held = working_folder(theirs), hold(parent, which)
    best = _best_before(parent, held)
    initial_weights(parent, keys)
    require_trackers(keys)
    bound_nproc = nproc_that_the_bits_depend_on(theirs, parent.checkpoints.at(held.step + 1))
    device, nproc = place(on_allowed_ranks(config, theirs), bound_nproc, joined.joined_size())
    recorded = read_provenance(parent)
    environment = rank_environment(keys, recorded["environment"])
    machine = provenance.collect(project, device, environment)

    history, data = History(parent, theirs), DataHashes(parent, config, project)
    earlier = parent.read_config() | history.lengths_after(held.step - 1)
    changed = differences(earlier, config)
    if DATA_ROOT in data.trees:
        changed.pop(DATA_ROOT, None)  # the files decide, wherever they lie now
    others = outside_changes(parent, recorded, machine, data, resuming=True) + _changes_since(theirs, held.step)
    snapshot = source.take_snapshot(config, project, experiment.secrets) if edited_source else None
    others += _edits(parent, experiment, project, snapshot)
    is_extension = bool(changed) and not others and changed.keys() == set(raised_lengths(changed))
    origin = replace(
        parent_at(BRANCH, theirs, held), changes=describe_differences(changed) + others, is_extension=is_extension
    )
    if not is_followed_by_a_loop(parent.metrics, held.step):
        _require_steps_left(held, origin.changes, (earlier.get("steps"), config.get("steps")))
    config[BRANCH_DIGEST] = origin.digest
    manifest = _new_manifest(theirs, experiment, origin)
    if standing_of(parent, theirs).guarantee == RECORDED != theirs.guarantee:  # a replay has withdrawn it
        manifest.guarantee = RECORDED

    run_dir = typed_place(keys.run_dir) if keys.run_dir else None
    if run_dir and lies_in(run_dir, parent):
        raise ToolkitError(f"{run_dir} is the parent's folder, or lies in it. Give the branch another run_dir.")
    folder = folder_for(run_dir or new_run_path(f"{manifest.name}-branch", manifest.id))
    with folder.owned() as lock:
        if folder.holds_a_run():
            if branch_step(folder.read_manifest()) != held.step or differences(folder.read_config(), config):
                raise ToolkitError(
                    f"{known_as(folder)} holds another run than this branch. Choose another run_dir, or go on with "
                    f"that one: toolkit resume {known_as(folder)}"
                )
            return restart_after_failures(resume_owned(folder, experiment, lock), experiment, lock)
        _inherit(parent, folder, [held, *best])
        if snapshot:
            snapshot.store(folder)
        if origin.changes and not is_extension:  # it may read other files than its parent did
            fresh = DataHashes(folder, config, project)
            fresh.notes = Notes(complete=True, code=[])
            fresh.save()
        else:
            _copy_record_of_inputs(parent, folder)
        if not origin.changes and theirs.guarantee != RECORDED and bound_nproc in (None, nproc):
            seam = MetricsWriter(folder.seam)
            for row in islice(rows_from(parent.metrics, held.step + 1), _STEPS_COMPARED):
                seam.write(row)
        start = Start(project, nproc, environment, machine, folder.checkpoints.at(held.step))
        return restart_after_failures(run_attempt(folder, manifest, experiment, start, lock), experiment, lock)


def _best_before(parent: RunFolder, held: HeldCheckpoint) -> list[HeldCheckpoint]:
    """So that the branch's best checkpoint is that of all its steps, as far as the parent has kept them."""
    settings = parent.read_keys().checkpoint
    earlier = parent.checkpoints.best_first(settings, up_to=held.step)
    with contextlib.suppress(FileNotFoundError):  # a live parent has just found a better one
        return [HeldCheckpoint(each) for each in earlier[:1] if each.step < held.step]
    return []


def _changes_since(manifest: Manifest, step: int) -> list[str]:
    """What the parent changed after this checkpoint. The branch has the parent's present config, code and data."""
    found = [change for each in manifest.attempts if each.from_step >= max(1, step) for change in each.changes]
    for each in manifest.parent.lineage() if manifest.parent else []:
        if each.kind != BRANCH or each.step < step:
            break
        found = each.changes + found
    return found


def _edits(parent: RunFolder, experiment: Experiment, project: Path, snapshot: source.Snapshot | None) -> list[str]:
    if snapshot:
        edited = source.differing(source.recorded_hashes(parent), snapshot.hashes())
        return [f"source: edited {abbreviate(name.partition('/')[2] for name in edited)}"] if edited else []
    for change in changes_to_copy(parent):
        raise ToolkitError(
            f"In {known_as(parent)}, {change}. Undo that, or pass --edited-source to run your working files."
        )
    mention_edits(parent, experiment, project, "The recorded copy runs; branch --edited-source runs the edits.")
    return []


def _require_steps_left(held: HeldCheckpoint, changes: list[str], steps: tuple[Any, Any]) -> None:
    """Without a change, a branch from the end is a copy of the run. With one, it would only seem to have trained.

    `steps` is that key's old and new value. An experiment may mean something else by it than the loop's length.
    """
    progress, advice = held.progress(), "choose an earlier checkpoint with --step."
    if changes and progress["left_early"]:
        raise ToolkitError(f"The run left its loop at step {held.step}, so no step follows. To go on, {advice}")
    if changes and steps[0] == progress["total"] and steps[1] is not None and steps[1] <= held.step:
        raise ToolkitError(
            f"The branch would begin after step {held.step}, so steps={steps[1]} leaves it nothing to train. "
            f"Raise steps, or {advice}"
        )
    if held.step == progress["total"] and steps[0] == steps[1]:
        notify(f"Step {held.step} is the run's last. Unless the branch is longer, only the code after the loop runs.")


def _new_manifest(theirs: Manifest, experiment: Experiment, origin: Parent) -> Manifest:
    """It keeps the parent's format, so that the fingerprints of both can be compared."""
    return replace(
        theirs,
        id=secrets.token_hex(4),
        created=now(),
        identity=identity(experiment.config),
        guarantee=guarantee_of(experiment.keys),
        project=str(working_folder(theirs)),
        launch_id=launch_id(os.environ)[0],
        reproduces=None,
        parent=origin,
        attempts=[],
    )


def _inherit(parent: RunFolder, folder: RunFolder, held: list[HeldCheckpoint]) -> None:
    """The first of `held` is the branch point."""
    kept = inherited(folder)
    for stale in (kept.path, folder.checkpoints.path, folder.source, folder.output):  # of a start that was killed
        shutil.rmtree(stale, ignore_errors=True)
    copy_source_and_configs(parent, folder)
    pass_on_weights(parent, folder)
    for each in held:
        each.put_into(kept.checkpoints)
    kept.output.mkdir()
    _copy_outputs(parent, held[0], kept.output)
    shutil.copytree(kept.output, folder.output, symlinks=True, dirs_exist_ok=True)
    begin_at_branch_point(folder, parent, held[0].step)
    for file in filter(Path.exists, (parent.imports, parent.broadcasts)):
        shutil.copyfile(file, folder.part(file.name))


def _copy_outputs(parent: RunFolder, held: HeldCheckpoint, target: Path) -> None:
    """Only what the parent's output/ is known to have held at that step."""
    listed, at_its_start = held.outputs(), inherited(parent).output
    if listed is None and held.step == branch_step(parent.read_manifest()):
        listed = begin_listing(at_its_start, None)()
    if listed is None and any(parent.output.glob("*")):
        notify(
            f"An earlier toolkit wrote the checkpoint of step {held.step}, and did not note what {parent.output} held "
            "then. So the branch's output/ starts empty."
        )
    lost = (listed or OutputFiles()).copy([parent.output, at_its_start], target)
    if lost.changed:
        notify(
            f"These files of the parent's output/ were rewritten after step {held.step}, or are links that lead out of "
            f"it, so the branch starts without them: {abbreviate(lost.changed, 8)}"
        )
    if lost.deleted:
        notify(
            f"The parent's output/ lacks {lost.deleted} of the files that it had at step {held.step}, so the branch "
            "starts without those. An archive has none of them."
        )


def _copy_record_of_inputs(parent: RunFolder, folder: RunFolder) -> None:
    notes = parent.provenance(1).parent
    journals = notes.glob(journal_of(parent, "*").name)
    for file in (*additions_of(parent), parent.data_hashes, notes / "inputs.json", *journals):
        if file.exists():
            shutil.copyfile(file, folder.path / file.relative_to(parent.path))
