"""Start a run, or go on with the one that its folder already holds."""

import json
import os
import secrets
import shutil
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from omegaconf import MISSING

from toolkit.attempts.attempt import Ended, run_attempt
from toolkit.attempts.attempt_record import AttemptRecord, Start
from toolkit.attempts.recorded import describe_differences
from toolkit.commands.init_from import InitialWeights, pin_weights
from toolkit.commands.rank_zero import on_rank_zero
from toolkit.commands.resume import raised_lengths, restart_after_failures, resume_owned
from toolkit.config.clashes import CLASSES, OWN_VALUES
from toolkit.config.compose import Experiment
from toolkit.config.entry_process import end_entry_processes
from toolkit.config.files import HPARAMS
from toolkit.config.guarantee import guarantee_of
from toolkit.config.hydra_job import HYDRA_JOB_FILE
from toolkit.config.keys import INIT_DIGEST, INIT_KEY, Config, differences, identity
from toolkit.config.paths import typed_place
from toolkit.config.schema import near_misses
from toolkit.config.secrets.files import secrets_in_file
from toolkit.config.toolkit_keys import left_to_the_experiment
from toolkit.errors import ToolkitError
from toolkit.launcher.cluster import joined
from toolkit.launcher.cluster.environment import launch_id
from toolkit.launcher.placement import place, rank_environment
from toolkit.launcher.supervisor import Outcome
from toolkit.record.files import now, write_json
from toolkit.record.find import folder_for, known_as, new_run_path, readable_runs
from toolkit.record.folder import FAILED, FINISHED, INTERRUPTED, Manifest, RunFolder
from toolkit.record.inheritance import inherited, weights_of
from toolkit.record.metrics import rows
from toolkit.record.provenance import machine as provenance
from toolkit.record.provenance.source import CELLS_MODULE, Snapshot, take_snapshot
from toolkit.record.provenance.source_names import unread_keys
from toolkit.trackers.mirrors import require_trackers


def train(
    experiment: Experiment,
    *,
    debug: bool = False,
    continue_twin: bool = False,
    snapshot: Snapshot | None = None,
    argv: Sequence[str] = (),
    weights: InitialWeights | None = None,
) -> Ended:
    """With `continue_twin`, a config without `run_dir` goes on with its newest run under ./runs.

    A debug run always gets a folder of its own, so that it cannot touch the real run's. A sweep passes the
    `snapshot` and the `weights` that it took before its first run.
    """
    end_entry_processes()
    is_pinned = snapshot is not None
    if debug:
        experiment.config.update(nproc=1, workers=0, run_dir=None, max_restarts=0)
        return _train(experiment, None, snapshot, pin_weights(experiment, goes_on=False), argv, debug=True)
    if joined.join():  # to compare with the other ranks'
        snapshot = snapshot or take_snapshot(experiment.config, Path.cwd(), experiment.secrets, experiment.cells)

    def start() -> Ended:
        pinned = weights if is_pinned else pin_weights(experiment, continue_twin or launch_id(os.environ)[1])
        return _train(experiment, given_folder(experiment, continue_twin), snapshot, pinned, argv)

    return on_rank_zero(experiment, snapshot, start)


def prepare(
    experiment: Experiment, snapshot: Snapshot, continue_twin: bool, weights: InitialWeights | None = None
) -> RunFolder:
    """Make the run's record and start nothing, so that `toolkit resume` can run it elsewhere."""
    folder = given_folder(experiment, continue_twin)
    if folder and folder.holds_a_run() and _has_results(folder):
        _refuse_another_experiment(folder, experiment, may_extend=False)
        return folder
    _refuse_mistyped_keys(experiment)
    manifest = _new_manifest(experiment, weights, ())
    folder = folder or RunFolder(new_run_path(manifest.name, manifest.id))
    with folder.owned():
        _begin_record(folder, experiment, snapshot, weights)
        environment = rank_environment(experiment.keys)
        start = Start(Path.cwd(), 0, environment, provenance.collect(Path.cwd(), "cpu", environment))
        AttemptRecord(folder, manifest, experiment, start).end(Outcome(INTERRUPTED))
    return folder


def _train(
    experiment: Experiment,
    folder: RunFolder | None,
    snapshot: Snapshot | None,
    weights: InitialWeights | None,
    argv: Sequence[str],
    debug: bool = False,
) -> Ended:
    config, project = experiment.config, Path.cwd()
    require_trackers(experiment.keys)
    device, nproc = place(config, joined_size=joined.joined_size())
    if not (folder and folder.holds_a_run()):
        _refuse_mistyped_keys(experiment)
        # Taken before the folder is made, so that a missing module or too much source leaves nothing behind.
        snapshot = snapshot or take_snapshot(config, project, experiment.secrets, experiment.cells)
    manifest = _new_manifest(experiment, weights, argv, debug)
    folder = folder or RunFolder(new_run_path(manifest.name + ("-debug" if debug else ""), manifest.id))
    with folder.owned() as lock:
        if folder.holds_a_run() and _has_results(folder):
            _refuse_another_experiment(folder, experiment, may_extend=True)
            # Failed with nothing to go on from: whoever trains it again has mended the code.
            mended = folder.read_manifest().attempts[-1].status == FAILED and not folder.checkpoints.newest_first()
            ended = resume_owned(folder, experiment, lock, edited_source=mended)
        else:
            if folder.holds_a_run():
                _refuse_mistyped_keys(experiment)
            snapshot = snapshot or take_snapshot(config, project, experiment.secrets, experiment.cells)
            _begin_record(folder, experiment, snapshot, weights)
            environment = rank_environment(experiment.keys)
            machine = provenance.collect(project, device, environment)
            ended = run_attempt(folder, manifest, experiment, Start(project, nproc, environment, machine), lock)
        return restart_after_failures(ended, experiment, lock)


