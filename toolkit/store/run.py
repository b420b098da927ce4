"""A stored run as a `RunFolder`: a temporary copy for its readers, and a working copy under ./runs for its writer."""

import hashlib
import os
import secrets
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from toolkit.config.paths import Url
from toolkit.errors import ToolkitError, abbreviate
from toolkit.record import fetching
from toolkit.record.checkpoints import INDEX, Checkpoint
from toolkit.record.fetching import is_tensors
from toolkit.record.files import read_json, write_json
from toolkit.record.find import STORE_NOTE, find_run, working_copy_of
from toolkit.record.folder import INTERRUPTED, LOCK, LOSS, MANIFEST, RUNNING, Manifest, RunFolder
from toolkit.store.client import Client
from toolkit.store.download import LocalCopy, remove
from toolkit.store.head import HEAD, Head, Lease, ListingLost, damaged
from toolkit.store.pieces import File, Listing, key_in, key_of, side_by_side
from toolkit.store.upload import newest_step
from toolkit.store.writing import Writer

_FINDINGS = "verified.jsonl"


class StoredRun(RunFolder):
    url: Url

    def __init__(self, url: Url) -> None:
        self._reading = _readings.get(url) or _readings.setdefault(url, _Reading(url))
        super().__init__(self._reading.copy.root)
        self.url, self._client, self._is_working_copy = url, Client(url), False

    def refresh(self) -> None:
        self._reading.is_current = False

    def holds_a_run(self) -> bool:
        return super().holds_a_run() if self._is_working_copy else MANIFEST in self._reading.current().listing

    def part(self, name: str) -> Path:
        if self._is_working_copy:
            return super().part(name)
        if self.holds_a_run() and name not in self._reading.parts:
            self._fetch_findings() if name == _FINDINGS else fetching.fetch(self._path / name)
            self._reading.parts.add(name)
        return self._path / name

    def status(self, manifest: Manifest) -> str:
        if self._is_working_copy:
            return super().status(manifest)
        status = manifest.attempts[-1].status
        return INTERRUPTED if status == RUNNING and not self._reading.is_being_written else status

    def share_finding(self, line: bytes) -> None:
        """An object of its own, since a reader may not write the head."""
        self._client.put(f"{self._findings_folder()}/{time.time_ns():020d}-{secrets.token_hex(4)}.json", line)

    def copy_to(self, target: Path) -> None:
        """Make an ordinary run folder of it."""
        find_run(self.url)  # which refuses a place without a run
        copy = LocalCopy(self._client, target, is_durable=True)
        copy.follow(self._reading.copy.listing)
        if lost := copy.fetch(lambda name: True):
            raise damaged(self._client, f"the store has lost a part of {abbreviate(lost)}, or a live run has pruned it")
        if self.findings.exists():
            shutil.copyfile(self.findings, target / _FINDINGS)

    @contextmanager
    def owned(self) -> Iterator[int]:
        """Leaving the block waits until the store has all of the run."""
        was_a_run = Head.read(self._client) is not None
        self._path, self._is_working_copy = working_copy_of(self.url), True
        if not was_a_run and (self._path / MANIFEST).exists():
            self._set_aside()
        self._path.mkdir(parents=True, exist_ok=True)
        (self._path / LOCK).touch()
        with super().owned() as lock:
            self.part(LOSS).unlink(missing_ok=True)
            lease, note = Lease(self._client, self._path), self._read_note()
            head = lease.take(note.writer)
            self._write_note(note := replace(note, writer=lease.writer))
            writer = Writer(self._client, lease, self)
            with writer.holding_the_lease():
                listing = head.read_listing(self._client)
                is_ours = head.sent_from == note.name or list(head.listing) == note.filled_from
                if not (is_ours and self._has_all_steps_of(listing)):
                    self._write_note(_Note(lease.writer))
                    self._clear(listing)
                    note = _Note(lease.writer, lease.writer, list(head.listing), is_uploaded=True)
                self._take_over(listing, writer, note.is_uploaded)
                lease.working_copy = note.name or lease.writer
                self._write_note(note := replace(note, is_uploaded=False))
                try:
                    with writer.uploading():
                        yield lock
                finally:
                    self.refresh()
                    if writer.has_sent_all:
                        self._write_note(replace(note, is_uploaded=True))

    def _has_all_steps_of(self, listing: Listing) -> bool:
        stored_step, newest = newest_step(listing), self.checkpoints.newest_first()[:1]
        is_behind = stored_step is not None and (not newest or newest[0].step < stored_step or newest[0].damage())
        return self.holds_a_run() and not is_behind

    def _clear(self, listing: Listing) -> None:
        """The run has gone on elsewhere. Steps that only this machine has trained are kept all the same."""
        own = [path for path in self._path.iterdir() if not path.name.startswith(".toolkit.")]
        if any(each.step > (newest_step(listing) or 0) for each in self.checkpoints.newest_first()):
            (aside := self._place_aside()).mkdir()
            for path in own:
                path.rename(aside / path.name)
            print(f"{self.url} has gone on without this machine's steps, which are now in {aside}.", file=sys.stderr)
        for path in own:
            remove(path)

    def _take_over(self, listing: Listing, writer: Writer, has_nothing_newer: bool) -> None:
        """Fetch what the folder lacks. If it is ahead of the store, the run itself may have deleted an output."""
        copy, at = LocalCopy(self._client, self._path, is_durable=True), self._path.joinpath
        copy.follow(listing)
        others = [each.path for each in self.checkpoints.newest_first() if each.index and not _is_listed(each, listing)]
        copy.absent = {
            name: entry
            for name, entry in listing.items()
            if (has_nothing_newer or name.startswith("checkpoints/"))
            and not (os.path.lexists(at(name)) or at(name).parent in others)
        }
        _require_the_record(self._client, copy.fetch(lambda name: not is_tensors(name)))
        known = [each for each in self.checkpoints.newest_first() if _is_listed(each, listing)]
        writer.uploader.take_over(listing, known)

        def fetch(wanted: Callable[[str], bool]) -> None:
            # A checkpoint that the run has pruned or set aside stays gone, and one that it has made anew stays.
            copy.fetch(lambda name: wanted(name) and at(name).parent.exists() and not at(name).exists())
            writer.uploader.lost_pieces |= copy.lost_pieces

        fetching.serve(self._path, fetch)
        if self.holds_a_run():
            self._fetch_findings()

    def _write_note(self, note: "_Note") -> None:
        write_json(self.part(STORE_NOTE), {"url": self.url, **asdict(note)})

    def _read_note(self) -> "_Note":
        with suppress(ToolkitError, TypeError):
            return _Note(**{key: each for key, each in read_json(self.part(STORE_NOTE)).items() if key != "url"})
        return _Note()

    def _place_aside(self) -> Path:
        return self._path.parents[1] / f"{self._path.name}-was-stored-{time.strftime('%Y%m%d-%H%M%S')}"

    def _set_aside(self) -> None:
        """The store decides whether a run exists, but this may be the last copy of one that was deleted there."""
        aside = self._place_aside()
        with RunFolder(self._path).owned():
            (self._path / STORE_NOTE).unlink(missing_ok=True)
        self._path.rename(aside)
        print(f"{self.url} holds no run any more, so this machine's copy of it is now {aside}.", file=sys.stderr)

    def _findings_folder(self) -> str:
        return f"findings/{hashlib.sha256(str(self.read_manifest().id).encode()).hexdigest()[:16]}"

    def _fetch_findings(self) -> None:
        folder = self._findings_folder()
        found = side_by_side(lambda name: self._client.get(f"{folder}/{name}"), self._client.names_below(folder))
        remove(self._path / _FINDINGS)
        if found:
            (self._path / _FINDINGS).write_bytes(b"".join(each.content for each in found if each))


