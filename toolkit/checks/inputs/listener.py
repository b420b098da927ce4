"""The process that the kernel tells of each file that a rank, its workers or its child programs open.

The call waits while it is logged, and then goes on unchanged. See seccomp_unotify(2).
"""

# Paths are plain text here, since a million of them may pass.
# ruff: noqa: PTH110, PTH115, PTH119, PTH123

import contextlib
import fcntl
import json
import os
import select
import socket
import struct
import sys
import threading
import traceback
from functools import lru_cache

from toolkit.checks.inputs.log import OpenLog
from toolkit.record.provenance.places import Places, normal

# For each processor, the calls to be told of.
# A call goes by the name of the one that it is like: link is a rename, and rmdir an unlink.
SYSCALLS = {
    "x86_64": (
        {257: "openat", 2: "open", 85: "creat", 437: "openat2", 18: "pwrite", 87: "unlink", 263: "unlinkat"}
        | {82: "rename", 264: "renameat", 316: "renameat", 86: "rename", 265: "renameat"}
        | {84: "unlink", 83: "mkdir", 258: "mkdirat"}
    ),
    "aarch64": (
        {56: "openat", 437: "openat2", 68: "pwrite", 35: "unlinkat", 34: "mkdirat"}
        | {38: "renameat", 276: "renameat", 37: "renameat"}
    ),
}
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_NOTICE, _ANSWER = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_CONTINUE = _WAKE_ON_THIS_CORE = 1
_WORKING_FOLDER = -100
# More than one, so that a slow file system keeps only its own caller waiting.
_THREADS = 4
_GRACE_MILLISECONDS = 5000


def main() -> None:
    if os.fork():  # so that an experiment which waits for all its children, or ends them, does not meet this one
        os._exit(0)
    plan = json.loads(sys.argv[1])
    rank = socket.socket(fileno=plan["socket"])
    descriptors = socket.recv_fds(rank, 1, 2)[1]
    if not descriptors:
        return
    notices, rank_memory = descriptors
    with contextlib.suppress(OSError):  # Linux 6.6 and later
        fcntl.ioctl(notices, _SET_FLAGS, _WAKE_ON_THIS_CORE)
    log = OpenLog(Places(plan["rules"]), plan["project"], *plan["log"])
    listener = _Listener(notices, log, _Memories(rank, plan["rank"], rank_memory))
    for _ in range(_THREADS):
        threading.Thread(target=listener.serve, daemon=True).start()
    _wait_for_hang_up(rank.fileno(), None)
    os.closerange(1, 3)
    # Helpers such as multiprocessing's clean up after the rank. The launcher ends them, and this process, soon.
    _wait_for_hang_up(notices, _GRACE_MILLISECONDS)
    os._exit(0)


def _wait_for_hang_up(descriptor: int, milliseconds: int | None) -> None:
    waiting = select.poll()
    waiting.register(descriptor, select.POLLHUP)
    waiting.poll(milliseconds)


class _Memories:
    """Opens a caller's memory, where the path is. Ubuntu lets only a process's ancestors do so: then the rank does."""

    def __init__(self, rank: socket.socket, rank_id: int, rank_memory: int) -> None:
        self._rank, self._rank_id, self._rank_memory = rank, rank_id, rank_memory
        self._borrowed: dict[tuple[int, bytes], int | None] = {}
        self._lock = threading.Lock()
        rank.settimeout(5)  # native code in the rank may be waiting for the caller, and keep Python from answering

    def open(self, thread: int) -> int:
        with contextlib.suppress(PermissionError):
            return open_memory(thread)
        if os.path.exists(f"/proc/{self._rank_id}/task/{thread}"):
            return os.dup(self._rank_memory)
        with open(f"/proc/{thread}/auxv", "rb", buffering=0) as start_values:
            key = thread, start_values.read()  # differs after an exec, which replaces the memory
        with self._lock:
            if key not in self._borrowed:
                if len(self._borrowed) > 256 and (oldest := self._borrowed.pop(next(iter(self._borrowed)))):
                    os.close(oldest)
                self._borrowed[key] = self._borrow(thread)
            if (memory := self._borrowed[key]) is None:
                raise PermissionError
            return os.dup(memory)

    def _borrow(self, thread: int) -> int | None:
        with contextlib.suppress(TimeoutError):
            self._rank.send(request := str(thread).encode())
            while (answer := socket.recv_fds(self._rank, 32, 1))[0]:
                if answer[0] == request:
                    return answer[1][0] if answer[1] else None
        return None


def open_memory(thread: int) -> int:
    return os.open(f"/proc/{thread}/mem", os.O_RDONLY)


class _Listener:
    def __init__(self, notices: int, log: OpenLog, memories: _Memories) -> None:
        self._notices, self._log, self._memories = notices, log, memories
        self._calls = SYSCALLS[os.uname().machine]
        self._program = lru_cache(256)(self._note_program)

    def serve(self) -> None:
        try:
            while True:
                notice = bytearray(_NOTICE.size)
                # Either call fails if a signal has taken the caller away, and it then calls again.
                with contextlib.suppress(FileNotFoundError, InterruptedError):
                    fcntl.ioctl(self._notices, _RECEIVE, notice)
                    ticket, thread, _, number, _, _, *arguments = _NOTICE.unpack(notice)
                    with contextlib.suppress(OSError, OverflowError):  # a bad address, or a caller that is gone
                        self._note(thread, self._calls[number], arguments)
                    fcntl.ioctl(self._notices, _SEND, bytearray(_ANSWER.pack(ticket, 0, 0, _CONTINUE)))
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def _note(self, thread: int, call: str, arguments: list[int]) -> None:
        if not self._program(os.readlink(f"/proc/{thread}/exe"), thread):
            return
        if call == "pwrite":
            self._log.wrote(os.readlink(f"/proc/{thread}/fd/{arguments[0] & 0x7FFFFFFF}"))
            return
        if call == "rename":
            arguments = [_WORKING_FOLDER, arguments[0], _WORKING_FOLDER, arguments[1]]
        elif call in ("open", "creat", "unlink", "mkdir"):
            arguments = [_WORKING_FOLDER, arguments[0], os.O_CREAT | os.O_WRONLY if call == "creat" else arguments[1]]
        memory = self._memories.open(thread)
        try:
            path = _path(thread, memory, *arguments[:2])
            if call.startswith("rename"):
                self._log.moved(path, _path(thread, memory, *arguments[2:4]))
            elif call.startswith("unlink"):
                self._log.removed(path)
            elif call.startswith("mkdir"):
                self._log.made_folder(path)
            else:
                flags = int.from_bytes(os.pread(memory, 8, arguments[2]), "little") if call == "openat2" else None
                self._log.opened(path, arguments[2] if flags is None else flags, thread)
        finally:
            os.close(memory)

    def _note_program(self, program: str, thread: int) -> bool:
        """Whether what it opens counts. Git reads a whole project, only to say which commit that is."""
        if self._log.places.is_in_project(program):
            self._log.opened(program, os.O_RDONLY, thread)
        return os.path.basename(program) != "git"


def _path(thread: int, memory: int, folder: int, address: int) -> str:
    text = os.pread(memory, 256, address)
    path = os.fsdecode((text if b"\0" in text else os.pread(memory, 4096, address)).partition(b"\0")[0])
    if not path.startswith("/"):
        base = "cwd" if folder & 0x80000000 else f"fd/{folder & 0x7FFFFFFF}"
        path = f"{os.readlink(f'/proc/{thread}/{base}')}/{path}"
    return normal(path)
