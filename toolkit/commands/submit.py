"""Prepare a run now, with its source frozen, for Slurm to start later."""

import os
import re
from pathlib import Path

from toolkit.commands.sweep import Point
from toolkit.commands.train import prepare
from toolkit.config.guarantee import REPEATABLE, guarantee_of
from toolkit.config.keys import data_root
from toolkit.errors import ToolkitError
from toolkit.launcher.cluster import slurm
from toolkit.record.folder import FAILED, INTERRUPTED, RunFolder


def write_batch_script(point: Point, request: slurm.Request, continue_twin: bool) -> tuple[RunFolder, Path | None]:
    """The run, and its script; None in place of that if the run is finished, running or in the queue."""
    keys = point.experiment.keys
    if guarantee_of(keys) == REPEATABLE and any(re.fullmatch(r"--nodes=\d+-\d+", each) for each in request.options):
        raise ToolkitError(
            f"backend={keys.backend} repeats only on one rank count, and a requeued job may get another. "
            "Give --nodes one number."
        )
    folder = prepare(point.experiment, point.snapshot, continue_twin, point.weights)
    manifest, job = folder.read_manifest(), _job_file(folder)
    if folder.status(manifest) not in (INTERRUPTED, FAILED) or (job.exists() and slurm.is_queued(job.read_text())):
        return folder, None
    project, run_dir, data = Path(manifest.project), folder.path.absolute(), data_root(point.experiment.config)
    wanted = {project, run_dir, *([(project / data).resolve()] if data else [])}
    mounts = sorted(path for path in wanted if not wanted.intersection(path.parents))
    script = folder.cfgs / "job.sbatch"
    script.write_bytes(os.fsencode(slurm.batch_script(manifest.name, keys, run_dir, project, mounts, request)))
    return folder, script


def queue(point: Point, folder: RunFolder, script: Path) -> str:
    job = slurm.sbatch(script, point.experiment.secrets.values)
    _job_file(folder).write_text(job)
    return job


def _job_file(folder: RunFolder) -> Path:
    return folder.logs / "slurm-job"