@dataclass(frozen=True)
class _Note:
    """What a working copy knows of itself. It is the run for as long as no other has made a commit."""

    writer: str | None = None
    name: str | None = None
    # The pieces of the listing that it began with.
    filled_from: list[str] | None = None
    is_uploaded: bool = False


class _Reading:
    """What this process has fetched of a run. Like a live run's folder, it follows the store when it is refreshed."""

    def __init__(self, url: Url) -> None:
        self._client, self._scratch = Client(url), tempfile.TemporaryDirectory(prefix="toolkit-stored-")
        self.copy = LocalCopy(self._client, Path(self._scratch.name).resolve() / "run", is_durable=False)
        self.copy.root.mkdir()
        self.is_current = self.is_being_written = False
        # The parts that have been asked for. Of a checkpoint, only the index comes by itself.
        self.parts: set[str] = set()
        self._head, self._outdated, self._guard = Head(), set[str](), threading.RLock()
        fetching.serve(self.copy.root, self._fetch)

    def current(self) -> LocalCopy:
        with self._guard:
            if not self.is_current:
                self._follow(spares=False)
                self._fetch(lambda name: False)
                self.is_current, self.parts = True, {"checkpoints"}
        return self.copy

    def _follow(self, spares: bool) -> bool:
        """Returns whether there was a later commit. `spares` the whole checkpoints, which may be in use."""
        unreadable = None
        while True:
            head, found = Head.read(self._client) or (Head(), None)
            self.is_being_written = bool(found and head.is_being_written(found, self.copy.root))
            if head.listing == self._head.listing:
                return False
            try:
                spared = self.copy.whole_checkpoints() if spares else {}
                self._outdated.update(self.copy.follow(spared | head.read_listing(self._client)))
            except ListingLost:
                if head.listing == unreadable:
                    raise
                unreadable = head.listing
            else:
                self._head = head
                return True

    def _fetch(self, wanted: Callable[[str], bool]) -> None:
        def is_needed(name: str) -> bool:
            is_index = name.startswith("checkpoints/") and name.endswith(f"/{INDEX}")
            return wanted(name) or is_index or name in (MANIFEST, "hparams.json") or name in self._outdated

        with self._guard:
            while (lost := self.copy.fetch(is_needed)) and self._follow(spares=True):
                pass
            self._outdated.clear()
        _require_the_record(self._client, lost)


