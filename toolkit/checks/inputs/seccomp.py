"""Have the kernel report this thread's opens, and those of all that it starts, to a listener process."""

import contextlib
import fcntl
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

from toolkit.checks.inputs.listener import SYSCALLS, open_memory
from toolkit.checks.inputs.log import OpenLog
from toolkit.record.provenance.source_files import TOOLKIT
from toolkit.system.linux import notify_of_calls

SWITCH = "TOOLKIT_SECCOMP"
LISTENER = "from toolkit.checks.inputs.listener import main; main()"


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
        notices = notify_of_calls(list(SYSCALLS[os.uname().machine]))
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
