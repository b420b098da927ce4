"""Machines without a shared file system. Each has a folder of its own for a stored run, and the ranks carry files.

Rank 0's folder is the run. It hands the others what they read, and takes in what they write.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from toolkit.parallel.joining import machine_name
from toolkit.parallel.world import World
from toolkit.protocol.events import Events
from toolkit.protocol.job import COLLECTIVE_TIMEOUT, TRAIN, Job
from toolkit.record.files import sync

_BYTES_AT_ONCE = 32 * 2**20
# What a rank other than the first may read of the record.
_RECORD = ("manifest.json", "hparams.json", "data.json", "source.json", "source", "cfgs", "provenance")
# A file's name, an offset, and the bytes from there. A folder has None.
_Part = tuple[str, int, bytes | None]
# In place of an offset.
_DELETED = -1


class Disks:
    """All ranks call each method together. If all see rank 0's folder, none has anything to do."""

    def __init__(self, job: Job, world: World, events: Events) -> None:
        self._job, self._world, self._events = job, world, events
        disks: list[object] = [None]
        if job.url and job.store:
            status = Path(job.run_dir).stat()
            disks = world.gather(
                "the ranks' meeting", job.has_own_folder and (machine_name(), status.st_dev, status.st_ino)
            )
        # The ranks that do not see rank 0's folder, and the first one for each folder of theirs.
        self.apart = [rank for rank, disk in enumerate(disks) if disk]
        self._keepers = [rank for rank in self.apart if disks.index(disks[rank]) == rank]
        self._group: Any = self.apart and dist.new_group([0, *self._keepers], COLLECTIVE_TIMEOUT, "gloo")
        self._record, self._outputs = _Folder(Path(job.run_dir)), _Folder(Path(job.output_dir))
        self._reported: set[str] = set()

    def begin(self) -> None:
        job = self._job
        if self.apart:
            weights = [os.path.relpath(each, job.run_dir) for each in (job.checkpoint, job.initial_weights) if each]
            self._hand_out(self._record, [*_RECORD, *weights, *["output"] * (job.mode != TRAIN)])
            self._hand_out(self._outputs, ["."])

    def collect(self) -> None:
        """The files that the other machines have written, unless rank 0's has changed the same ones."""
        if not self.apart:
            return
        with self._exchanging():
            for keeper in self._keepers:
                for folder, name in ((self._record, "provenance"), (self._outputs, ".")):
                    if self._world.rank == 0:
                        folder.take(received(keeper, self._group), keeper)
                    elif self._world.rank == keeper:
                        send(folder.changes([name]), self._group)
        for name in sorted(self._outputs.in_conflict - self._reported):
            self._events.notice(
                f"Several machines wrote {name} in run.output_dir, and only the first one's version is kept. Give each "
                "rank a file of its own."
            )
        self._reported |= self._outputs.in_conflict

    def level(self) -> None:
        """Give each machine the same `run.output_dir`."""
        if self.apart:
            self.collect()
            self._hand_out(self._outputs, ["."])

    def own_copy(self, checkpoint: Path) -> Path:
        """Of one that is named by its path in rank 0's folder."""
        if not self.apart:
            return checkpoint
        self._hand_out(self._record, [name := f"checkpoints/{checkpoint.name}"])
        return self._record.root / name

    @contextmanager
    def in_turn(self, call: str) -> Iterator[None]:
        """Rank 0 runs the block first. Then one rank of each other disk does, which may have a cache to fill too."""
        rank, turns = self._world.rank, 3 if self.apart else 2
        own = 0 if rank == 0 else 1 if rank in self._keepers else turns - 1
        for turn in range(turns):
            if turn:
                self._world.gather(call, None)
            if turn == 1:
                self.level()
            if turn == own:
                yield

    def _hand_out(self, folder: "_Folder", names: list[str]) -> None:
        def broadcast(parcel: list[_Part] | None) -> list[_Part] | None:
            dist.broadcast_object_list(box := [parcel], 0, self._group)
            return box[0]

        with self._exchanging():
            if self._world.rank == 0:
                for parcel in _parcels(folder.changes(names)):
                    broadcast(parcel)
                broadcast(None)
            elif self._world.rank in self._keepers:
                folder.take(_parts(lambda: broadcast(None)), sender=0)

    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        """No rank writes a file meanwhile."""
        self._world.gather("an exchange of files", None)
        with self._events.patient():
            yield
        self._world.gather("the end of an exchange of files", None)


