"""The calls of Linux and its C library that Python does not offer. One that fails or is missing raises OSError."""

import contextlib
import ctypes
import errno
import mmap
import os
import struct
import tempfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from toolkit.system.interfaces import LINUX, interface

# From the headers of Linux and glibc. conda-forge builds Python for systems too old to have most of these names.
MADV_FREE, MADV_HUGEPAGE, MADV_WIPEONFORK = 8, 14, 18
M_MMAP_THRESHOLD, M_MMAP_MAX = -3, -4
MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MFD_CLOEXEC, _PR_SET_NO_NEW_PRIVS, _AT_RECURSIVE, _CAPABILITY_VERSION_3 = 1, 38, 0x8000, 0x20080522
_PR_SET_CHILD_SUBREAPER = 36
# Calls as recent as these have one number on every architecture.
_MOUNT_SETATTR, _LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 442, 444, 445, 446
# Writing, removing and making files; from version 2 also moving them, and from version 3 cutting them short.
_LANDLOCK_CHANGES = {1: 0x1FF2, 2: 0x3FF2, 3: 0x7FF2}
# For each processor: its id in a seccomp filter, and the number of the seccomp call.
_SECCOMP = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
_SET_FILTER, _LOAD, _JUMP_IF_EQUAL, _RETURN, _ALLOW, _NOTIFY = 1, 0x20, 0x15, 0x06, 0x7FFF0000, 0x7FC00000
# Without the first flag, kernels before 5.16 slow all arithmetic of a filtered process with a Spectre mitigation.
_KEEP_SPECULATION, _NEW_LISTENER, _ONLY_KILL_INTERRUPTS = 4, 8, 32


@interface(LINUX, "memfd_create", "memory that processes share", "It lies in /dev/shm instead.")
def _memory_files() -> bool:
    return os.write(memory_file("probe"), b".") == 1


def memory_file(name: str) -> int:
    """A file that lives in memory, has no path, and goes when its last descriptor is closed."""
    try:
        return _call("memfd_create", name.encode(), _MFD_CLOEXEC)
    except OSError as error:
        _memory_files.do_without(error)
    with tempfile.TemporaryFile(prefix=name, dir="/dev/shm") as file:
        return os.dup(file.fileno())


@interface(LINUX, "PR_SET_CHILD_SUBREAPER", "max_restarts", "New ranks may start while the old ones still hold memory.")
def _subreapers() -> bool:
    return _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def adopt_orphans() -> None:
    """Each descendant whose parent ends becomes a child of this process, which can then wait for it."""
    try:
        _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    except OSError as error:
        _subreapers.do_without(error)


@interface(LINUX, "madvise", "keeping a checkpoint's memory at hand", "Saves are slower.")
def _advice() -> bool:
    block = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return advise(block, MADV_WIPEONFORK) and advise(block, MADV_FREE)


def advise(block: mmap.mmap, advice: int) -> bool:
    with contextlib.suppress(OSError):  # not every kernel takes every hint
        block.madvise(advice)
        return True
    return False


@interface(LINUX, "glibc's mallopt and malloc_trim", "tuning the host's memory", "Runs are slower, or take more.")
def _malloc() -> bool:
    trim_malloc()
    return tune_malloc(M_MMAP_MAX, 0)


def tune_malloc(option: int, value: int) -> bool:
    return _ask_malloc("mallopt", option, value)


def trim_malloc() -> None:
    """glibc keeps what was freed."""
    _ask_malloc("malloc_trim", 0)


def _ask_malloc(function: str, *arguments: int) -> bool:
    try:
        return bool(_call(function, *arguments))
    except OSError as error:
        _malloc.do_without(error)
        return False


@interface(LINUX, "seccomp's notifications", "recording the files that a run reads", "Python and inotify stand in.")
def _seccomp() -> bool:
    notify_of_calls([_MOUNT_SETATTR])  # a call that the probe does not go on to make
    return "Seccomp:\t2" in Path("/proc/self/status").read_text()


