"""The record of a run's inputs, and how the files differ from it now."""

# Paths are plain text here, since a million of them may pass.
# ruff: noqa: PTH113, PTH117, PTH118, PTH120, PTH122

import contextlib
import copy
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from toolkit.config.keys import Config, data_root
from toolkit.errors import abbreviate
from toolkit.record.files import read_json
from toolkit.record.folder import RunFolder, is_run_folder
from toolkit.record.provenance.data_file import HashesFile, read_hashes, write_lines
from toolkit.record.provenance.file_hashes import FileHash, files_below, hash_all
from toolkit.record.provenance.journal import (
    EXPECTED,
    entries,
    journal_of,
    peers_of,
    read_journals,
    written_by,
    written_by_peers,
)
from toolkit.record.provenance.places import HUB, HubFile, normal, stamp_of

# Recorded under its key and not its path, so that a data set may move.
DATA_ROOT = "data.root"
# Such as the cache-HASH.arrow files of Hugging Face's datasets, which lie beside the data that they are made from.
_CACHE_ENTRY = re.compile(r"cache[-_][0-9a-f]{16}")


@dataclass
class Notes:
    """What is known of a run's inputs besides their hashes."""

    # The kernel reported the opens of every attempt, so a file that is not in the record was not read.
    complete: bool = False
    # The files of the source copy that ran.
    code: list[str] | None = None
    listings: dict[str, list[str]] = field(default_factory=dict)
    # What the set-up wrote. It may be made again, but must be the same if it is only read.
    made: dict[str, FileHash] = field(default_factory=dict)
    # Those of them that the run read.
    caches: list[str] = field(default_factory=list)
    # What the loop wrote, as it was at the last checkpoint. A later attempt that reads it first must find it so.
    left: dict[str, FileHash] = field(default_factory=dict)
    # How long each journal was then. A file that is named further on was written again, so its hash is unknown.
    journal_sizes: dict[str, int] = field(default_factory=dict)
    # The names in the project's own folder.
    top: list[str] | None = None
    # Where each hub snapshot lay; and each branch's file, with the commit that it named.
    snapshots: dict[str, str] = field(default_factory=dict)
    branches: dict[str, list[str]] = field(default_factory=dict)
    # Inputs that only another machine than the first could see.
    remote: list[str] = field(default_factory=list)


def notes_of(folder: RunFolder) -> Path:
    return folder.provenance(1).with_name("inputs.json")