class _Folder:
    """One end of an exchange. It knows each file as it was when it last came or went."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._exchanged: dict[str, tuple[int, ...] | None] = {}
        # At rank 0, what is still to be passed on, with the rank that sent it.
        self._from_elsewhere: dict[str, int] = {}
        self.in_conflict: set[str] = set()

    def changes(self, names: list[str]) -> Iterator[_Part]:
        """What another machine has sent is passed on too. A link goes as the file that it leads to."""
        for name in sorted(self._exchanged, reverse=True):  # a folder after its files
            is_news = self._exchanged[name] is not None or name in self._from_elsewhere
            if is_news and any(map(Path(name).is_relative_to, names)) and _stamp(self.root / name) is None:
                self._exchanged[name] = None
                self._from_elsewhere.pop(name, None)
                yield name, _DELETED, None
        for path in (each for name in names for each in (self.root / name, *sorted((self.root / name).rglob("*")))):
            name, stamp = os.path.relpath(path, self.root), _stamp(path)
            if stamp != self._exchanged.get(name) or name in self._from_elsewhere:
                self._exchanged[name] = stamp
                self._from_elsewhere.pop(name, None)
                with suppress(FileNotFoundError):
                    yield from parts_of(path, name) if path.is_file() else [(name, 0, None)] * path.is_dir()

    def take(self, parts: Iterable[_Part], sender: int) -> None:
        """Rank 0's version of a file wins, and then the first that another machine sent."""
        is_wanted = True
        for name, offset, content in parts:
            path = self.root / name
            if offset in (0, _DELETED):
                stamp, writer = _stamp(path), self._from_elsewhere.get(name, sender)
                is_wanted = sender == 0 or stamp is None or (stamp, writer) == (self._exchanged.get(name), sender)
            if is_wanted:
                write_part(path, offset, content)
                self._exchanged[name] = _stamp(path)
                self._from_elsewhere |= {name: sender} if sender else {}
            elif content is not None and not _holds(path, offset, content):
                self.in_conflict.add(name)


def send_files(folder: Path, names: Iterable[str], group: Any) -> None:
    """To rank 0, which calls `receive_files`."""
    send((part for name in names for part in parts_of(folder / name, name)), group)


def receive_files(folder: Path, ranks: list[int], group: Any) -> None:
    """All is received even if the disk is full, since the senders wait."""
    parts, written = (part for rank in ranks for part in received(rank, group)), set()
    try:
        for name, offset, content in parts:
            write_part(folder / name, offset, content)
            written.add(folder / name)
    finally:
        for _ in parts:
            pass
    for path in written:
        sync(path)


def send(parts: Iterable[_Part], group: Any) -> None:
    for parcel in _parcels(parts):
        dist.send_object_list([parcel], 0, group)
    dist.send_object_list([None], 0, group)


def received(rank: int, group: Any) -> Iterator[_Part]:
    def receive() -> list[_Part] | None:
        dist.recv_object_list(box := [None], rank, group)
        return box[0]

    return _parts(receive)


def parts_of(path: Path, name: str) -> Iterator[_Part]:
    with path.open("rb") as file:
        for offset in range(0, os.fstat(file.fileno()).st_size or 1, _BYTES_AT_ONCE):
            yield name, offset, file.read(_BYTES_AT_ONCE)


def write_part(path: Path, offset: int, content: bytes | None) -> None:
    if offset == _DELETED:
        with suppress(OSError):  # a folder in which this machine has files of its own stays
            path.rmdir() if path.is_dir() else path.unlink()
        return
    (path if content is None else path.parent).mkdir(parents=True, exist_ok=True)
    if content is not None:
        with path.open("ab" if offset else "wb") as file:
            file.write(content)


def _holds(path: Path, offset: int, content: bytes) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return os.pread(file.fileno(), len(content), offset) == content
    return False


def _parcels(parts: Iterable[_Part]) -> Iterator[list[_Part]]:
    """Small files travel together."""
    parcel, size = [], 0
    for part in parts:
        parcel.append(part)
        if (size := size + len(part[2] or b"")) >= _BYTES_AT_ONCE:
            yield parcel
            parcel, size = [], 0
    if parcel:
        yield parcel


def _parts(receive: Callable[[], list[_Part] | None]) -> Iterator[_Part]:
    while parcel := receive():
        yield from parcel


def _stamp(path: Path) -> tuple[int, ...] | None:
    """Empty for a folder."""
    with suppress(OSError):
        status = path.stat()
        return () if path.is_dir() else (status.st_ino, status.st_size, status.st_mtime_ns)
    return None
