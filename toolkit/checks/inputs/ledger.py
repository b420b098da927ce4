"""Enter what the ranks of one machine did to files into the record of inputs, and find where it departs from that."""

# Paths are plain text here, since a million of them may pass.
# ruff: noqa: PTH115, PTH116, PTH123, PTH208

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toolkit.checks.inputs.log import EDIT, IMPORT, LIST, READ, WRITE
from toolkit.config.secrets.credential_files import is_named_like_a_credential
from toolkit.record.provenance.data import DataHashes, commit_in, data_among, describe, moved_branch
from toolkit.record.provenance.file_hashes import FileHash
from toolkit.record.provenance.places import HUB, HUB_REPO, HubFile, stamp_of

# A file that a process still has open or mapped, and so may be reading.
HELD = "held"
Line = tuple[str, str, Any]
Stamp = tuple[int, ...]


@dataclass
class LedgerUpdate:
    """What came of entering some lines."""

    changes: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    # For the first machine to record: the hashes that are new.
    files: dict[str, FileHash] = field(default_factory=dict)


class InputLedger:
    def __init__(self, data: DataHashes, copies: list[str], sees_all: bool) -> None:
        """`copies` is the record's source folder under each of its names. `sees_all`: the kernel tells of each open."""
        self.data, self._sees_all = data, sees_all
        self._copies = tuple(f"{folder}/" for folder in copies)
        self.is_unsaved = True
        self._written_now: set[str] = set()
        self._editable: dict[str, Stamp] = {}
        self._by_inode: dict[int, str] = {}
        # Listings within a folder that is recorded whole. They matter only while the run is live.
        self._inner_listings: dict[str, list[str]] = {}
        self._roots: dict[str, dict[str, FileHash]] = {}

    def enter(self, lines: list[Line], imported: set[str], searched: set[str], expects_no_more: bool) -> LedgerUpdate:
        """Python has `imported` those files from their copies, and has `searched` those folders for modules."""
        self._roots = {self.data.locate(label): files for label, files in self.data.trees.items()}
        self._roots = {os.path.realpath(root): files for root, files in self._roots.items()} | self._roots
        update, kinds = LedgerUpdate(), defaultdict[str, set[str]](set)
        for kind, path, late in lines:
            if kind == WRITE:
                self._note_written(path, late, update)
        reads = self._reads(lines, imported, update)
        self._hash_reads(reads, update, kinds, expects_no_more)
        for kind, path, names in lines:
            if kind == LIST and path == self.data.project and self.data.notes.top is None:
                self.data.notes.top, self.is_unsaved = data_among(path, names), True
        listed = [(path, names) for kind, path, names in lines if kind == LIST and path not in searched]
        for kind, name in self._enter_listings(listed):
            kinds[kind].add(name)
        made = [label for label in self._written_now if not (self.data.written[label] or label in self.data.notes.made)]
        if hashes := self.data.hash_files(dict.fromkeys(made)):
            self.data.notes.made |= hashes
            self.is_unsaved = True
        update.changes += describe(kinds)
        self.is_unsaved |= bool(update.changes or update.files)
        return update

    def adopt(self, files: dict[str, FileHash]) -> list[str]:
        """Hashes from another machine. Returns how they contradict this one's."""
        known, here = self.data.files, self.data.hash_files({label: self.data.files.get(label) for label in files})
        differing = {label for label in files if label in known and known[label]["sha256"] != files[label]["sha256"]}
        for label in files.keys() - known.keys():
            known[label], self.is_unsaved = files[label], True
            if label not in here:
                self.data.notes.remote.append(label)
            elif here[label]["sha256"] != files[label]["sha256"]:
                differing.add(label)
        return describe({"not the same on all machines": differing})

    def _note_written(self, path: str, late: bool, update: LedgerUpdate) -> None:
        if hub := HubFile.at(path):  # a download, which is an input all the same
            self._follow_branch(hub, path, update)
            return
        label, data = self.data.label(path), self.data
        data.written[label] = late or data.written.get(label, False)
        self._written_now.add(label)
        self._editable.pop(path, None)
        for dropped in (data.files.pop(label, None), data.notes.made.pop(label, None)):
            self.is_unsaved |= dropped is not None
        files, name = self._tree_holding(path)
        if name in files and not late:  # the set-up has made it again
            files[name], self.is_unsaved = data.hash_files({label: None}).get(label, files[name]), True

    def _reads(self, lines: list[Line], imported: set[str], update: LedgerUpdate) -> dict[str, set[Stamp]]:
        """The versions of each input that were read."""
        reads: dict[str, set[Stamp]] = defaultdict(set)
        for kind, path, stamp in lines:
            if kind not in (READ, EDIT, IMPORT) or (kind == READ and path in imported):
                continue
            if path.startswith(self._copies):
                self._note_code(path)
            elif not ((hub := HubFile.at(path)) and self._follow_branch(hub, path, update)):
                if hub:
                    self.data.notes.snapshots[hub.label] = hub.home
                reads[path].add(tuple(stamp))
                self._by_inode[stamp[1]] = path
                if kind == EDIT:
                    self._editable.setdefault(path, tuple(stamp))
        for kind, _, stamp in lines:
            if kind == HELD and (held := self._by_inode.get(stamp[1])) and stamp_at(held) == tuple(stamp):
                reads[held].add(tuple(stamp))
        for path, stamp in list(self._editable.items()):
            if self.data.label(path) in self.data.written or self._is_edited_by_the_run(path, stamp, update):
                self._note_written(path, True, update)
        return reads

    def _is_edited_by_the_run(self, path: str, opened: Stamp, update: LedgerUpdate) -> bool:
        """Nothing reports a store into mapped memory. But SQLite writes with pwrite, which the kernel does report."""
        now = stamp_at(path)
        if now is None or now[:3] == opened[:3] or now[1] != opened[1] or self._tree_holding(path)[0]:
            return False
        with open(path, "rb") as file:
            if self._sees_all and file.read(16) == b"SQLite format 3\0":
                return False
        update.notices.append(
            f"{self.data.label(path)} changed while the run had it open for writing, so it counts as the run's own "
            "file. If it is an input, open it read-only."
        )
        return True

    def _hash_reads(
        self, reads: dict[str, set[Stamp]], update: LedgerUpdate, kinds: dict[str, set[str]], expects_no_more: bool
    ) -> None:
        data, wanted = self.data, {}
        for path, stamps in reads.items():
            label = data.label(path)
            own = None if label.startswith(HUB) else self._as_written(path, label)
            if own is None:
                files, name = self._tree_holding(path)
                files, name = (files, name) if name in files else (data.files, label)
            elif own in data.notes.made and own not in self._written_now and not data.written[own]:
                files, name = data.notes.made, own
            else:
                continue
            if name not in files or stamps != {tuple(files[name]["stamp"])}:
                wanted[label] = files, name, stamps
        for label, now in data.hash_files(dict.fromkeys(wanted)).items():
            files, name, stamps = wanted[label]
            known = files.get(name)
            # A change of the last field alone comes from chmod or a new link.
            versions = {stamp[:3] for stamp in stamps}
            gone = versions - {tuple(each["stamp"][:3]) for each in (now, known) if each}
            if (gone or known["sha256"] != now["sha256"]) if known else len(versions) > 1:
                kinds["changed"].add(label)
            elif gone:
                now = {"sha256": "", "stamp": list(min(stamps))}
                update.notices.append(f"{label} changed just after the run read it, so a resume will be refused.")
            elif not known and expects_no_more and not self._may_be_new(label, update):
                kinds["not read before"].add(label)
            files[name], self.is_unsaved = now, True
            if files is data.files:
                update.files[label] = now

    def _may_be_new(self, label: str, update: LedgerUpdate) -> bool:
        """As another file of a known commit may, and one that earlier releases left out for its name."""
        if is_named_like_a_credential(label):
            return True
        commit = label.partition("@")[2].partition("/")[0]
        earlier = (each for each in self.data.files if each not in update.files)
        return label.startswith(HUB) and any(each.startswith(HUB) and f"@{commit}/" in each for each in earlier)

    def _as_written(self, path: str, label: str) -> str | None:
        """The label under which the run wrote this file, if it did."""
        if label not in self.data.written and self.data.written:
            label = os.path.realpath(path).removeprefix(self.data.project + "/")
        return label if label in self.data.written else None

    def _enter_listings(self, listed: Iterable[tuple[str, list[str]]]) -> list[tuple[str, str]]:
        found = []
        for path, names in listed:
            if not (
                f"{path}/".startswith(self._copies) or HUB_REPO.match(path) or self.data.project.startswith(path + "/")
            ):
                is_inner = bool(self._tree_holding(path)[0])
                listings = self._inner_listings if is_inner else self.data.notes.listings
                label, names = self.data.label(path), data_among(path, names)
                if listings.get(label) != names:
                    found += self.data.listing_changes(listings, {label: names}) if label in listings else []
                    listings[label] = names
                    self.is_unsaved |= not is_inner
        return found

    def _follow_branch(self, hub: HubFile, path: str, update: LedgerUpdate) -> bool:
        if hub.is_branch and (commit := commit_in(path)):
            label, branches = hub.label + hub.name, self.data.notes.branches
            if label in branches and (move := moved_branch(label, branches[label][1], path)):
                update.changes.append(move)
            branches[label], self.is_unsaved = [path, commit], True
        return hub.is_branch

    def _note_code(self, path: str) -> None:
        name = next(path.removeprefix(copy) for copy in self._copies if path.startswith(copy))
        if self.data.notes.code is not None and name not in self.data.notes.code:
            self.data.notes.code.append(name)
            self.is_unsaved = True

    def _tree_holding(self, path: str) -> tuple[dict[str, FileHash], str]:
        for root, files in self._roots.items():
            if path == root or path.startswith(root + "/"):
                return files, path[len(root) + 1 :] or "."
        return {}, ""


def held_files(process: int) -> set[str]:
    found: set[str] = set()
    with contextlib.suppress(OSError):
        mapped = os.fsdecode(Path(f"/proc/{process}/maps").read_bytes())
        found.update("/" + line.partition(" /")[2] for line in mapped.splitlines() if " /" in line)
        for descriptor in os.listdir(f"/proc/{process}/fd"):
            with contextlib.suppress(OSError):
                found.add(os.readlink(f"/proc/{process}/fd/{descriptor}"))
    return {path for path in found if path.startswith("/")}


def stamp_at(path: str) -> Stamp | None:
    try:
        return stamp_of(os.stat(path))
    except OSError:
        return None
