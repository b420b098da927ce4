"""Hashes of the data that a run reads, so that a resume on other data is refused."""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

from toolkit.config.keys import Config, data_root
from toolkit.errors import abbreviate
from toolkit.record.files import read_json, sha256_of, write_json
from toolkit.record.folder import RunFolder, is_run_folder
from toolkit.record.source_files import TOOLKIT

# Recorded under its key and not its path, so that a data set may move.
DATA_ROOT = "data.root"


class FileHash(TypedDict):
    sha256: str
    # Size, inode and the times of the last write and change. While they stand, the file is not read again.
    stamp: list[int]


class DataHashes:
    """For each data file or folder, its files by relative path. A lone file is listed as `.`."""

    def __init__(self, folder: RunFolder, config: Config, project: Path) -> None:
        self._path, self._root, self._project = folder.data_hashes, data_root(config), project
        self.sources: dict[str, dict[str, FileHash]] = read_json(self._path) if self._path.exists() else {}

    def locate(self, label: str) -> Path:
        return self._project / ((self._root or "") if label == DATA_ROOT else label)

    def label(self, path: Path) -> str:
        return str(path.relative_to(self._project) if path.is_relative_to(self._project) else path)

    def record(self, labels: list[str]) -> None:
        """Store the present hashes of `labels`, and keep the others."""
        present = {label: self._hash(label) for label in labels}
        self.sources = {label: files for label, files in (self.sources | present).items() if files}
        write_json(self._path, self.sources)

    def record_reads(self, read: set[str], named: list[str], declared: list[Path]) -> None:
        """Record `data.root`, `declared`, and the files in `read` that lie in the project or under a `named` path."""
        project = self._project
        places = [project, *(_absolute(project / os.path.expanduser(text)) for text in named if text.strip("/"))]  # noqa: PTH111
        libraries = [*map(Path, (sys.prefix, sys.base_prefix, "/proc", "/sys", "/dev")), TOOLKIT]
        covered = [
            *declared,
            self._path.parent.absolute(),
            *(each for each in libraries if not project.is_relative_to(each)),
        ]
        covered += [_absolute(self.locate(DATA_ROOT))] if self._root else []
        found = [
            path
            for path in map(Path, sorted(read))
            if any(map(path.is_relative_to, places)) and not any(map(path.is_relative_to, covered)) and _is_data(path)
        ]
        self.record([DATA_ROOT] * bool(self._root) + [self.label(path) for path in declared + found])

    def changes(self) -> list[str]:
        found = []
        for label, old in self.sources.items():
            new = self._hash(label) if label != DATA_ROOT or self._root else {}
            changed = [name for name in old.keys() & new.keys() if old[name]["sha256"] != new[name]["sha256"]]
            kinds = {"changed": changed, "missing": old.keys() - new.keys(), "new": new.keys() - old.keys()}
            for kind, names in kinds.items():
                if names:
                    paths = (self.label(self.locate(label) / name) for name in sorted(names))
                    found.append(f"data, {kind}: {abbreviate(paths, 3)}")
        return found

    def _hash(self, label: str) -> dict[str, FileHash]:
        root, known = self.locate(label), self.sources.get(label, {})

        def hash_file(name: str) -> FileHash:
            stat = (root / name).stat()
            stamp = [stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns]
            if name in known and known[name]["stamp"] == stamp:
                return known[name]
            return {"sha256": sha256_of(root / name), "stamp": stamp}

        names = ["."] if root.is_file() else sorted(_files_below(root))
        with ThreadPoolExecutor(8) as pool:
            return dict(zip(names, pool.map(hash_file, names), strict=True))


def _files_below(root: Path) -> Iterator[str]:
    seen = set()
    for parent, folders, files in os.walk(root, followlinks=True):
        here = Path(parent)
        if here.resolve() in seen or is_run_folder(here):
            folders.clear()
            continue
        seen.add(here.resolve())
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        visible = (here / name for name in files if not name.startswith("."))
        yield from (str(path.relative_to(root)) for path in visible if path.is_file())


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (Path has no way to drop ".." without following links)


def _is_data(path: Path) -> bool:
    # Modules are the source copy's business, and a hidden file such as .env holds settings or secrets.
    is_python = path.suffix in (".py", ".pyc") or any(
        part.endswith((".egg-info", "site-packages")) for part in path.parts
    )
    return not is_python and not path.name.startswith(".") and path.is_file()
