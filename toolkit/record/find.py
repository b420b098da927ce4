"""Name new run folders, and find old ones. An archive, or a URL in an object store, stands for its run."""

import hashlib
import os
import re
import shlex
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn

from toolkit.config.paths import Place, Url, typed_place
from toolkit.errors import ToolkitError, abbreviate
from toolkit.record.files import read_json
from toolkit.record.folder import Manifest, RunFolder, is_run_folder

RUNS = Path("runs")
# In RUNS, the folder with the working copies of stored runs; and in each of those, the file that names its run.
_WORKING_COPIES, STORE_NOTE = ".stored", ".toolkit.store"
# By an archive's real path, size and time. Each is deleted when the process ends.
_unpacked: dict[tuple[Path, int, int], tempfile.TemporaryDirectory[str]] = {}


class PackedRun(RunFolder):
    """A temporary copy of what an archive holds. Whatever were written there would be lost."""

    def __init__(self, archive: Path) -> None:
        from toolkit.archive.unpack import unpack  # it imports pydantic, for which a plain folder need not wait

        status = archive.stat()
        key = archive.resolve(), status.st_size, status.st_mtime_ns
        if key not in _unpacked:
            scratch = tempfile.TemporaryDirectory(prefix="toolkit-unpacked-")
            unpack(archive, Path(scratch.name, "run"))
            _unpacked[key] = scratch
        super().__init__(Path(_unpacked[key].name, "run").resolve())
        self.archive = archive

    def owned(self) -> NoReturn:
        raise ToolkitError(
            f"{self.archive} is an archive, which can only be read. Make a run folder of it, and give that instead: "
            f"toolkit unpack {shlex.quote(str(self.archive))} DIR"
        )


def folder_at(place: Place) -> RunFolder:
    return PackedRun(place) if isinstance(place, Path) and place.is_file() else folder_for(place)


def folder_for(place: Place) -> RunFolder:
    """One that may be written, and that need not exist yet. A working copy stands for its stored run."""
    if isinstance(place, Path) and place.absolute().parent.name == _WORKING_COPIES and (place / STORE_NOTE).is_file():
        place = typed_place(read_json(place / STORE_NOTE)["url"])
    if isinstance(place, Path):
        return RunFolder(place)
    from toolkit.store.run import StoredRun  # which builds on this file

    return StoredRun(place)


def known_as(folder: RunFolder) -> Place:
    """What to show to the user, and to give to another command."""
    return folder.archive if isinstance(folder, PackedRun) else folder.url or folder.path


def lies_in(place: Place, run: RunFolder) -> bool:
    if isinstance(place, Url):
        return run.url is not None and f"{place}/".startswith(f"{run.url}/")
    return place.resolve().is_relative_to(run.path.resolve())


def working_copy_of(url: str) -> Path:
    name = f"{_as_a_file_name(url.rpartition('/')[2])}-{hashlib.sha256(url.encode()).hexdigest()[:10]}"
    return _runs_folder().resolve() / _WORKING_COPIES / name


def lasting_output(folder: RunFolder) -> Path:
    """Where an evaluation of the run puts its files: with the run if it can, and else under ./runs."""
    if not (isinstance(folder, PackedRun) or folder.url) and _can_be_written(folder.output):
        return folder.output
    if not _can_be_written(RUNS):
        raise ToolkitError(
            f"Neither {known_as(folder)} nor {RUNS.absolute()} can take the output. Run the command from a folder that "
            "you can write to, and it goes under ./runs there."
        )
    place = known_as(folder)
    return _runs_folder() / f"{(place if isinstance(place, Url) else place.resolve()).name}-output"


def _can_be_written(folder: Path) -> bool:
    return os.access(folder if folder.exists() else folder.parent, os.W_OK | os.X_OK)


def delete_unpacked() -> None:
    while _unpacked:
        _unpacked.popitem()[1].cleanup()


def _runs_folder() -> Path:
    RUNS.mkdir(exist_ok=True)
    if not (RUNS / ".gitignore").exists():
        (RUNS / ".gitignore").write_text("*\n")
    return RUNS


def new_run_path(name: str, run_id: str) -> Path:
    return _runs_folder() / f"{_as_a_file_name(name)}-{time.strftime('%Y%m%d-%H%M%S')}-{run_id}"


def _as_a_file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text)[:60]


def runs_under(root: Path) -> Iterator[RunFolder]:
    for parent, children, _ in os.walk(root):
        folders = [RunFolder(Path(parent, child)) for child in sorted(children) if is_run_folder(Path(parent, child))]
        yield from (folder for folder in folders if folder.holds_a_run())
        children[:] = sorted(set(children) - {_WORKING_COPIES, *(folder.path.name for folder in folders)})


def runs_at_or_under(roots: Iterable[Place]) -> list[RunFolder]:
    """Each run once, also where the roots overlap."""
    found: dict[Path, RunFolder] = {}
    for root in roots:
        if isinstance(root, Url):
            from toolkit.store.run import stored_runs

            found |= {folder.path: folder for folder in stored_runs(root)}
            continue
        itself = folder_at(root)
        for folder in [itself] if itself.holds_a_run() else runs_under(root):
            found.setdefault(folder.path, folder)
    return list(found.values())


def readable_runs() -> list[tuple[RunFolder, Manifest]]:
    """Oldest first. One damaged run must not hide the others, so it is passed over."""
    found = []
    for folder in runs_under(RUNS):
        try:
            found.append((folder, folder.read_manifest()))
        except ToolkitError:
            continue
    return sorted(found, key=lambda run: run[1].created)


def find_run(name: str) -> RunFolder:
    """`name` is a run folder, an archive, a URL, the start of the id of a run under ./runs, or `latest`."""
    folder = folder_for(typed_place(name))
    folder.refresh()
    if folder.holds_a_run():
        return folder
    if folder.url:
        raise ToolkitError(
            f"'{folder.url}' is not a run. To see the runs in its bucket: toolkit ls {folder.url.of_bucket}"
        )
    runs = readable_runs()
    matches = runs[-1:] if name == "latest" else [run for run in runs if name and run[1].id.startswith(name)]
    if len(matches) > 1:
        ids = abbreviate(manifest.id for _, manifest in matches)
        raise ToolkitError(f"'{name}' starts the ids of several runs: {ids}. Type more of it, or the folder's path.")
    if not matches and folder.path.is_file():  # only now, since DeepSpeed leaves files that are called latest
        return PackedRun(folder.path)
    if not matches:
        raise ToolkitError(
            f"'{name}' is not a run. Give a folder that holds manifest.json and hparams.json, a file that toolkit pack "
            f"wrote, or, for a run under ./{RUNS}, the start of its id or 'latest'."
        )
    return matches[0][0]