class DataHashes:
    """A label is a path that counts from the project, or an absolute one, or `data.root`, or a hub's file.

    data.json lists a label's files by relative path, and a lone file as `.`. A label that ends in a slash holds only
    the files that were read; any other folder is recorded whole.
    """

    def __init__(self, folder: RunFolder, config: Config, project: Path) -> None:
        self._folder, self._root, self.project = folder, data_root(config), os.path.realpath(project)
        self.trees: dict[str, dict[str, FileHash]] = {}
        self.files: dict[str, FileHash] = {}
        for label, files in read_hashes(folder).items():
            if label.endswith("/"):
                self.files |= {label + name: entry for name, entry in files.items()}
            elif _is_lone(label, files):
                self.files[label] = files["."]
            else:
                self.trees[label] = files
        self._file = HashesFile(folder, self.trees, self.files)
        self.notes = Notes(**read_json(notes_of(folder))) if notes_of(folder).exists() else Notes()
        self._saved_notes: dict[str, object] = {}
        # The run's own files, and whether each was written after the set-up.
        self.written = written_by(folder)
        self._forget_rewritten()

    def keep_expecting(self, label: str) -> None:
        """The run wrote this file from a wrong version of it, so that write must not excuse the next resume."""
        with journal_of(self._folder, 0).open("a") as journal:
            journal.write(json.dumps([label, EXPECTED]) + "\n")

    def locate(self, label: str) -> str:
        if label.startswith(HUB):
            repo, _, rest = label.partition("@")
            commit, _, name = rest.partition("/")
            return f"{self.notes.snapshots.get(f'{repo}@{commit}')}/{name}"
        return normal(os.path.join(self.project, self._spelling(label)))

    def label(self, path: str) -> str:
        hub = HubFile.at(path)
        return hub.label + hub.name if hub else path.removeprefix(self.project + "/")

    def record_whole(self, declared: Iterable[Path]) -> None:
        """Add `data.root` and the `declared` files and folders, unless the record has them."""
        for label in [DATA_ROOT] * bool(self._root) + [str(path).removeprefix(self.project + "/") for path in declared]:
            if label not in self.trees and label not in self.files:
                files = self._hash_tree(label)
                if _is_lone(label, files):
                    self.files[label] = files["."]
                elif files:
                    self.trees[label] = files

    def accept(self) -> None:
        """Make the present state of the inputs the recorded one."""
        self.trees = {label: files for label in self.trees if (files := self._hash_tree(label))}
        self.files = self.hash_files(self.files)
        self.notes.listings = {label: list_folder(self.locate(label)) for label in self.notes.listings}
        self.save()

    def changes(self, resuming: bool = False) -> list[str]:
        """Whether a hub's branch matters to a resumed run shows only when it is followed, so its ranks decide that."""
        kinds: dict[str, set[str]] = defaultdict(set)
        pairs = [(self.files, self.hash_files(self.files))]
        for label, files in self.trees.items():
            present = self._hash_tree(label) if label != DATA_ROOT or self._root else {}
            base = self.label(self.locate(label))
            pairs.append((_below(base, files, self.project), _below(base, present, self.project)))
        for old, new in pairs:
            kinds["changed"] |= {name for name in old.keys() & new.keys() if old[name]["sha256"] != new[name]["sha256"]}
            kinds["missing"] |= {name for name in old.keys() - new.keys() if not self._may_be_absent(name)}
            kinds["new"] |= new.keys() - old.keys()
        listings = {label: list_folder(self.locate(label)) for label in self.notes.listings}
        for kind, name in self.listing_changes(self.notes.listings, listings):
            kinds[kind].add(name)
        kinds["new"] |= set() if resuming else self._new_at_the_top()
        if any(kinds.values()):
            self._drop_own_files(kinds)
        for label in self.trees:
            if (spelt := self._spelling(label).rstrip("/")).startswith("../"):
                base = self.locate(label)
                kinds = {kind: {name.replace(base, spelt, 1) for name in names} for kind, names in kinds.items()}
        return describe(kinds) + ([] if resuming else self.moved_branches())

    def changed_caches(self) -> list[str]:
        """A set-up that writes its file every time leaves the last run's version, which no run takes for an input."""
        made = {label: self.notes.made[label] for label in self.notes.caches if label in self.notes.made}
        found = {label: now["sha256"] for label, now in self.hash_files(made).items()}
        changed = {label for label in found if found[label] != made[label]["sha256"]}
        rewritten, inputs = set[str](), set[str]()
        for peer in peers_of(self._folder) if changed else []:
            theirs = DataHashes(peer, {}, Path(self.project))
            rewritten |= {label for label, each in theirs.notes.made.items() if each["sha256"] == found.get(label)}
            inputs |= theirs.files.keys()
        return describe({"changed": changed - (rewritten - inputs)})

    def only_read(self) -> set[tuple[int, ...]]:
        """The stamps of the inputs that the run is known not to have written."""
        if not self.notes.complete:
            return set()
        stamps = {tuple(entry["stamp"]) for files in (self.files, *self.trees.values()) for entry in files.values()}
        for label in self.written:  # by stamp, since a link may have given the file another name
            with contextlib.suppress(OSError):
                stamps.discard(stamp_of(Path(self.locate(label)).stat()))
        return stamps

    def moved_branches(self) -> list[str]:
        moves = (moved_branch(label, commit, path) for label, (path, commit) in self.notes.branches.items())
        return list(filter(None, moves))

    def listing_changes(self, old: dict[str, list[str]], new: dict[str, list[str]]) -> list[tuple[str, str]]:
        """Only entries like those that the run read count. If it read none, all do, unless it writes there too.

        A cache's entry is looked up by its hash, so it counts only by being read, and other runs may add theirs.
        """
        differing = {label: set(old[label]) ^ set(names) for label, names in new.items() if old[label] != names}
        if not differing:
            return []
        suffixes = defaultdict(set)
        for name in self.files:
            suffixes[os.path.dirname(name)].add(os.path.splitext(name)[1])
        own, above_inputs, found = _with_parents(self.written), _with_parents(suffixes), []
        for label, names in differing.items():
            is_source = not os.path.isabs(label) and (self._folder.source / "project" / label).is_dir()
            for name in names:
                path, is_folder = f"{label}/{name}".rstrip("/"), name.endswith("/")
                if label in suffixes:
                    matters = not is_folder and os.path.splitext(name)[1] in suffixes[label]
                elif label in above_inputs:
                    matters = is_folder
                else:
                    matters = not (is_source or label in own)
                if matters and path not in own and not _CACHE_ENTRY.match(name):
                    found.append(("missing" if name in old[label] else "new", path))
        return found

    def hash_files(self, known: Mapping[str, FileHash | None]) -> dict[str, FileHash]:
        return hash_all([(label, self.locate(label), entry) for label, entry in known.items()])

    def save(self, whole: bool = True) -> None:
        """If not `whole`, new files may go into an addition to data.json."""
        if vars(self.notes) != self._saved_notes:  # the listings have a name for each file
            write_lines(notes_of(self._folder), vars(self.notes))
            self._saved_notes = {name: copy.copy(each) for name, each in vars(self.notes).items()}
        self._file.write(self.trees, self.files, whole)

    def _forget_rewritten(self) -> None:
        rewritten, expected = set[str](), set[str]()
        for name, content in read_journals(self._folder).items():
            for label, late in entries(content[self.notes.journal_sizes.get(name, 0) :]):
                (expected if late == EXPECTED else rewritten).add(label)
            self.notes.journal_sizes[name] = len(content)
        for label in rewritten - expected:
            self.notes.left.pop(label, None)

    def _new_at_the_top(self) -> set[str]:
        """Python lists the project's folder for any run. So only a file that continues a series counts."""
        read = [name for name in self.files if "/" not in name]
        if self.notes.top is None or not read:
            return set()
        return {name for name in set(list_folder(self.project)) - {*self.notes.top, *read} if _continues(read, name)}

    def _spelling(self, label: str) -> str:
        return (self._root or "") if label == DATA_ROOT else label

    def _may_be_absent(self, label: str) -> bool:
        """A cache is filled again, and the ranks compare what they then read."""
        return label.startswith(HUB) or "/.cache/" in label or label in self.written or label in self.notes.remote

    def _drop_own_files(self, kinds: dict[str, set[str]]) -> None:
        """What the set-up put under `data.root`, such as a download, stays data unless the run's peers write it too."""
        peers = written_by_peers(self._folder)
        kinds["new"] -= self.written.keys() | _with_parents(peers)
        kinds["missing"] -= peers
        kinds["changed"] -= {name for name, late in self.written.items() if late or name in peers or name in self.files}

    def _hash_tree(self, label: str) -> dict[str, FileHash]:
        root, known = self.locate(label), self.trees.get(label, {})
        if os.path.isfile(root):
            return hash_all([(".", root, known.get("."))])
        return hash_all([(name, f"{root}/{name}", known.get(name)) for name in sorted(files_below(root))])