def given_folder(experiment: Experiment, continue_twin: bool) -> RunFolder | None:
    """`run_dir`, or the run that this start should go on with: a requeued or restarted job finds its own."""
    if run_dir := experiment.keys.run_dir:
        return folder_for(typed_place(run_dir))
    job, may_be_restart = launch_id(os.environ)
    if not (continue_twin or may_be_restart):
        return None
    wanted = identity(experiment.config)
    twins = [
        folder
        for folder, manifest in readable_runs()
        if not (manifest.debug or manifest.reproduces)
        if manifest.identity == wanted or (manifest.name == experiment.name and _has_config(folder, experiment))
        if continue_twin or (manifest.launch_id == job and manifest.attempts[-1].status != FINISHED)
    ]
    return twins[-1] if twins else None


def _has_config(folder: RunFolder, experiment: Experiment) -> bool:
    """Equal configs have two identities if a value was taken for a secret only once."""
    return folder.hparams.is_file() and not differences(folder.read_config(), _as_recorded_in(folder, experiment))


def _as_recorded_in(folder: RunFolder, experiment: Experiment) -> Config:
    has_classes = folder.read_manifest().format.keeps_config_classes
    return {key: value for key, value in experiment.config.items() if has_classes or key != CLASSES}


def _refuse_mistyped_keys(experiment: Experiment) -> None:
    """A past run's config no longer shows its interpolations, so it is taken as it is."""
    if HPARAMS in experiment.files:
        return
    config = experiment.config
    meant = near_misses(config, experiment.spelling)
    own = {key: value for key, value in config.get(OWN_VALUES, {}).items() if value != MISSING}
    cells = experiment.cells.get(f"{CELLS_MODULE}.py")
    unread = unread_keys([*meant, *own], config, Path.cwd(), experiment.given_class, cells) if meant or own else []
    for key in (key for key in unread if key in own):
        raise ToolkitError(
            f"'{key}' is {json.dumps(own[key])}, but must be a section with only the keys {', '.join(config[key])}. "
            "Correct or remove it. If it is your own key, read it by its name in your code."
        )
    if unread:
        slips = "".join(f"Nothing reads the key '{key}'. Did you mean '{meant[key]}'? " for key in unread)
        raise ToolkitError(f"{slips}Correct or remove it. If it is your own key, read it by its name in your code.")


def _new_manifest(
    experiment: Experiment, weights: InitialWeights | None, argv: Sequence[str], debug: bool = False
) -> Manifest:
    return Manifest(
        id=secrets.token_hex(4),
        name=experiment.name,
        created=now(),
        identity=identity(experiment.config),
        guarantee=guarantee_of(experiment.keys),
        project=str(Path.cwd()),
        debug=debug,
        argv=[experiment.secrets.hide_in_argument(word) for word in argv],
        launch_id=launch_id(os.environ)[0],
        parent=weights.parent if weights else None,
    )


def _has_results(folder: RunFolder) -> bool:
    """A run that died before its first step holds nothing to lose: mended code or config may start afresh."""
    last = folder.read_manifest().attempts[-1]
    has_files = any(folder.checkpoints.path.glob("*step-*")) or any(folder.output.glob("*")) or folder.outputs.exists()
    awaits_slurm = last.nproc == 0
    return last.status == FINISHED or awaits_slurm or has_files or next(rows(folder.metrics), None) is not None


def _refuse_another_experiment(folder: RunFolder, experiment: Experiment, may_extend: bool) -> None:
    if CLASSES not in _as_recorded_in(folder, experiment):
        experiment.config.pop(CLASSES, None)
    recorded = folder.read_config()
    changed = differences(recorded, experiment.config)
    # The experiment may rely on the absence of a key that came after its run began.
    for key in left_to_the_experiment(folder.read_manifest().format_version) - recorded.keys():
        experiment.config.pop(key, None)
    for key in raised_lengths(changed) if may_extend else []:
        del changed[key]
    if INIT_DIGEST not in changed and experiment.keys.init_digest:  # the same weights, wherever they lie now
        experiment.config[INIT_KEY] = folder.read_keys().init_from
    if changed:
        raise ToolkitError(
            f"{known_as(folder)} holds another experiment ({'; '.join(describe_differences(changed)[:8])}). "
            f"Choose another run_dir, or go on with that one: toolkit resume {known_as(folder)}"
        )


def _begin_record(
    folder: RunFolder, experiment: Experiment, snapshot: Snapshot, weights: InitialWeights | None
) -> None:
    for stale in (folder.cfgs, folder.provenance(1).parent, inherited(folder).path):
        shutil.rmtree(stale, ignore_errors=True)
    folder.data_hashes.unlink(missing_ok=True)
    folder.make_subfolders()
    snapshot.store(folder)
    if weights:
        weights.checkpoint.put_into(weights_of(folder))
    for notice in experiment.notices:
        print(experiment.secrets.hide(notice), file=sys.stderr)
    write_json(folder.cfgs / HYDRA_JOB_FILE, asdict(experiment.hydra_job))
    for name, path in experiment.files.items():
        # A defaults list may reach outside the config folder; its copy must stay inside the record's.
        copy = folder.cfgs.joinpath(*(part for part in Path(name).parts if part not in ("..", "/")))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(experiment.secrets.hide_in_file(path.read_bytes(), secrets_in_file))
