"""The folder that stands for rank 0's on a machine that does not see that one. The ranks fill it."""

import shutil
import socket
from dataclasses import replace
from pathlib import Path

from toolkit.protocol.job import TRAIN, Job
from toolkit.record.find import working_copy_of
from toolkit.record.folder import LOCK, RunFolder


def with_own_folder(job: Job, launch: str) -> Job:
    """It is never at rank 0's path, so that a shared disk which is only slow to show a file comes to no harm."""
    assert job.url
    place = working_copy_of(job.url)
    folder = RunFolder(place.with_name(f"{place.name}-{job.mode}-on-{socket.gethostname()}") / launch)
    folder.path.mkdir(parents=True, exist_ok=True)
    (logs := folder.path.with_name("logs")).mkdir(exist_ok=True)
    for earlier in set(folder.path.parent.iterdir()) - {folder.path, logs}:
        shutil.rmtree(earlier, ignore_errors=True)
    folder.make_subfolders()
    (folder.path / LOCK).touch()
    output = folder.output if job.mode == TRAIN else folder.part(job.mode)
    output.mkdir(exist_ok=True)
    project = Path(job.project) if Path(job.project).is_dir() else Path.cwd()

    def moved(path: str) -> str:
        for theirs, ours in ((job.run_dir, folder.path), (job.project, project)):
            if Path(path).is_relative_to(theirs):
                return str(ours / Path(path).relative_to(theirs))
        return path

    return replace(
        job,
        config=job.config | ({"run_dir": str(folder.path)} if job.keys.run_dir else {}),
        run_dir=str(folder.path),
        output_dir=str(output),
        log_dir=str(logs),
        project=str(project),
        source_copies={moved(base): moved(copy) for base, copy in job.source_copies.items()},
        checkpoint=job.checkpoint and moved(job.checkpoint),
        initial_weights=job.initial_weights and moved(job.initial_weights),
        has_own_folder=True,
    )