def describe(kinds: Mapping[str, set[str]]) -> list[str]:
    return [f"data, {kind}: {abbreviate(sorted(names), 3)}" for kind, names in kinds.items() if names]


def commit_in(branch_file: str) -> str | None:
    with contextlib.suppress(OSError):
        return Path(branch_file).read_text().strip()
    return None


def moved_branch(label: str, commit: str, branch_file: str) -> str | None:
    now = commit_in(branch_file)
    return f"{label}: was commit {commit}, is {now}" if now and now != commit else None


def list_folder(path: str) -> list[str]:
    try:
        with os.scandir(path) as listing:
            return data_among(path, [entry.name + "/" * entry.is_dir() for entry in listing])
    except OSError:
        return []


def data_among(folder: str, names: list[str]) -> list[str]:
    """Of the `names` in a folder, where a subfolder's ends in a slash."""
    kept = (name for name in names if not (name.startswith((".", "__pycache__")) or name.endswith((".py", ".lock"))))
    return sorted(name for name in kept if not (name.endswith("/") and is_run_folder(Path(folder, name))))


def _continues(series: list[str], name: str) -> bool:
    """As part2.csv does part1.csv, and as sales_may.csv does sales_march.csv and sales_april.csv."""
    alike = [each for each in series if os.path.splitext(each)[1] == os.path.splitext(name)[1]]
    same_but_for_numbers = re.sub(r"\d+", "0", name) in {re.sub(r"\d+", "0", each) for each in alike}
    return same_but_for_numbers or sum(each[:4] == name[:4] for each in alike) > 1


def _is_lone(label: str, files: dict[str, FileHash]) -> bool:
    """Whether a read of the file would get this very label."""
    return "." in files and label != DATA_ROOT and "../" not in label and not HubFile.at(label)


def _below(base: str, files: dict[str, FileHash], project: str) -> dict[str, FileHash]:
    prefix = "" if base == project else f"{base}/"
    return {base if name == "." else prefix + name: entry for name, entry in files.items()}


def _with_parents(labels: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for label in labels:
        while label and label not in found:
            found.add(label)
            label = label.rpartition("/")[0]
    return found