_readings: dict[Url, _Reading] = {}


def stored_runs(root: Url) -> list[StoredRun]:
    """Those at or under `root`. Each is read, as far as a list of runs needs."""
    found, level = [], [root]
    while level:
        listed = dict(zip(level, side_by_side(lambda url: Client(url).children(), level), strict=True))
        found += [StoredRun(url) for url, (_, objects) in listed.items() if HEAD in objects]
        level = [url / name for url, (folders, objects) in listed.items() if HEAD not in objects for name in folders]

    def is_listed(run: StoredRun) -> bool:
        run.refresh()
        with suppress(ToolkitError):
            return run.holds_a_run() and all(map(run.part, (_FINDINGS, "metrics.jsonl")))
        return True

    return [run for run, keeps in zip(found, side_by_side(is_listed, found), strict=True) if keeps]


def _is_listed(checkpoint: Checkpoint, listing: Listing) -> bool:
    """A step may have been trained again since it was stored, with other results."""
    index = listing.get(f"checkpoints/{checkpoint.path.name}/{INDEX}")
    if not (checkpoint.index and isinstance(index, File)):
        return False
    return list(map(key_in, index.pieces)) == [key_of((checkpoint.path / INDEX).read_bytes())]


def _require_the_record(client: Client, lost: list[str]) -> None:
    """A checkpoint that lacks a file is found to be damaged by whoever uses it."""
    if names := [name for name in lost if not name.startswith("checkpoints/")]:
        raise damaged(client, f"the store has lost a part of {abbreviate(names)}")
