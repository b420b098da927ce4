"""Name new run folders, and find old ones."""

import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from toolkit.errors import ToolkitError, abbreviate
from toolkit.record.folder import Manifest, RunFolder, is_run_folder

RUNS = Path("runs")


def new_run_path(name: str, run_id: str) -> Path:
    RUNS.mkdir(exist_ok=True)
    if not (RUNS / ".gitignore").exists():
        (RUNS / ".gitignore").write_text("*\n")
    safe_name = re.sub(r"[^\w.-]+", "_", name)[:60]
    return RUNS / f"{safe_name}-{time.strftime('%Y%m%d-%H%M%S')}-{run_id}"


def runs_under(root: Path = RUNS) -> Iterator[RunFolder]:
    for parent, children, _ in os.walk(root):
        folders = [RunFolder(Path(parent, child)) for child in sorted(children) if is_run_folder(Path(parent, child))]
        yield from (folder for folder in folders if folder.holds_a_run())
        children[:] = sorted(set(children) - {folder.path.name for folder in folders})


def runs_at_or_under(roots: Iterable[Path]) -> list[RunFolder]:
    """Each run once, also where the roots overlap."""
    found: dict[Path, RunFolder] = {}
    for root in roots:
        for folder in [RunFolder(root)] if RunFolder(root).holds_a_run() else runs_under(root):
            found.setdefault(folder.path, folder)
    return list(found.values())


def readable_runs(root: Path = RUNS) -> list[tuple[RunFolder, Manifest]]:
    """Oldest first. One damaged run must not hide the others, so it is passed over."""
    found = []
    for folder in runs_under(root):
        try:
            found.append((folder, folder.read_manifest()))
        except ToolkitError:
            continue
    return sorted(found, key=lambda run: run[1].created)


def find_run(name: str) -> RunFolder:
    """`name` is a run folder's path, the start of the id of a run under ./runs, or `latest`."""
    folder = RunFolder(Path(name).expanduser())
    if folder.holds_a_run():
        return folder
    runs = readable_runs()
    matches = runs[-1:] if name == "latest" else [run for run in runs if name and run[1].id.startswith(name)]
    if len(matches) > 1:
        ids = abbreviate(manifest.id for _, manifest in matches)
        raise ToolkitError(f"'{name}' starts the ids of several runs: {ids}. Type more of it, or the folder's path.")
    if not matches:
        raise ToolkitError(
            f"'{name}' is not a run. Give a folder that holds manifest.json and hparams.json, "
            f"or, for a run under ./{RUNS}, the start of its id or 'latest'."
        )
    return matches[0][0]
