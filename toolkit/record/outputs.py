"""The files that an unmodified script wrote, which stand for its result."""

import os
import re
from pathlib import Path

from toolkit.record.files import sha256_of
from toolkit.record.folder import is_run_folder

# Logs hold times, so they differ between any two runs. Caches and hidden files are no result either.
_NO_RESULT = re.compile(
    r"(^|/)(\.[^/.][^/]*|__pycache__|wandb|events\.out\.tfevents[^/]*)(/|$)|\.(log|lock)$|^/(dev|proc|sys)/"
)


def stamps(project: Path) -> dict[Path, int]:
    """When each file in the project was last written; 0 for a folder. Python does not see what native code writes."""
    found: dict[Path, int] = {}
    for parent, folders, files in os.walk(project):
        here = Path(parent)
        if is_run_folder(here) or "pyvenv.cfg" in files:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not _NO_RESULT.search(name)]
        found[here] = 0
        found |= {
            path: path.stat().st_ctime_ns for name in files if not (path := here / name).is_symlink() and path.is_file()
        }
    return found


def hash_outputs(written: set[Path], project: Path) -> dict[str, str]:
    """By path: from the project where the file lies in it, and absolute otherwise."""
    redirects = {(stat.st_dev, stat.st_ino) for stat in map(os.fstat, (1, 2))}
    written = {path for path in written if path.is_file() and (path.stat().st_dev, path.stat().st_ino) not in redirects}
    named = {str(path.relative_to(project) if path.is_relative_to(project) else path): path for path in written}
    return {name: sha256_of(path) for name, path in sorted(named.items()) if not _NO_RESULT.search(name)}


def differing_outputs(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """A file that only moved to another folder is no difference: folders are often named after the time."""
    gone, come = ({name: one[name] for name in one.keys() - other.keys()} for one, other in ((old, new), (new, old)))
    moved = set.intersection(*({(Path(name).name, digest) for name, digest in each.items()} for each in (gone, come)))
    unmatched = {name for name, digest in (gone | come).items() if (Path(name).name, digest) not in moved}
    return sorted(unmatched | {name for name in old.keys() & new.keys() if old[name] != new[name]})
