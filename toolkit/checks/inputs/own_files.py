"""The files that a run writes are no inputs, yet it may rely on them: on a cache, or on its best weights so far."""

import os

from toolkit.checks.inputs.ledger import HELD, Line, stamp_at
from toolkit.checks.inputs.log import APPEND, EDIT, READ, WRITE
from toolkit.record.provenance.data import DataHashes, describe


class OwnFiles:
    """Keeps `left` and `caches` of the record's notes. Logs and databases are in neither, as runs may share them."""

    def __init__(self, data: DataHashes, sees_all: bool) -> None:
        self._data, self._sees_all = data, sees_all
        self._inherited = dict(data.notes.left)
        # inotify would take this hashing for the experiment's reading.
        found = data.hash_files(self._inherited) if sees_all else {}
        self._replaced = {
            label: now["stamp"][:3] for label, now in found.items() if now["sha256"] != self._inherited[label]["sha256"]
        }
        self._logs: set[str] = set()
        self._unhashed: set[str] = set()
        self._open_caches: set[str] = set()
        self._is_set_up = True

    def enter(self, lines: list[Line], journal_sizes: dict[str, int], in_loop: bool) -> tuple[list[str], bool]:
        """Returns the changes, and whether there is something to save. The ledger has entered `lines` already."""
        data, notes = self._data, self._data.notes
        self._logs.update(name for kind, path, _ in lines if kind in (APPEND, EDIT) for name in self._labels(path))
        held = {data.label(path) for kind, path, _ in lines if kind == HELD}
        written = {data.label(path) for kind, path, _ in lines if kind == WRITE}
        reads = [(path, stamp) for kind, path, stamp in lines if kind == READ] if notes.made or self._inherited else []
        read = [(label, stamp) for path, stamp in reads for label in self._labels(path) if label in data.written]
        before = dict(notes.left), notes.caches
        changed = self._changed(read, written)
        for label in written:
            self._inherited.pop(label, None)
            notes.left.pop(label, None)
        self._unhashed |= {label for label in written if data.written.get(label)}
        if in_loop:  # what comes after the loop is done again by a resume
            closed = {label for label in self._unhashed if not held & self._labels(data.locate(label))}
            self._unhashed -= closed
            notes.left |= data.hash_files(dict.fromkeys(closed - self._logs))
        notes.journal_sizes |= journal_sizes
        self._note_caches({label for label, _ in read}, held)
        self._is_set_up = False
        is_unsaved = before != (notes.left, notes.caches) or bool(written & notes.left.keys())
        return describe({"changed": changed}), is_unsaved

    def _changed(self, read: list[tuple[str, list[int]]], written: set[str]) -> set[str]:
        """Lines of several ranks have no order, so a file that was also written is judged by the version read."""
        known = {
            label: self._inherited[label]
            for label in {label for label, _ in read} - written
            if label in self._inherited
        }
        found = self._data.hash_files(known)
        changed = {label for label, now in found.items() if now["sha256"] != known[label]["sha256"]}
        for label in {label for label, stamp in read if self._replaced.get(label) == stamp[:3]} & written:
            changed.add(label)
            self._data.keep_expecting(label)
        return changed

    def _note_caches(self, read: set[str], held: set[str]) -> None:
        data, made = self._data, self._data.notes.made
        new = read & made.keys() if self._sees_all or self._is_set_up else set()
        self._open_caches = (self._open_caches | (new & held)) & made.keys()
        # The run may go on writing a file that it holds open.
        self._logs.update(
            each for each in self._open_caches if stamp_at(data.locate(each)) != tuple(made[each]["stamp"])
        )
        data.notes.caches = sorted(({*data.notes.caches, *new} & made.keys()) - self._logs)

    def _labels(self, path: str) -> set[str]:
        label = self._data.label(path)
        is_input = label in self._data.files  # and resolving a million paths takes long
        return {label} if is_input else {label, self._data.label(os.path.realpath(path))}
