"""Send a run folder to the store while the run writes to it, and commit only states that a crash could have left.

The checkpoints are sent first, and the other files are read after that. So the store never has a checkpoint without
the rows before it, and whatever is torn was written after the checkpoint, so that a resume writes it again.
"""

import os
import shutil
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from toolkit.record.checkpoints import INDEX, Checkpoint, worth_keeping
from toolkit.record.files import sha256_of
from toolkit.record.folder import MANIFEST, RunFolder
from toolkit.store.client import Client
from toolkit.store.head import Lease
from toolkit.store.pieces import (
    PIECES,
    REQUESTS_AT_ONCE,
    File,
    Link,
    Listing,
    encode,
    is_piece,
    key_in,
    key_of,
    new_name,
    piece_size,
    pieces_in,
    side_by_side,
    size_in,
)

# Readers have this long to fetch what an earlier listing names.
_SECONDS_OF_GRACE = 60
# File times may be this coarse, so a file that is younger could change without a sign.
_SETTLED_NS = 2 * 10**9
_OUTBOX = ".toolkit.outbox"
# Inode, size, mode and the time of the last write.
_Stamp = tuple[int, int, int, int]


class Overtaken(Exception):
    """The run has changed the folder in a way that calls for another look."""


class Incomplete(Exception):
    """The folder lacks what the store has, so it must not take its place."""