def notify_of_calls(calls: list[int]) -> int:
    """Each of these system calls, here and in all that this thread starts, waits for whoever reads the descriptor."""
    architecture, seccomp = _SECCOMP[os.uname().machine]
    program = [
        (_LOAD, 0, 0, 4),
        (_JUMP_IF_EQUAL, 0, len(calls) + 1, architecture),
        (_LOAD, 0, 0, 0),
        *((_JUMP_IF_EQUAL, len(calls) - index, 0, number) for index, number in enumerate(calls)),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _NOTIFY),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    described = struct.pack("HP", len(program), ctypes.addressof(code))

    def install(flags: int) -> int:
        try:
            return _call("syscall", seccomp, _SET_FILTER, flags, described)
        except OSError as error:
            if error.errno != errno.EACCES:
                raise
        _forgo_new_privileges()
        return _call("syscall", seccomp, _SET_FILTER, flags, described)

    with contextlib.suppress(OSError):  # before Linux 5.19
        return install(_KEEP_SPECULATION | _NEW_LISTENER | _ONLY_KILL_INTERRUPTS)
    return install(_KEEP_SPECULATION | _NEW_LISTENER)


@interface(LINUX, "inotify", "recording what compiled code reads, without seccomp", "Only Python's opens are seen.")
def _inotify() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        watch_folder(events := open_inotify(), folder, 0x100)
        Path(folder, "made").touch()
        return b"made" in os.read(events, 4096)


def open_inotify() -> int:
    return _call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)


def watch_folder(inotify: int, folder: str, mask: int) -> int:
    return _call("inotify_add_watch", inotify, os.fsencode(folder), mask)


@interface(LINUX, "mount namespaces", "letting a replay write to a copy of your files", "Landlock stands in.")
def _namespaces() -> bool:
    leave_shared_mounts()
    set_read_only(Path("/"), True)
    return bool(os.statvfs("/").f_flag & os.ST_RDONLY)


def leave_shared_mounts() -> None:
    """The process must have one thread."""
    user, group = os.geteuid(), os.getegid()
    # Root needs no user namespace, and in one could no longer read the files of others.
    _call("unshare", _CLONE_NEWNS | (_CLONE_NEWUSER if user else 0))
    if user:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    mount("none", Path("/"), _MS_REC | _MS_PRIVATE)


def mount(source: Path | str, target: Path, flags: int, overlay_options: str = "") -> None:
    kind = b"overlay" if overlay_options else None
    _call("mount", os.fsencode(source), bytes(target), kind, flags, overlay_options.encode())


def set_read_only(mounted: Path, on: bool, recursive: bool = True) -> None:
    change = struct.pack("4Q", on, not on, 0, 0)
    _call("syscall", _MOUNT_SETATTR, -1, bytes(mounted), _AT_RECURSIVE * recursive, change, len(change))


def drop_capabilities() -> None:
    _call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))


@interface(LINUX, "Landlock", "guarding your files in a replay without mount namespaces", "Such a replay says so.")
def _landlock() -> bool:
    folder = tempfile.gettempdir()
    deny_changes_outside([])
    try:
        os.open(folder, os.O_TMPFILE | os.O_WRONLY)
    except PermissionError:
        return True
    return False


def deny_changes_outside(folders: Iterable[str]) -> None:
    changes = _LANDLOCK_CHANGES[min(_call("syscall", _LANDLOCK_CREATE, None, 0, 1), 3)]
    rules = _call("syscall", _LANDLOCK_CREATE, struct.pack("Q", changes), 8, 0)
    for folder in folders:
        descriptor = os.open(folder, os.O_PATH)
        _call("syscall", _LANDLOCK_ADD, rules, 1, struct.pack("=Qi", changes, descriptor), 0)
        os.close(descriptor)
    _forgo_new_privileges()
    _call("syscall", _LANDLOCK_RESTRICT, rules, 0)
    os.close(rules)


def shared_library(name: str) -> Any:
    """None if it cannot be loaded."""
    with contextlib.suppress(OSError):
        return ctypes.CDLL(name)
    return None


def gpu_names() -> list[str]:
    """As the NVIDIA driver shows them to this process. Asking torch would take seconds."""
    driver, count = shared_library("libcuda.so.1"), ctypes.c_int()
    if not driver or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    names = []
    for index in range(count.value):
        device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        names.append(name.value.decode())
    return names


def gpu_driver_has_started() -> bool:
    """Until a process has called `cuInit`, the driver answers its calls with an error."""
    driver = shared_library("libcuda.so.1")
    return bool(driver) and not driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))


def driver_cuda_version() -> tuple[int, int] | None:
    driver, version = shared_library("libcuda.so.1"), ctypes.c_int()
    if not driver or driver.cuDriverGetVersion(ctypes.byref(version)) or not version.value:
        return None
    return version.value // 1000, version.value % 1000 // 10


def _forgo_new_privileges() -> None:
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def _call(name: str, *arguments: int | bytes | None) -> int:
    if not (function := getattr(_libc(), name, None)):
        raise OSError(errno.ENOSYS, f"The C library has no {name}")
    result: int = function(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
