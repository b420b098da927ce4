"""Have the kernel keep this process, and all that it starts, from changing the user's files.

Run as `python confinement.py METHOD LAYER PROJECT`, it exits with 0 if that method works here.
"""

import contextlib
import ctypes
import os
import re
import stat
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

OVERLAY, LANDLOCK, UNPROTECTED = "overlay", "landlock", "unprotected"

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
# Calls as recent as these have one number on every architecture.
_MOUNT_SETATTR, _LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 442, 444, 445, 446
# Writing, removing and making files; from version 2 also moving them, and from version 3 cutting them short.
_LANDLOCK_CHANGES = {1: 0x1FF2, 2: 0x3FF2, 3: 0x7FF2}
_libc = ctypes.CDLL(None, use_errno=True)


def enter(method: str, layer: str, project: str, writable: list[str]) -> None:
    """The process must still have one thread."""
    from toolkit.replay.sandbox import trackers  # only here, since the trial of a method runs without toolkit

    _guard_files(method, layer, project, writable)
    trackers.switch_off()


def _guard_files(method: str, layer: str, project: str, writable: list[str]) -> None:
    if method == OVERLAY:
        _enter_overlay(Path(layer), Path(project), list(map(Path, writable)))
    elif method == LANDLOCK:
        _enter_landlock([layer, *writable])


def _enter_overlay(layer: Path, project: Path, writable: list[Path]) -> None:
    """Every path stays as it was, but `layer` is laid over the root and takes all changes outside `writable`."""
    _leave_shared_mounts()
    mounts = {Path(_unescape(line.split()[4])) for line in _lines("/proc/self/mountinfo")}
    if any(project in mount.parents for mount in mounts):
        raise OSError(f"A file system is mounted within {project}")
    with contextlib.ExitStack() as stack:
        _set_read_only(Path("/"), True)
        for name in ("/dev", "/dev/shm", "/dev/mqueue", "/proc"):
            with contextlib.suppress(OSError):  # it is no mount, or was read-only before
                _set_read_only(Path(name), False, recursive=False)
        for folder in (layer.parent, *writable):
            _mount(folder, folder, _BIND)
            _set_read_only(folder, False)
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
                    _mount("overlay", folder, 0, options)
            except OSError:  # it stays read-only
                if project.is_relative_to(folder):
                    raise
        for path in shared:
            with contextlib.suppress(OSError):
                # NVIDIA's multi-process service speaks to its clients through such files.
                if path.is_file() and not path.name.startswith("cuda.shm"):
                    _mount(path, path, _BIND)
                    _set_read_only(path, True)
        for folder in writable:  # it may lie in a folder that the layer hides
            folder.mkdir(parents=True, exist_ok=True)
        for path, held in uncovered.items():
            with contextlib.nullcontext() if path in writable else contextlib.suppress(OSError):
                _mount(held, path, _BIND)
    os.chdir(project)
    if os.geteuid():  # the new namespace came with every capability
        _check(_libc.capset(struct.pack("Ii", 0x20080522, 0), bytes(24)))


def _enter_landlock(writable: list[str]) -> None:
    """Any change outside `writable` and the devices is denied."""
    changes = _LANDLOCK_CHANGES[min(_syscall(_LANDLOCK_CREATE, None, 0, 1), 3)]
    rules = _syscall(_LANDLOCK_CREATE, struct.pack("Q", changes), 8, 0)
    for folder in (*writable, "/dev", "/proc"):
        descriptor = os.open(folder, os.O_PATH)
        _syscall(_LANDLOCK_ADD, rules, 1, struct.pack("=Qi", changes, descriptor), 0)
        os.close(descriptor)
    _check(_libc.prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0))))  # PR_SET_NO_NEW_PRIVS, which Landlock asks for
    _syscall(_LANDLOCK_RESTRICT, rules, 0)
    os.close(rules)


def _leave_shared_mounts() -> None:
    user, group = os.geteuid(), os.getegid()
    # Root needs no user namespace, and in one could no longer read the files of others.
    _check(_libc.unshare(_NEW_MOUNTS | (_NEW_USER if user else 0)))
    if user:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    _mount("none", Path("/"), _RECURSIVE | _PRIVATE)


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
        if not any(folder in mount.parents for mount in mounts):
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


def _mount(source: Path | str, target: Path, flags: int, overlay_options: str = "") -> None:
    kind, options = b"overlay" if overlay_options else None, overlay_options.encode()
    _check(_libc.mount(os.fsencode(source), bytes(target), kind, ctypes.c_ulong(flags), options))


def _set_read_only(mount: Path, on: bool, recursive: bool = True) -> None:
    _syscall(_MOUNT_SETATTR, -1, bytes(mount), 0x8000 * recursive, struct.pack("4Q", on, not on, 0, 0), 32)


def _syscall(*arguments: int | bytes | None) -> int:
    return _check(_libc.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)))


def _check(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


if __name__ == "__main__":
    _guard_files(sys.argv[1], sys.argv[2], sys.argv[3], [])
    if sys.argv[1] == OVERLAY:  # the layer's file system must be able to hold an overlay's marks
        os.setxattr(".", "user.toolkit", b"")
