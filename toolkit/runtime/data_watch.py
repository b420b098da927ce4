"""Find the data that an experiment reads while it sets itself up, and put its hashes in the record."""

import os
import sys
from pathlib import Path
from typing import Any

from toolkit.config.keys import flatten
from toolkit.launcher.job import Job
from toolkit.record.data import DataHashes
from toolkit.record.folder import RunFolder


class DataWatch:
    """Sees each file that Python opens. Those in the project, or under a path in the config, are data."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._declared: list[Path] = []
        self._read: set[str] = set()
        self._written: set[str] = set()
        self._watching = True
        sys.addaudithook(self._audit)

    def declare(self, path: Path) -> None:
        self._declared.append(path)

    def record(self) -> None:
        self._watching = False
        job = self._job
        named = [value for value in flatten(job.config).values() if isinstance(value, str)]
        hashes = DataHashes(RunFolder(Path(job.run_dir)), job.config, Path(job.project))
        hashes.record_reads(self._read - self._written, named, self._declared)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and self._watching and not isinstance(arguments[0], int):
            writes = arguments[2] & (os.O_WRONLY | os.O_RDWR)
            (self._written if writes else self._read).add(os.path.abspath(os.fsdecode(arguments[0])))  # noqa: PTH100
