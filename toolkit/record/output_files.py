"""What `run.output_dir` held at a checkpoint. The checkpoint lists each file by its size and hash, but has no copy."""

import hashlib
import json
import math
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from shutil import copyfile, copystat

from toolkit.record.checkpoints import OUTPUT_FILES, Checkpoint
from toolkit.record.files import sha256_of
from toolkit.record.provenance.places import stamp_of

# Up to this many new bytes are hashed before the next step can change them. Larger files are hashed while it runs.
_HASHED_AT_ONCE = 32 * 2**20
# File times may be this coarse, so a file that is younger could change without a sign.
_SETTLED_NS = 2 * 10**9

# Size, inode, and the times of the last write and change.
Stamp = list[int]


@dataclass(frozen=True)
class Lost:
    """What could not be made as it was. Only what still exists can be named."""

    changed: list[str]
    deleted: int


@dataclass
class OutputFiles:
    """Each is known by a hash of its path: a checkpoint is shared without the outputs, whose names may be private."""

    # The size and the SHA-256. The latter is None if the file changed before it had been read.
    files: dict[str, tuple[int, str | None]] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    # Where each link leads.
    links: dict[str, str] = field(default_factory=dict)
    # While a file's stamp stands, the next list takes its hash from this one. Nothing else depends on these.
    stamps: dict[str, Stamp] = field(default_factory=dict)

    @classmethod
    def at(cls, checkpoint: Checkpoint) -> "OutputFiles | None":
        """None if it has no sound list. Before format 3, checkpoints had none."""
        with suppress(OSError, LookupError):
            content = checkpoint.file(OUTPUT_FILES).read_bytes()
            if hashlib.sha256(content).hexdigest() == checkpoint.index["files"][OUTPUT_FILES]:
                return cls(**json.loads(content))
        return None

    def has(self, name: str) -> bool:
        return _key(name) in self.files

    def copy(self, sources: Sequence[Path], target: Path) -> Lost:
        """Make them in `target` from what lies in any of `sources` now."""
        names = {_key(name): name for source in sources for name, _ in _walk(source)} | {_key("."): "."}
        for key in names.keys() & self.folders:
            (target / names[key]).mkdir(parents=True, exist_ok=True)
        changed = [
            name
            for key, name in names.items()
            if key in self.files
            and not any(_copy_beginning(source / name, target / name, *self.files[key]) for source in sources)
        ]
        changed += [
            name
            for key, name in names.items()
            if key in self.links and not _link(target, name, names.get(self.links[key]))
        ]
        return Lost(sorted(changed), len({*self.files, *self.links} - names.keys()))


def begin_listing(root: Path, earlier: OutputFiles | None) -> Callable[[], OutputFiles]:
    """Call this between two steps. What it returns finishes the list, in any thread."""
    listed, began = OutputFiles(), time.time_ns()
    unread: list[tuple[Stamp, str]] = []
    for name, status in _walk(root):
        key, stamp = _key(name), list(stamp_of(status))
        if stat.S_ISDIR(status.st_mode):
            listed.folders.append(key)
        elif stat.S_ISLNK(status.st_mode):
            listed.links[key] = _key(os.path.relpath(os.path.realpath(root / name), os.path.realpath(root)))
        elif earlier and earlier.stamps.get(key) == stamp:
            listed.files[key], listed.stamps[key] = earlier.files[key], stamp
        elif stat.S_ISREG(status.st_mode):
            unread.append((stamp, name))
    unread.sort(reverse=True)

    def read(most_bytes: float = math.inf) -> OutputFiles:
        while unread and (most_bytes := most_bytes - unread[-1][0][0]) >= 0:
            stamp, name = unread.pop()
            listed.files[_key(name)] = stamp[0], (sha256 := _hash(root / name, stamp))
            if sha256 and stamp[-1] < began - _SETTLED_NS:
                listed.stamps[_key(name)] = stamp
        return listed

    read(_HASHED_AT_ONCE)
    return read


def _walk(root: Path, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Links are not followed. What another process deletes meanwhile is left out."""
    with suppress(OSError), os.scandir(root / prefix) as entries:
        for entry in entries:
            with suppress(OSError):
                yield prefix + entry.name, (status := entry.stat(follow_symlinks=False))
                if stat.S_ISDIR(status.st_mode):
                    yield from _walk(root, f"{prefix}{entry.name}/")


def _key(name: str) -> str:
    return hashlib.blake2b(os.fsencode(name), digest_size=12).hexdigest()


def _hash(path: Path, stamp: Stamp) -> str | None:
    with suppress(OSError):
        sha256 = sha256_of(path)
        if list(stamp_of(path.lstat())) == stamp:
            return sha256
    return None


def _copy_beginning(source: Path, target: Path, size: int, sha256: str | None) -> bool:
    """A file that was only appended to still begins with what it held. The copy is checked, as the run may be live."""
    if sha256 is None or not source.is_file() or not os.access(source, os.R_OK):
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        copyfile(source, target)
        os.truncate(target, min(size, target.stat().st_size))
        if sha256_of(target) == sha256:
            with suppress(OSError):  # a file system may have no modes
                copystat(source, target)
                target.chmod(target.stat().st_mode | stat.S_IWUSR)  # the source may be a read-only copy
            return True
    target.unlink(missing_ok=True)
    return False


def _link(root: Path, name: str, leads_to: str | None) -> bool:
    """Never through another link, where it could lead out of `root`: the list may be someone else's."""
    place = root / name
    if leads_to is None or os.path.lexists(place) or os.path.realpath(place) != str(root.resolve() / name):
        return False
    place.parent.mkdir(parents=True, exist_ok=True)
    place.symlink_to(os.path.relpath(root / leads_to, place.parent))
    return True
