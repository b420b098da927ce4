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
    """When each file in the project was last written. Native code writes files that Python never sees."""
    found: dict[Path, int] = {}
    for parent, folders, files in os.walk(project):
        here = Path(parent)
        if is_run_folder(here) or "pyvenv.cfg" in files:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not _NO_RESULT.search(name)]
        found |= {
            path: path.stat().st_ctime_ns for name in files if not (path := here / name).is_symlink() and path.is_file()
        }
    return found


def hash_outputs(written: set[Path], project: Path) -> dict[str, str]:
    """By path: from the project where the file lies in it, and absolute otherwise."""
    named = {str(path.relative_to(project) if path.is_relative_to(project) else path): path for path in written}
    return {
        name: sha256_of(path) for name, path in sorted(named.items()) if path.is_file() and not _NO_RESULT.search(name)
    }
