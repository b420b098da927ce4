"""What a script found where it writes, such as the checkpoint that it resumed from. A replay must find the same."""

import hashlib
import mmap
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from toolkit.config.secrets.files import secrets_in_file
from toolkit.config.secrets.hiding import Secrets
from toolkit.config.secrets.rules import spans_within
from toolkit.errors import ToolkitError, abbreviate
from toolkit.record.files import sha256_of
from toolkit.record.folder import RunFolder
from toolkit.record.provenance.places import Places
from toolkit.record.provenance.source_files import CONFIG
from toolkit.script.outputs import name_in

# Beyond this much of a file, a secret is found only if it is known and stands as it is.
_SEARCHED_CLOSELY = 2**20


def copies_in(folder: RunFolder) -> Path:
    """The script's processes copy a file there just before they change it, named by the hash of its path."""
    return folder.part("overwritten")


def accept_copies(folder: RunFolder, paths: Iterable[str], project: Path, secrets: Secrets) -> dict[str, str]:
    """The hashes of the copies that may stay in the record, by their files' names. Each is renamed to its hash."""
    places, copies, kept = Places.around(str(project), [], []), copies_in(folder), {}
    for path in sorted(paths):
        copy = copies / hashlib.sha256(os.fsencode(path)).hexdigest()
        if copy.is_file() and places.counts(path) and not _holds_a_secret(copy, Path(path).suffix, secrets):
            kept[name_in(project, Path(path))] = digest = sha256_of(copy)
            copy.rename(copies / digest)
    for copy in list(copies.iterdir()):
        if copy.name not in kept.values():
            copy.unlink()
    if kept:
        shutil.copymode(folder.logs, copies)
    else:
        copies.rmdir()
    return kept


def _holds_a_secret(copy: Path, suffix: str, secrets: Secrets) -> bool:
    if not copy.stat().st_size:
        return False
    with copy.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
        head = whole[:_SEARCHED_CLOSELY]
        # A tensor's bytes would spell a short secret, or `pw=`, by chance.
        known = (os.fsencode(value) for value in secrets.values.values() if len(value) >= 8)
        return (
            secrets.hide_in_file(head, secrets_in_file if suffix in CONFIG else None) != head
            or (b"\0" not in head and bool(spans_within(head.decode(errors="replace"))))
            or any(whole.find(value) >= 0 for value in known)
        )


def sound_copies(folder: RunFolder, kept: dict[str, str], project: Path) -> dict[Path, Path]:
    """For each file's place, its earlier version."""
    copies = {name: copies_in(folder).absolute() / digest for name, digest in kept.items()}
    if lost := [name for name, copy in copies.items() if not copy.is_file() or sha256_of(copy) != kept[name]]:
        raise ToolkitError(
            f"The script's input is gone: it read and then replaced {abbreviate(lost)}, and the copy in "
            f"{copies_in(folder)} is missing or damaged. Restore that folder from a copy of the run."
        )
    return {project / name: copy for name, copy in copies.items()}


def alike_beside(made: Iterable[str], project: Path) -> set[str]:
    """The other files and folders of a numbered series, among which a script may look for its newest checkpoint."""

    def series(path: Path) -> tuple[Path, str]:
        return path.parent, re.sub(r"(-v)?\d+", "", path.name)

    own = {project / name for name in made}
    wanted = set(map(series, own))
    folders = {path.parent for path in own} - own
    beside = (path for folder in folders if os.access(folder, os.R_OK) for path in folder.glob("*"))
    return {name_in(project, path) for path in beside if series(path) in wanted and path not in own}
