"""The files that an unmodified script wrote, which stand for its result."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from toolkit.record.diff.moments import undated
from toolkit.record.diff.written import NO_RESULT
from toolkit.record.files import sha256_of
from toolkit.record.folder import is_run_folder
from toolkit.replay.sandbox.reach import listings
from toolkit.replay.sandbox.root import SandboxRoot


class Watch:
    """Finds what is written from now on in a script's reach, by the files' times: Python does not see native code."""

    def __init__(self, project: Path, named: list[Path]) -> None:
        self._project, self._named = project, named
        self._followed: set[Path] = set()
        self._before = self._stamps(first=True)

    def changed(self) -> set[Path]:
        """Files and links that are new or were written, and new folders."""
        return {path for path, stamp in self._stamps(first=False).items() if self._before.get(path) != stamp}

    def existed(self, path: Path) -> bool:
        return path in self._before

    def made(self, changed: set[Path], results: dict[str, Path]) -> list[str]:
        """What a replay must not find: the results, the project's logs, and the folders that were made for them."""
        around = {parent for path in results.values() for parent in path.parents}
        own = {path for path in changed if os.path.lexists(path) and (self._project in path.parents or path in around)}
        new = {path for path in own if not (path.is_dir() and path in self._before)}
        return sorted({name_in(self._project, path) for path in new} | results.keys())

    def _stamps(self, first: bool) -> dict[Path, int]:
        """By the path that the script would use: through the project's link, where one leads there."""

        def enters(folder: Path) -> bool:
            if first:
                self._followed.add(folder)
            # What lies behind a link that the script made was there before, and only looks new.
            is_new_link = folder not in self._followed and folder.is_symlink()
            return not (is_new_link or NO_RESULT.search(folder.name) or is_run_folder(folder))

        shown = {Path(os.path.realpath(path)): path for path in (*self._named, self._project)}
        stamps = {}
        for place, listing in listings(self._project, [self._project, *self._named], enters):
            for real, info in listing.items():
                path = shown.get(place, place) / real.relative_to(place)
                is_link, is_folder = stat.S_ISLNK(info.st_mode), stat.S_ISDIR(info.st_mode)
                stamps[path] = 0 if is_folder else info.st_ctime_ns
                target = Path(os.path.realpath(real)) if is_link else real
                if is_folder or (is_link and not target.is_relative_to(self._project)):
                    shown.setdefault(target, path)
        return stamps


def layer_stamps(layer: SandboxRoot) -> dict[Path, tuple[int, int]]:
    """For each file that a sandbox's layer holds itself, something that changes when it is written or replaced."""
    found = {
        path: path.lstat() for folder, _, files in os.walk(layer.root) for path in map(Path(folder).joinpath, files)
    }
    return {path: (info.st_ino, info.st_ctime_ns) for path, info in found.items() if stat.S_ISREG(info.st_mode)}


def name_outputs(written: Iterable[Path], project: Path) -> dict[str, Path]:
    """By name: from the project where the file lies in it, and absolute otherwise. Each file comes once."""
    redirects = {(info.st_dev, info.st_ino) for info in map(os.fstat, (1, 2))}
    named: dict[Path, Path] = {}
    for path in sorted(written, key=lambda path: (not path.is_relative_to(project), path)):
        is_result = path.is_file() and not NO_RESULT.search(name_in(project, path))
        if is_result and (path.stat().st_dev, path.stat().st_ino) not in redirects:
            named.setdefault(path.resolve(), path)
    return {name_in(project, path): path for path in named.values()}


def name_replayed(
    written: Iterable[Path], layer: SandboxRoot, project: Path, expected: dict[str, str], during: tuple[float, float]
) -> tuple[dict[str, Path], dict[str, str]]:
    """Those files in the layer that count, by name, and the hashes of the originals that the record lacks.

    A sandbox sees every write. The recording did not, and what it missed was written `during` its time.
    """
    names = {Path(os.path.realpath(project / name)): name for name in expected}
    last_parts = {undated(Path(name).name) for name in expected}
    found, unrecorded = {}, {}
    for path in written:
        real = layer.real(path)
        name = names.get(real) or name_in(project.resolve(), real)
        if real in names:
            found[name] = path
        elif NO_RESULT.search(name):
            continue
        elif real.is_file() and during[0] <= real.stat().st_mtime <= during[1]:
            found[name], unrecorded[name] = path, sha256_of(real)
        elif undated(real.name) in last_parts or not (Path(name).is_absolute() or _is_same(real, path)):
            found[name] = path
    return dict(sorted(found.items())), unrecorded


def name_in(project: Path, path: Path) -> str:
    return str(path.relative_to(project) if path.is_relative_to(project) else path)


def _is_same(real: Path, copy: Path) -> bool:
    """An overlay copies a file that is opened for writing, even if nothing is written."""
    return real.is_file() and sha256_of(real) == sha256_of(copy)
