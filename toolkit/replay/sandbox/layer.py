"""Fill a sandbox's layer with the recorded source, and with copies of the files that a replay may change.

A replay writes what its original wrote, and those files have changed since the original began.
"""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from pathlib import Path

from toolkit.record.folder import is_run_folder
from toolkit.record.provenance.data import DataHashes
from toolkit.record.provenance.places import stamp_of
from toolkit.replay.sandbox.confinement import OVERLAY
from toolkit.replay.sandbox.paths import KnownPaths
from toolkit.replay.sandbox.reach import Listing, listings
from toolkit.replay.sandbox.root import SandboxRoot, Subject, physical, restore

_MEGABYTE = 2**20
# Older files are copied too while that is cheap. Each counts for a little more than it holds.
_CHEAP, _PER_FILE = 64 * _MEGABYTE, 2**15
# What is larger in a cache was downloaded, and is never edited.
_LARGEST_CACHED = 16 * _MEGABYTE
# An overlay copies a file by itself when it is written. Ours are there so that its folder can be renamed.
_MOST_FOR_OVERLAY = 1024 * _MEGABYTE
# The kernel guards what the search does not reach.
_MOST_FOLDERS, _MOST_FOLDERS_FOR_OVERLAY = 20_000, 1_000
# A file server has a clock of its own.
_CLOCK_SKEW_SECONDS = 300


def fill_layer(layer: SandboxRoot, subject: Subject, paths: KnownPaths) -> None:
    _Filler(layer, subject).fill(paths)


def _copy_file(real: Path, own: Path) -> None:
    """Leaves out what only looks like a file and has no bytes to read, such as a mounted namespace in /run/netns."""
    try:
        shutil.copy2(real, own)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        own.unlink(missing_ok=True)


class _Filler:
    def __init__(self, layer: SandboxRoot, subject: Subject) -> None:
        self._layer, self._method, self._subject = layer, subject.method, subject
        self._began = datetime.fromisoformat(subject.original.read_manifest().created).timestamp()
        self._room = shutil.disk_usage(layer.root.parents[1]).free // 2
        self._cheap, self._for_overlay = _CHEAP, _MOST_FOR_OVERLAY
        self._only_read = DataHashes(subject.original, subject.original.read_config(), subject.project).only_read()

    def fill(self, paths: KnownPaths) -> None:
        layer, subject, is_overlay = self._layer, self._subject, self._method == OVERLAY
        for real, content in subject.sources():
            restore(layer.of(real.resolve()), content)
        for real, copy in subject.overwritten.items():
            layer.of(real).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(copy, layer.of(real))
        places = [subject.project, *paths.named, *(paths.fixed if is_overlay else [])]
        # Also for an overlay, which cannot make its own copy of a folder that another user owns.
        for path in (*places, *paths.caches, *subject.absent, Path.home(), Path(tempfile.gettempdir())):
            self._make_way_to(path)
        for _, listing in self._listings(places):
            self._copy_some(listing)
        for _, listing in self._listings([] if is_overlay else paths.caches):
            for real, info in listing.items():
                if stat.S_ISDIR(info.st_mode) or (self._is_new(info) and info.st_size < _LARGEST_CACHED):
                    self._copy(real, info)
        if is_overlay:
            self._mark_for_overlay()
        else:
            layer.link_the_rest(subject.absent)

    def _listings(self, places: list[Path]) -> Iterator[tuple[Path, Listing]]:
        most = _MOST_FOLDERS_FOR_OVERLAY if self._method == OVERLAY else _MOST_FOLDERS
        return islice(listings(self._subject.project, places, self._is_searched), most)

    def _is_searched(self, folder: Path) -> bool:
        original = self._subject.original
        is_ours = folder in (original.checkpoints.path, original.source, self._layer.root.parents[1])
        return not is_ours and (folder == original.path or not is_run_folder(folder))

    def _is_new(self, info: os.stat_result) -> bool:
        return info.st_ctime > self._began - _CLOCK_SKEW_SECONDS and stamp_of(info) not in self._only_read

    def _make_way_to(self, path: Path) -> None:
        """Give the layer each folder and link on the way, so that the path leads into the layer."""
        for part in reversed([path, *path.parents]):
            with contextlib.suppress(OSError):
                info = (real := physical(part)).lstat()
                if stat.S_ISDIR(info.st_mode) or stat.S_ISLNK(info.st_mode):
                    self._copy(real, info)

    def _copy_some(self, listing: Listing) -> None:
        cost = sum(info.st_size + _PER_FILE for info in listing.values())
        if is_cheap := cost <= self._cheap:
            self._cheap -= cost
        for real, info in listing.items():
            # A link to a folder is the way to whatever is new in there.
            if is_cheap or self._is_new(info) or (stat.S_ISLNK(info.st_mode) and os.path.isdir(real)):  # noqa: PTH112
                self._copy(real, info)

    def _copy(self, real: Path, info: os.stat_result) -> None:
        own = self._layer.of(real)
        if os.path.lexists(own) or not self._subject.absent.isdisjoint([real, *real.parents]):
            return
        # It may be gone, or another user's, or a recorded file may stand where its folder is now.
        with contextlib.suppress(FileNotFoundError, PermissionError, FileExistsError, NotADirectoryError):
            own.parent.mkdir(parents=True, exist_ok=True)
            if stat.S_ISDIR(info.st_mode):
                own.mkdir(exist_ok=True)
            elif stat.S_ISLNK(info.st_mode):
                target = Path(os.path.realpath(real))
                own.symlink_to(real.readlink() if self._method == OVERLAY else self._layer.of(target))
                self._make_way_to(target.parent)
            elif stat.S_ISREG(info.st_mode) and self._takes(real, info):
                _copy_file(real, own)

    def _takes(self, real: Path, info: os.stat_result) -> bool:
        # In a user namespace, an overlay cannot copy a file of another group.
        if self._method == OVERLAY and not (os.geteuid() and info.st_gid != os.getegid() and os.access(real, os.W_OK)):
            if info.st_size > self._for_overlay:
                return False
            self._for_overlay -= info.st_size
        if info.st_size <= self._room:
            self._room -= info.st_size
            return True
        return False

    def _mark_for_overlay(self) -> None:
        layer, whole = self._layer, set[Path]()
        for real in self._subject.absent:
            if os.path.lexists(real) and layer.of(real).parent.is_dir() and not os.path.lexists(layer.of(real)):
                os.mknod(layer.of(real), stat.S_IFCHR, 0)  # an overlay's mark for a deleted file
        # An overlay renames only the folders that are marked as needing nothing from below.
        for folder in layer.folders():
            with contextlib.suppress(OSError):
                own = {each.name: each.is_dir(follow_symlinks=False) for each in os.scandir(layer.of(folder))}
                if all(real.name in own and (real in whole or not own[real.name]) for real in folder.iterdir()):
                    os.setxattr(layer.of(folder), "user.overlay.origin", b"")  # or its listing would show the marks
                    os.setxattr(layer.of(folder), "user.overlay.opaque", b"y")
                    whole.add(folder)
