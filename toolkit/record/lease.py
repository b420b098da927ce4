"""Say who writes a run folder, in a way that reaches other machines when the kernel's locks do not.

A lease is a numbered file, and the highest number counts. Only one process can create the next one.
"""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from toolkit.record.anchor import Anchor

_PREFIX = ".toolkit.lease-"
_PROC = Path("/proc")


@dataclass(frozen=True)
class Holder:
    """All but the host is unknown for a writer that left no whole lease."""

    host: str = "an unknown machine"
    # New at each boot, and the same in all of a machine's containers.
    kernel: str = ""
    # A container has process ids of its own.
    namespace: str = ""
    pid: int = 0
    # Tells the process from a later one with its id.
    started: str | None = None
    # Tells the folder from a copy that was made while the run trained.
    folder: str = ""

    @classmethod
    def this_process(cls, folder: Path) -> "Holder":
        pid = int((_PROC / "self").readlink().name)
        namespace = str((_PROC / "self/ns/pid").readlink())
        return cls(socket.gethostname(), _kernel(), namespace, pid, _start_of(pid), Anchor(folder).identity)

    def shares_our_kernel(self) -> bool:
        return self.kernel == _kernel()

    def still_holds(self, folder: Path) -> bool | None:
        """None where only its heartbeat can tell."""
        ours = self.this_process(folder)
        if (self.kernel, self.namespace) != (ours.kernel, ours.namespace):
            return None
        if _start_of(self.pid) != self.started:
            return False
        return True if self.folder == ours.folder else None


@dataclass(frozen=True)
class Lease:
    number: int
    holder: Holder


def newest(folder: Path) -> Lease | None:
    for number in sorted(_numbers(folder), reverse=True):
        try:
            return Lease(number, Holder(**json.loads(_path(folder, number).read_bytes())))
        except FileNotFoundError:  # given back just now
            continue
        except (PermissionError, TypeError, ValueError):
            return Lease(number, Holder())
    return None


@contextmanager
def taken(folder: Path, after: Lease | None) -> Iterator[None]:
    """Raises FileExistsError if another process is first. `after` is the newest lease, whose holder is gone."""
    number = after.number + 1 if after else 1
    path = _path(folder, number)
    with path.open("xb", buffering=0) as file:
        try:
            file.write(json.dumps(asdict(Holder.this_process(folder))).encode())
            os.fsync(file.fileno())
            # A network file system's earlier listing may have been a stale one.
            others = set(_numbers(folder)) - {number}
            if any(other > number for other in others):
                raise FileExistsError
            for other in others:
                _path(folder, other).unlink(missing_ok=True)
            yield
        finally:
            with suppress(OSError):
                if os.path.samestat(path.stat(), os.fstat(file.fileno())):  # or it was lost, and the name is another's
                    path.unlink()


def _path(folder: Path, number: int) -> Path:
    return folder / f"{_PREFIX}{number}"


def _numbers(folder: Path) -> list[int]:
    endings = (path.name.removeprefix(_PREFIX) for path in folder.glob(f"{_PREFIX}*"))
    return [int(ending) for ending in endings if ending.isdecimal()]


def _kernel() -> str:
    return (_PROC / "sys/kernel/random/boot_id").read_text().strip()


def _start_of(pid: int) -> str | None:
    """In ticks since the boot. None once the process has ended."""
    try:
        state, *fields = (_PROC / str(pid) / "stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if state == b"Z" else fields[18].decode()