class Uploader:
    def __init__(self, client: Client, lease: Lease, folder: RunFolder, say: Callable[[str], None]) -> None:
        self._client, self._lease, self._folder, self._say = client, lease, folder, say
        self._listing: Listing = {}
        # The step of the newest checkpoint that is committed, and when a piece last arrived.
        self.step: int | None = None
        self.last_progress = time.monotonic()
        # What need not be sent again: pieces by their key, checkpoints' files by their SHA-256, others by their path.
        self._pieces: dict[str, str] = {}
        self._by_sha256: dict[str, File] = {}
        self._by_path: dict[str, tuple[_Stamp, File]] = {}
        # Pieces that may exist, and since when no listing has named those that wait for their delete.
        self._in_the_store: set[str] = set()
        self._unused: dict[str, float] = {}
        # Pieces that were found to be gone or damaged, and the inodes of local checkpoints that were.
        self.lost_pieces: set[str] = set()
        self._damaged: set[int] = set()
        self._most_requests = REQUESTS_AT_ONCE
        self._requests = threading.Semaphore(self._most_requests)

    def take_over(self, listing: Listing, indexes: Iterable[Checkpoint]) -> None:
        """`indexes` are the local checkpoints that are known to be those of the listing."""
        self._in_the_store = set(filter(is_piece, self._client.names_below(PIECES)))
        self._pieces = {key_in(each): each for each in pieces_in(listing.values())}
        for checkpoint in indexes:
            for name, sha256 in checkpoint.index.get("files", {}).items():
                if isinstance(file := listing.get(f"checkpoints/{checkpoint.path.name}/{name}"), File):
                    self._by_sha256[sha256] = file
        self.lost_pieces |= set(pieces_in(listing.values())) - self._in_the_store
        self._listing, self.step = listing, newest_step(listing)

    def upload(self) -> bool:
        """Make one commit, unless nothing has changed. Returns whether it has all of the folder's checkpoints."""
        folder, is_done = self._folder, False
        if not folder.holds_a_run():
            return True
        stamps = self._stamps_that_must_stand()
        self._requests = threading.Semaphore(self._most_requests)
        if self.lost_pieces:
            self._forget(set(self.lost_pieces))
        try:
            listing, hashes, is_whole = self._send_checkpoints()
            listing |= self._send_other_files()
            if stamps != self._stamps_that_must_stand():
                raise Overtaken
            if listing != self._listing:
                self._commit(listing, hashes)
            is_done = True
        finally:  # on a slow line, fewer requests at once stay within their time limit
            self._most_requests = REQUESTS_AT_ONCE if is_done else max(1, self._most_requests // 2)
        return is_whole

    def delete_unused(self, at_once: bool = False) -> None:
        latest = time.monotonic() - (0 if at_once else _SECONDS_OF_GRACE)
        if due := [piece for piece, since in self._unused.items() if since <= latest]:
            self._client.delete([f"{PIECES}/{piece}" for piece in due])
            self._unused = {piece: since for piece, since in self._unused.items() if since > latest}

    def _stamps_that_must_stand(self) -> list[_Stamp]:
        """A new manifest may say that the run has finished, and a new data.json comes with its additions' removal."""
        return [
            _stamp(each.stat()) for each in (self._folder.part(MANIFEST), self._folder.data_hashes) if each.exists()
        ]

    def _forget(self, lost: set[str]) -> None:
        """The run may well make the same bytes again, and then they must be sent anew."""
        self._pieces = {key: piece for key, piece in self._pieces.items() if piece not in lost}
        self._by_sha256 = {key: file for key, file in self._by_sha256.items() if lost.isdisjoint(file.pieces)}
        self._by_path = {key: each for key, each in self._by_path.items() if lost.isdisjoint(each[1].pieces)}
        hit = {name.rpartition("/")[0] for name, each in self._listing.items() if lost & {*pieces_in([each])}}
        self.step = newest_step(
            {name: each for name, each in self._listing.items() if name.rpartition("/")[0] not in hit}
        )

    def _send_checkpoints(self) -> tuple[Listing, set[str], bool]:
        """While the store is behind, those that only give a choice go one by one, after the newest."""
        folder, outbox = self._folder, self._folder.part(_OUTBOX)
        stored = folder.checkpoints.newest_first()
        sound = [each for each in stored if each.index and _inode(each) not in self._damaged]
        if stored != folder.checkpoints.newest_first():
            raise Overtaken
        self._damaged &= set(map(_inode, stored))
        needed = worth_keeping(sound, replace(folder.read_keys().checkpoint, keep=1, keep_every=None))
        unsent = {each.step for each in sound if not self._by_sha256.keys() >= {*each.index["files"].values()}}
        waiting = unsent - (unsent & needed or {max(unsent, default=0)})
        chosen = [each for each in sound if each.step not in waiting]
        shutil.rmtree(outbox, ignore_errors=True)
        outbox.mkdir()
        try:
            held = {key: each for each in chosen for key in self._hold(each, outbox)}
            side_by_side(lambda sha256: self._send_held(held[sha256], outbox / sha256), held)
            indexes = side_by_side(lambda each: self._send(outbox / each.path.name), chosen)
        finally:
            shutil.rmtree(outbox, ignore_errors=True)
        listing: Listing = {}
        for checkpoint, index in zip(chosen, indexes, strict=True):
            place = f"checkpoints/{checkpoint.path.name}"
            listing |= {place: None, f"{place}/{INDEX}": index}
            listing |= {f"{place}/{name}": self._by_sha256[each] for name, each in checkpoint.index["files"].items()}
        return listing, {key for each in chosen for key in each.index["files"].values()}, chosen == sound

    def _hold(self, checkpoint: Checkpoint, outbox: Path) -> list[str]:
        """Link its unsent files, since the run may prune it at any time. Returns their hashes, which name them."""
        unsent = {each: name for name, each in checkpoint.index["files"].items() if each not in self._by_sha256}
        for link, name in {checkpoint.path.name: INDEX, **unsent}.items():
            try:
                _link(checkpoint.path / name, outbox / link)
            except FileNotFoundError:
                self._damaged.add(_inode(checkpoint))
                raise Overtaken from None
        return list(unsent)

    def _send_held(self, checkpoint: Checkpoint, path: Path) -> None:
        if sha256_of(path) != path.name:
            self._damaged.add(_inode(checkpoint))
            self._say(f"{checkpoint.path} is damaged on this machine's disk, so it is not uploaded.")
            raise Overtaken
        self._by_sha256[path.name] = self._send(path)

    def _send_other_files(self) -> Listing:
        root, began = self._folder.path, time.time_ns()
        listing: Listing = {}
        changed: dict[str, _Stamp] = {}
        for name, status in _walk(root):
            if stat.S_ISDIR(status.st_mode):
                listing[name] = None
            elif stat.S_ISLNK(status.st_mode):
                with suppress(OSError):
                    listing[name] = Link(str((root / name).readlink()))
            elif (known := self._by_path.get(name)) and known[0] == _stamp(status):
                listing[name] = known[1]
            elif stat.S_ISREG(status.st_mode):
                changed[name] = _stamp(status)

        def send(name: str) -> None:
            # As in a copy of the folder, a file that is gone or not ours to read is left out.
            with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
                listing[name] = file = self._send(root / name)
                if changed[name][-1] < began - _SETTLED_NS:
                    self._by_path[name] = changed[name], file

        side_by_side(send, changed)
        return listing

    def _send(self, path: Path) -> File:
        with path.open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            pieces = self._send_pieces(status.st_size, lambda size, offset: os.pread(file.fileno(), size, offset))
        return File(pieces, bool(status.st_mode & stat.S_IXUSR))

    def _send_pieces(self, total: int, read: Callable[[int, int], bytes]) -> tuple[str, ...]:
        size = piece_size(total)

        def send(offset: int) -> str:
            with self._requests:
                key = key_of(content := read(min(size, total - offset), offset))
                if key not in self._pieces:
                    self._in_the_store.add(piece := new_name(key))
                    self._client.put(f"{PIECES}/{piece}", content)
                    self._pieces.setdefault(key, piece)
                    self.last_progress = time.monotonic()
                return self._pieces[key]

        pieces = side_by_side(send, range(0, total, size))
        # The file ends at its first short piece, also if it was cut and written again meanwhile.
        end = next((number for number, each in enumerate(pieces, 1) if size_in(each) < size), len(pieces))
        return tuple(pieces[:end])

    def _commit(self, listing: Listing, hashes: set[str]) -> None:
        content = encode(listing)
        own = self._send_pieces(len(content), lambda size, offset: content[offset : offset + size])
        self._require_no_loss(listing)
        self._lease.commit(own)
        self._listing, self.step, self.last_progress = listing, newest_step(listing), time.monotonic()
        used = {*own, *pieces_in(listing.values())}
        self._unused |= dict.fromkeys(self._in_the_store - used, time.monotonic())
        self._in_the_store &= used
        self._pieces = {key_in(each): each for each in self._in_the_store}
        self._by_sha256 = {key: file for key, file in self._by_sha256.items() if key in hashes}
        self._by_path = {name: each for name, each in self._by_path.items() if listing.get(name) == each[1]}

    def _require_no_loss(self, listing: Listing) -> None:
        """Someone may be deleting the local folder, or making room in it. Only a resume sets a checkpoint aside."""
        checkpoints = self._folder.checkpoints
        if not {MANIFEST, "hparams.json"} <= listing.keys():
            raise Incomplete("its manifest or its config")
        if self.step is not None and (newest_step(listing) or 0) < self.step:
            name = checkpoints.at(self.step).path.name
            if not any(checkpoints.path.glob(f"damaged-{name}-*")):
                raise Incomplete(f"the checkpoint of step {self.step}")


def newest_step(listing: Listing) -> int | None:
    places = (name.split("/")[1] for name in listing if name.startswith("checkpoints/") and name.endswith(INDEX))
    return max((Checkpoint.in_folder(Path(each)).step for each in places), default=None)


def _inode(checkpoint: Checkpoint) -> int:
    """Tells it from one of the same step that a resume makes."""
    try:
        return checkpoint.path.stat().st_ino
    except FileNotFoundError:
        raise Overtaken from None


def _walk(root: Path, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Links are not followed. What the run deletes meanwhile is left out."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError), os.scandir(root / prefix) as entries:
        for entry in entries:
            if _is_uploaded(name := prefix + entry.name):
                with suppress(FileNotFoundError):
                    yield name, (status := entry.stat(follow_symlinks=False))
                    if stat.S_ISDIR(status.st_mode) and name != "checkpoints":
                        yield from _walk(root, f"{name}/")


def _is_uploaded(name: str) -> bool:
    """Findings are objects of their own, since readers add them."""
    is_local = name.startswith(".toolkit.") or name.endswith((".partial", "/__pycache__")) or name == "verified.jsonl"
    return name.startswith("output/") or not is_local


def _stamp(status: os.stat_result) -> _Stamp:
    return status.st_ino, status.st_size, status.st_mode, status.st_mtime_ns


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except FileExistsError:  # another checkpoint has the same file
        pass
    except OSError:  # a file system without hard links
        shutil.copyfile(source, target)
