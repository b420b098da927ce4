"""Find the data that an experiment reads while it sets itself up, and put its hashes in the record."""

import os
import re
import sys
import sysconfig
from pathlib import Path
from typing import Any

from toolkit.config.keys import flatten
from toolkit.record.data import DataHashes
from toolkit.record.folder import RunFolder
from toolkit.record.source_files import TOOLKIT
from toolkit.runtime.context import Context
from toolkit.runtime.source_import import RUN_FROM_COPY

_GENERATED_OR_INSTALLED = re.compile(r"/((site|dist)-packages|\.cache|torchinductor_\w+)/")


class DataWatch:
    """Sees each file that Python opens. Those in the project, or under a path in the config, are data."""

    def __init__(self, context: Context) -> None:
        self._job, self._is_main = context.job, context.world.rank == 0
        self._declared: list[Path] = []
        self._read: set[str] = set()
        self._written: set[str] = set()
        self._executed: set[str] = set()
        self._watching = True
        sys.addaudithook(self._audit)

    def declare(self, path: Path) -> None:
        self._declared.append(path)

    def record(self) -> None:
        """All ranks call this together: at the loop's start, before each checkpoint, and at the experiment's end."""
        was_watching, self._watching = self._watching, False
        if not (was_watching and self._is_main):
            return
        job = self._job
        named = [value for value in flatten(job.config).values() if isinstance(value, str)]
        hashes = DataHashes(RunFolder(Path(job.run_dir)), job.config, Path(job.project))
        hashes.record_reads(self._read - self._written, named, self._declared + self._code_beside_the_copy())

    def _code_beside_the_copy(self) -> list[Path]:
        """Modules from a neighbouring folder, and files run by path: neither is a library with a version."""
        files = map(Path, sorted(self._executed - RUN_FROM_COPY - self._written))
        libraries = (str(TOOLKIT), sysconfig.get_path("stdlib"), self._job.run_dir)
        own = (
            path
            for path in files
            if not (_GENERATED_OR_INSTALLED.search(str(path)) or any(map(path.is_relative_to, libraries)))
        )
        return [path for path in own if path.is_file()]

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec" and self._watching and hasattr(arguments[0], "co_filename"):
            self._executed.add(os.path.abspath(arguments[0].co_filename))  # noqa: PTH100
        elif event == "open" and self._watching and not isinstance(arguments[0], int):
            writes = arguments[2] & (os.O_WRONLY | os.O_RDWR)
            (self._written if writes else self._read).add(os.path.abspath(os.fsdecode(arguments[0])))  # noqa: PTH100
