"""Have the kernel keep this process, and all that it starts, from changing the user's files."""

import contextlib
import os
import re
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from toolkit.replay.sandbox import trackers
from toolkit.system.linux import (
    MS_BIND,
    deny_changes_outside,
    drop_capabilities,
    leave_shared_mounts,
    mount,
    set_read_only,
)

OVERLAY, LANDLOCK, UNPROTECTED = "overlay", "landlock", "unprotected"


def enter(method: str, layer: str, project: str, writable: list[str]) -> None:
    """The process must still have one thread."""
    _guard_files(method, layer, project, writable)
    trackers.switch_off()


def trial_command(method: str, layer: Path, project: Path) -> list[str]:
    """It exits with 0 if the method works here."""
    above_toolkit = str(Path(__file__).parents[3])
    code = f"import sys; sys.path.append({above_toolkit!r}); from {__name__} import _try; _try(*sys.argv[1:])"
    return [sys.executable, "-I", "-S", "-c", code, method, str(layer), str(project)]


def _try(method: str, layer: str, project: str) -> None:
    _guard_files(method, layer, project, [])
    if method == OVERLAY:  # the layer's file system must be able to hold an overlay's marks
        os.setxattr(".", "user.toolkit", b"")


def _guard_files(method: str, layer: str, project: str, writable: list[str]) -> None:
    if method == OVERLAY:
        _enter_overlay(Path(layer), Path(project), list(map(Path, writable)))
    elif method == LANDLOCK:
        deny_changes_outside([layer, *writable, "/dev", "/proc"])


def _enter_overlay(layer: Path, project: Path, writable: list[Path]) -> None:
    """Every path stays as it was, but `layer` is laid over the root and takes all changes outside `writable`."""
    leave_shared_mounts()
    mounts = {Path(_unescape(line.split()[4])) for line in _lines("/proc/self/mountinfo")}
    if any(project in each.parents for each in mounts):
        raise OSError(f"A file system is mounted within {project}")
    with contextlib.ExitStack() as stack:
        set_read_only(Path("/"), True)
        for name in ("/dev", "/dev/shm", "/dev/mqueue", "/proc"):
            with contextlib.suppress(OSError):  # it is no mount, or was read-only before
                set_read_only(Path(name), False, recursive=False)
        for folder in (layer.parent, *writable):
            mount(folder, folder, MS_BIND)
            set_read_only(folder, False)
        uncovered = {path: stack.enter_context(_held(path)) for path in [*_sockets(), *writable]}
        home, shared = Path(stack.enter_context(_held(layer.parent))), list(Path("/dev/shm").glob("*"))
        work = home / f"work-{os.urandom(4).hex()}"
        for number, folder in enumerate(each for top in (Path("/"), *shared) for each in _whole_trees(top, mounts)):
            upper = home / layer.name / folder.relative_to("/")
            try:
                for own in (upper, work / str(number)):
                    own.mkdir(parents=True, exist_ok=True)
                with _held(folder) as lower, _held(upper) as top:
                    options = f"lowerdir={lower},upperdir={top},workdir={work}/{number},userxattr,volatile"
                    mount("overlay", folder, 0, options)
            except OSError:  # it stays read-only
                if project.is_relative_to(folder):
                    raise
        for path in shared:
            with contextlib.suppress(OSError):
                # NVIDIA's multi-process service speaks to its clients through such files.
                if path.is_file() and not path.name.startswith("cuda.shm"):
                    mount(path, path, MS_BIND)
                    set_read_only(path, True)
        for folder in writable:  # it may lie in a folder that the layer hides
            folder.mkdir(parents=True, exist_ok=True)
        for path, held in uncovered.items():
            with contextlib.nullcontext() if path in writable else contextlib.suppress(OSError):
                mount(held, path, MS_BIND)
    os.chdir(project)
    if os.geteuid():  # the new namespace came with every capability
        drop_capabilities()


@contextlib.contextmanager
def _held(path: Path) -> Iterator[str]:
    """A name that still leads there once the path is covered, and has no comma to confuse a mount's options."""
    descriptor = os.open(path, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _whole_trees(folder: Path, mounts: set[Path]) -> Iterator[Path]:
    """The largest folders with no mount in them: an overlay would hide one, and the kernel refuses that."""
    with contextlib.suppress(OSError):
        if str(folder) in ("/dev", "/proc", "/sys") or not stat.S_ISDIR(folder.lstat().st_mode):
            return
        if not any(folder in each.parents for each in mounts):
            yield folder
            return
        for child in list(folder.iterdir()):
            yield from _whole_trees(child, mounts)


def _sockets() -> Iterator[Path]:
    """No connection passes an overlay, and the look-up of user names and the GPU's services need theirs."""
    for name in {line.split(maxsplit=7)[-1] for line in _lines("/proc/net/unix")}:
        with contextlib.suppress(OSError):
            if name.startswith("/") and Path(name).is_socket():
                yield Path(name)


def _lines(path: str) -> list[str]:
    return os.fsdecode(Path(path).read_bytes()).strip().split("\n")


def _unescape(name: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), name)
