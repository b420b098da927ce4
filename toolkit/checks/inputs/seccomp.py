"""Have the kernel report this thread's opens, and those of all that it starts, to a listener process."""

import contextlib
import ctypes
import errno
import fcntl
import json
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

from toolkit.checks.inputs.listener import SYSCALLS, open_memory
from toolkit.checks.inputs.log import OpenLog
from toolkit.record.provenance.source_files import TOOLKIT

SWITCH = "TOOLKIT_SECCOMP"
LISTENER = "from toolkit.checks.inputs.listener import main; main()"
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_SET_FILTER, NO_NEW_PRIVILEGES = 1, 38
# Without the first flag, kernels before 5.16 slow all arithmetic of a filtered process with a Spectre mitigation.
_KEEP_SPECULATION, _NEW_LISTENER, _ONLY_KILL_INTERRUPTS = 4, 8, 32


class Filter(ctypes.Structure):
    """A program of the kernel's packet filter, as seccomp takes it."""

    _fields_ = (("length", ctypes.c_ushort), ("code", ctypes.c_char_p))

    @classmethod
    def of(cls, program: list[tuple[int, int, int, int]]) -> "Filter":
        return cls(len(program), b"".join(struct.pack("HBBI", *each) for each in program))


def report_opens(log: OpenLog) -> str | None:
    """Returns why it cannot be done here, if so."""
    if obstacle := _obstacle():
        return obstacle
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    lifeline, listeners_end = os.pipe()
    plan = {"socket": theirs.fileno(), "rank": os.getpid(), "log": log.descriptors}
    plan |= {"project": log.project, "rules": log.places.rules}
    # The listener inherits the mask, and so outlasts a stop signal that a scheduler sends to every process.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        code = f"import sys; sys.path.append({str(TOOLKIT.parent)!r}); {LISTENER}"
        command = [sys.executable, "-I", "-S", "-c", code, json.dumps(plan)]
        passed = [theirs.fileno(), listeners_end, *log.descriptors]
        subprocess.run(command, stdin=subprocess.DEVNULL, pass_fds=passed, cwd="/", check=True)
        memory = open_memory(os.getpid())
        threading.Thread(target=_lend_memories, args=[ours], name="toolkit-inputs-lender", daemon=True).start()
        notices = _install_filter()
    except (OSError, subprocess.CalledProcessError) as error:
        ours.shutdown(socket.SHUT_RDWR)
        os.close(lifeline)
        return f"seccomp: {getattr(error, 'strerror', 'its listener did not start')}"
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
        os.close(listeners_end)
    # If the listener dies, the kernel kills the rank. Until then `notices` stays open, so that no open fails.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    socket.send_fds(ours, [b"."], [notices, memory])
    os.close(memory)
    return None


def _obstacle() -> str | None:
    system, yama = os.uname(), Path("/proc/sys/kernel/yama/ptrace_scope")
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH}=0"
    if system.machine not in SYSCALLS or [int(part) for part in re.findall(r"\d+", system.release)[:2]] < [5, 5]:
        return f"Linux {system.release} on {system.machine}"
    return "kernel.yama.ptrace_scope is above 1" if yama.exists() and int(yama.read_text()) > 1 else None


def _install_filter() -> int:
    architecture, seccomp, calls = SYSCALLS[os.uname().machine]
    program = [
        (LOAD, 0, 0, 4),
        (JUMP_IF_EQUAL, 0, len(calls) + 1, architecture),
        (LOAD, 0, 0, 0),
        *((JUMP_IF_EQUAL, len(calls) - index, 0, number) for index, number in enumerate(calls)),
        (RETURN, 0, 0, ALLOW),
        (RETURN, 0, 0, _NOTIFY),
    ]
    described = Filter.of(program)
    libc, flags = ctypes.CDLL(None, use_errno=True), _KEEP_SPECULATION | _NEW_LISTENER
    for wanted in (flags | _ONLY_KILL_INTERRUPTS, flags):  # the first needs Linux 5.19
        arguments = (*map(ctypes.c_long, (seccomp, _SET_FILTER, wanted)), ctypes.byref(described))
        notices: int = libc.syscall(*arguments)
        if notices < 0 and ctypes.get_errno() == errno.EACCES:
            libc.prctl(NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
            notices = libc.syscall(*arguments)
        if notices >= 0:
            return notices
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _lend_memories(listener: socket.socket) -> None:
    """Started before the filter, so that its own opens do not wait for the listener that waits for it."""
    with contextlib.suppress(OSError):
        while request := listener.recv(32):
            try:
                memory = open_memory(int(request))
            except OSError:
                listener.send(request)
            else:
                socket.send_fds(listener, [request], [memory])
                os.close(memory)
