"""Compare the files that two runs of a script wrote. `verify`, `reproduce` and `diff` all decide by this."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from toolkit.errors import abbreviate
from toolkit.record.diff.moments import undated
from toolkit.record.files import now, read_json, sha256_of
from toolkit.record.folder import Manifest, RunFolder
from toolkit.record.provenance.source import differing

if TYPE_CHECKING:
    from toolkit.record.diff.contents import Contents

# Logs hold times, so they differ between any two runs. Caches and hidden files are no result either.
NO_RESULT = re.compile(
    r"(^|/)(\.[^/.][^/]*|__pycache__|wandb|torchinductor_\w+|events\.out\.tfevents[^/]*)(/|$)"
    r"|\.(log|lock|pyc)$|^/(dev|proc|sys)/"
)


@dataclass(frozen=True)
class Written:
    hashes: dict[str, str]
    contents: "dict[str, Contents | None]"
    folders: set[str]

    @classmethod
    def of(cls, folder: RunFolder, more: dict[str, str] | None = None) -> "Written":
        """`more` holds the hashes of files that the script wrote and the record lacks."""
        stored = (read_json(folder.outputs) if folder.outputs.exists() else {}) | (more or {})
        hashes = {name: digest for name, digest in stored.items() if not NO_RESULT.search(name)}
        notes = read_json(folder.script_notes) if folder.script_notes.exists() else {}
        contents, manifest = notes.get("contents", {}), folder.read_manifest()
        folders = set(notes.get("folders", own_folders([*hashes, *notes.get("made", [])], Path(manifest.project))))
        # An older record has only the hashes, but the user's own files may still match them.
        for name in hashes.keys() - contents.keys():
            if (path := Path(manifest.project, name)).is_file() and sha256_of(path) == hashes[name]:
                from toolkit.record.diff.contents import ContentReader  # it imports numpy, which is slow

                contents[name] = ContentReader(folders, span_of(manifest)).read(path)
        return cls(hashes, contents, folders)

    def digest(self) -> str:
        """Of what `compare_written` looks at. A folder that a file mentions stands as its place among the run's own."""
        folders, files = sorted(self.folders), []
        for end, name in sorted((undated(PurePath(name).name), name) for name in self.hashes):
            known = self.contents.get(name)
            held = [known["compared"], list(map(folders.index, known["folders"]))] if known else self.hashes[name]
            files.append([end, held])
        return hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()


@dataclass
class Comparison:
    # Each under its name in the first run, if it has one there.
    equal: list[str] = field(default_factory=list)
    # With the entries that differ, where the file has any.
    differing: dict[str, list[str]] = field(default_factory=dict)
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    # The equal files whose bytes differ, with the entries that do.
    passed_over: dict[str, list[str]] = field(default_factory=dict)
    ignored: set[str] = field(default_factory=set)

    @property
    def unequal(self) -> list[str]:
        return sorted([*self.differing, *self.only_in_a, *self.only_in_b])

    def remarks(self) -> Iterator[str]:
        for name, entries in list(self.differing.items())[:3]:
            if entries:
                yield f"In {name}, these entries differ: {abbreviate(entries)}"
        if self.passed_over:
            entries = sorted({entry for each in self.passed_over.values() for entry in each})
            yield (
                f"In {abbreviate(self.passed_over, 3)}, only times, places or the order of storage differ"
                + (f": {abbreviate(entries)}" if entries else ".")
            )


def compare_written(a: Written, b: Written, ignore: Sequence[str]) -> Comparison:
    """`ignore` holds globs of files, and of the entries in them."""
    found = Comparison()

    def counts(name: str) -> bool:
        if is_ignored := any(fnmatchcase(name, pattern) for pattern in ignore):
            found.ignored.add(name)
        return not is_ignored

    left, right = set(filter(counts, a.hashes)), set(filter(counts, b.hashes))
    for old, new in sorted(_pair_up(a, left, b, right)):
        one, other = a.contents.get(old), b.contents.get(new)
        if a.hashes[old] == b.hashes[new]:
            found.equal.append(old)
        elif not (one and other):
            found.differing[old] = []
        elif (entries := list(filter(counts, differing(one["compared"], other["compared"])))) or any(
            ours != theirs and (ours in b.folders or theirs in a.folders)
            for ours, theirs in zip(one["folders"], other["folders"], strict=False)
        ):
            found.differing[old] = list(filter(None, entries))
        else:
            found.equal.append(old)
            found.passed_over[old] = differing(one["passed_over"], other["passed_over"])
    found.only_in_a, found.only_in_b = sorted(left), sorted(right)
    return found


def own_folders(names: Iterable[str], project: Path) -> set[str]:
    """The parts of these paths that may be named after the time, a counter or a random id."""
    parts = {part for name in names for part in PurePath(name).parent.parts}
    return {part for part in parts - {*project.parts} if len(part) > 3 and re.search(r"\d", part)}


def span_of(manifest: Manifest) -> tuple[float, float]:
    began, ended = (datetime.fromisoformat(each or now()) for each in (manifest.created, manifest.attempts[-1].ended))
    return began.timestamp(), ended.timestamp()


def _pair_up(a: Written, left: set[str], b: Written, right: set[str]) -> list[tuple[str, str]]:
    """Takes the pairs out of `left` and `right`. Folders are often named after the time, so a path's end decides."""
    pairs = [(name, name) for name in left & right]
    for depth in range(max((name.count("/") + 1 for name in left | right), default=0), -1, -1):
        left.difference_update(old for old, _ in pairs)
        right.difference_update(new for _, new in pairs)
        if depth:
            ours, theirs = _by_end(a, left, depth), _by_end(b, right, depth)
            pairs += [pair for end in ours for pair in zip(ours[end], theirs[end], strict=False)]
    return pairs


def _by_end(run: Written, names: set[str], depth: int) -> dict[tuple[str, ...], list[str]]:
    """Files that share an end come in the order of their contents, so that equal ones meet."""

    def content(name: str) -> tuple[str, str]:
        known = run.contents.get(name)
        return repr(known["compared"]) if known else run.hashes[name], name

    groups = defaultdict(list)
    for name in sorted(names, key=content):
        groups[tuple(map(undated, name.split("/")[-depth:]))].append(name)
    return groups
