"""Where a program's files may lie: in its project, where the links there lead, and at the paths that it is given."""

import contextlib
import glob
import os
import stat
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from toolkit.record.provenance.source_files import is_installed

Listing = dict[Path, os.stat_result]


def as_path(text: str, project: Path) -> Path | None:
    """The path that a setting or an argument names, if it looks like one. A separator or a URL's route does not."""
    if "/" not in text or "\0" in text or not text.strip("/"):
        return None
    path = Path(os.path.abspath(project / os.path.expanduser(text)))  # noqa: PTH100, PTH111 (these never raise)
    return path if os.path.exists(Path(*path.parts[:2])) and not _is_virtual(path) else None  # noqa: PTH110


def listings(project: Path, places: Iterable[Path], enters: Callable[[Path], bool]) -> Iterator[tuple[Path, Listing]]:
    """What each folder below `places` or behind a link there holds, the nearest first. A file comes alone."""
    # These hold all else that the user has, and are not searched for being named.
    too_wide = {*project.resolve().parents, Path.home().resolve(), Path(tempfile.gettempdir()).resolve()}
    queue, seen = (
        deque(each for place in places for each in _with_namesakes(place, project)),
        too_wide - {project.resolve()},
    )
    while queue:
        path = Path(os.path.realpath(queue.popleft()))
        if path in seen or _is_virtual(path):
            continue
        seen.add(path)
        found: Listing = {}
        with contextlib.suppress(OSError):
            for each in list(path.iterdir()) if path.is_dir() else [path]:
                with contextlib.suppress(OSError):  # gone since it was listed
                    found[each] = each.lstat()
        yield path, found
        leads_on = (each for each, info in found.items() if stat.S_ISDIR(info.st_mode) or stat.S_ISLNK(info.st_mode))
        queue.extend(each for each in sorted(leads_on) if enters(each) and not is_installed(each))


def _with_namesakes(path: Path, project: Path) -> list[Path]:
    """A program that is given `model` may write `model.pt`, and SQLite keeps `a.db-wal` beside `a.db`."""
    others = [] if path == project else glob.glob(f"{glob.escape(str(path))}[._-]*")  # noqa: PTH207
    return [path, *map(Path, filter(os.path.isfile, others))]


def _is_virtual(path: Path) -> bool:
    return path.parts[1:2] in (("proc",), ("sys",), ("dev",)) and not path.is_relative_to("/dev/shm")
