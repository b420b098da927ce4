"""Find the data that an experiment reads while it sets itself up, and put its hashes in the record."""

import os
import sys
from pathlib import Path
from typing import Any

from toolkit.config.keys import data_root, flatten
from toolkit.launcher.job import Job
from toolkit.record.data import DATA_ROOT, DataHashes
from toolkit.record.folder import RunFolder
from toolkit.record.source_files import TOOLKIT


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
        hashes = DataHashes(RunFolder(Path(job.run_dir)), job.config, Path(job.project))
        has_root = data_root(job.config) is not None
        named = [value for value in flatten(job.config).values() if isinstance(value, str) and value.strip("/")]
        places = [Path(job.project), *(_absolute(os.path.expanduser(value)) for value in named)]  # noqa: PTH111
        covered = [*self._declared, *([_absolute(hashes.locate(DATA_ROOT))] if has_root else [])]
        covered += map(_absolute, (job.run_dir, sys.prefix, sys.base_prefix, str(TOOLKIT), "/proc", "/sys", "/dev"))
        covered = [path for path in covered if path in self._declared or not Path(job.project).is_relative_to(path)]
        found = [
            path
            for path in map(Path, sorted(self._read - self._written))
            if any(map(path.is_relative_to, places)) and not any(map(path.is_relative_to, covered)) and _is_data(path)
        ]
        hashes.record([DATA_ROOT] * has_root + [hashes.label(path) for path in self._declared + found])

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and self._watching and not isinstance(arguments[0], int):
            writes = arguments[2] & (os.O_WRONLY | os.O_RDWR)
            (self._written if writes else self._read).add(str(_absolute(os.fsdecode(arguments[0]))))


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (Path has no way to drop ".." without following links)


def _is_data(path: Path) -> bool:
    # Modules are the source copy's business, and a hidden file such as .env holds settings or secrets.
    is_python = path.suffix in (".py", ".pyc") or any(
        part.endswith((".egg-info", "site-packages")) for part in path.parts
    )
    return not is_python and not path.name.startswith(".") and path.is_file()
