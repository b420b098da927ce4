"""data.json, and the additions to it that a run writes while it reads many new files.

Writing all of it at each checkpoint would make a first epoch's cost grow with the square of its files.
"""

import json
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

from toolkit.errors import ToolkitError
from toolkit.record.files import read_json, write_text
from toolkit.record.folder import RunFolder
from toolkit.record.provenance.file_hashes import FileHash
from toolkit.record.provenance.places import HUB

Files = dict[str, FileHash]

_MOST_LONE_FILES = 100
_MOST_FOR_REWRITING = 1000


def additions_of(folder: RunFolder) -> list[Path]:
    return sorted(folder.provenance(1).parent.glob("data-after-*.json"))


def read_hashes(folder: RunFolder) -> dict[str, Files]:
    """By label, its files by relative path. A lone file is `.`."""
    additions = []
    # These come first: a live run deletes them once data.json holds them.
    for path in additions_of(folder):
        try:
            additions.append(read_json(path))
        except ToolkitError:
            if path.exists():
                raise
    content: dict[str, Files] = read_json(folder.data_hashes) if folder.data_hashes.exists() else {}
    for addition in additions:
        for label, files in addition.items():
            content[label] = files | content.get(label, {})
    return content


class HashesFile:
    """Made with what the folder holds now."""

    def __init__(self, folder: RunFolder, trees: dict[str, Files], files: Files) -> None:
        self._folder = folder
        self._remember(trees, files)

    def write(self, trees: dict[str, Files], files: Files, whole: bool) -> None:
        count, additions = len(self._files), additions_of(self._folder)
        has_only_grown = trees == self._trees and _begins_with(files, self._files)
        if has_only_grown and not whole and count + sum(map(len, trees.values())) > _MOST_FOR_REWRITING:
            if new := dict(islice(files.items(), count, None)):
                path = self._folder.provenance(1).with_name(f"data-after-{count:09d}.json")
                write_lines(path, _by_folder(new, len(files)))
                self._files |= new
            return
        if additions and not has_only_grown:  # a kill must not leave them beside a file that they contradict
            self._write_whole(self._trees, self._files)
        self._write_whole(trees, files)
        self._remember(trees, files)

    def _write_whole(self, trees: dict[str, Files], files: Files) -> None:
        write_lines(self._folder.data_hashes, trees | _by_folder(files, len(files)))
        for path in additions_of(self._folder):
            path.unlink()

    def _remember(self, trees: dict[str, Files], files: Files) -> None:
        self._trees, self._files = {label: dict(each) for label, each in trees.items()}, dict(files)


def _begins_with(files: Files, first: Files) -> bool:
    """Lists compare quickest."""
    return list(files)[: len(first)] == list(first) and list(files.values())[: len(first)] == list(first.values())


def _by_folder(files: Files, total: int) -> dict[str, Files]:
    content: dict[str, Files] = {}
    for label in sorted(files):
        folder, slash, name = label.rpartition("/")
        if slash and (total > _MOST_LONE_FILES or label.startswith(HUB)):
            content.setdefault(folder + slash, {})[name] = files[label]
        else:
            content[label] = {".": files[label]}
    return content


def write_lines(path: Path, content: Mapping[str, object]) -> None:
    """JSON with a line for each key. Indenting all of it would take ten times as long."""
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")
