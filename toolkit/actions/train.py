"""Start a run, or go on with the one that its folder already holds."""

import secrets
import shutil
from pathlib import Path

from toolkit.actions.attempt import Ended, Start, run_attempt
from toolkit.actions.resume import describe_differences, raised_lengths, resume_owned
from toolkit.config.compose import Experiment
from toolkit.config.guarantee import guarantee_of
from toolkit.config.keys import differences, identity
from toolkit.errors import ToolkitError
from toolkit.launcher.placement import place, rank_environment
from toolkit.record import provenance
from toolkit.record.files import now
from toolkit.record.find import new_run_path, readable_runs
from toolkit.record.folder import FAILED, FINISHED, Manifest, RunFolder
from toolkit.record.metrics import rows
from toolkit.record.source import Snapshot, take_snapshot


def train(experiment: Experiment, debug: bool = False) -> Ended:
    """A debug run always gets a folder of its own, so that it cannot touch the real run's."""
    config, project = experiment.config, Path.cwd()
    if debug:
        config.update(nproc=1, workers=0, run_dir=None)
    device, nproc = place(config)
    folder = RunFolder(Path(config["run_dir"]).expanduser()) if config["run_dir"] else None
    # Taken before the folder is made, so that a missing module or too much source leaves nothing behind.
    snapshot = None if folder and folder.holds_a_run() else take_snapshot(config, project, experiment.secrets)
    run_id = secrets.token_hex(4)
    folder = folder or RunFolder(new_run_path(experiment.name + ("-debug" if debug else ""), run_id))
    with folder.owned() as lock:
        if folder.holds_a_run() and _has_results(folder):
            _refuse_another_experiment(folder, experiment)
            # Failed with nothing to go on from: whoever trains it again has mended the code.
            mended = folder.read_manifest().attempts[-1].status == FAILED and not folder.checkpoints.newest_first()
            return resume_owned(folder, experiment, lock, edited_source=mended)
        manifest = Manifest(run_id, experiment.name, now(), identity(config), guarantee_of(config), str(project), debug)
        _begin_record(folder, experiment, snapshot or take_snapshot(config, project, experiment.secrets))
        environment = rank_environment(config)
        machine = provenance.collect(project, device, environment)
        return run_attempt(folder, manifest, experiment, Start(project, nproc, environment, machine), lock)


def find_twin(experiment: Experiment) -> RunFolder | None:
    """The newest run of this very experiment under ./runs."""
    wanted = identity(experiment.config)
    twins = [folder for folder, manifest in readable_runs() if manifest.identity == wanted and not manifest.debug]
    return twins[-1] if twins else None


def _has_results(folder: RunFolder) -> bool:
    """A run that died before its first step holds nothing to lose: mended code or config may start afresh."""
    finished = folder.read_manifest().attempts[-1].status == FINISHED
    has_files = any(folder.checkpoints.path.glob("*step-*")) or any(folder.output.glob("*"))
    return finished or has_files or next(rows(folder.metrics), None) is not None


def _refuse_another_experiment(folder: RunFolder, experiment: Experiment) -> None:
    changed = differences(folder.read_config(), experiment.config)
    for key in raised_lengths(changed):
        del changed[key]
    if changed:
        raise ToolkitError(
            f"{folder.path} holds another experiment ({'; '.join(describe_differences(changed))}). "
            f"Choose another run_dir, or go on with that one: toolkit resume {folder.path}"
        )


def _begin_record(folder: RunFolder, experiment: Experiment, snapshot: Snapshot) -> None:
    for stale in (folder.cfgs, folder.provenance(1).parent):
        shutil.rmtree(stale, ignore_errors=True)
    folder.data_hashes.unlink(missing_ok=True)
    folder.make_subfolders()
    snapshot.store(folder)
    for name, path in experiment.files.items():
        # A defaults list may reach outside the config folder; its copy must stay inside the record's.
        copy = folder.cfgs.joinpath(*(part for part in Path(name).parts if part not in ("..", "/")))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(experiment.secrets.hide_in_bytes(path.read_bytes()))
