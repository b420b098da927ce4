"""Prepare a run now, with its source frozen, for Slurm to start later."""

from pathlib import Path

from toolkit.actions.train import prepare
from toolkit.config.compose import Experiment
from toolkit.config.keys import data_root
from toolkit.launcher.slurm import Request, batch_script
from toolkit.record.folder import FAILED, INTERRUPTED, RunFolder
from toolkit.record.source import Snapshot


def write_batch_script(
    experiment: Experiment, snapshot: Snapshot, request: Request, continue_twin: bool
) -> tuple[RunFolder, Path | None]:
    """The run, and its script; None in place of that if the run is finished or running."""
    folder = prepare(experiment, snapshot, continue_twin)
    manifest = folder.read_manifest()
    if folder.status(manifest) not in (INTERRUPTED, FAILED):
        return folder, None
    project, run_dir, data = Path(manifest.project), folder.path.absolute(), data_root(experiment.config)
    wanted = {project, run_dir, *([(project / data).resolve()] if data else [])}
    mounts = sorted(path for path in wanted if not wanted.intersection(path.parents))
    script = folder.cfgs / "job.sbatch"
    script.write_text(batch_script(manifest.name, run_dir, project, mounts, request))
    return folder, script
