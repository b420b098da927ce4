"""One writer for each run folder.

On one machine the kernel's lock sees to that. GPFS and BeeGFS do not carry it to other machines, so a writer also
takes a lease, and touches the lock's file as its heartbeat. Whoever takes over from a silent writer replaces that
file, and a writer stops once the file that it holds has left its place.
"""

import fcntl
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from toolkit.errors import ToolkitError
from toolkit.record import lease
from toolkit.record.anchor import Anchor
from toolkit.record.lease import Lease
from toolkit.record.silence import Silence

SECONDS_BETWEEN_BEATS = 1.0
# A writer on another machine counts as gone after this many beats' silence.
SILENT_BEATS = 30
# For another container of this machine, the kernel's lock has said so already, if the file system has one.
_SILENT_BEATS_IN_A_CONTAINER = 3
# The ranks of a run that was just killed take a moment to go.
_PATIENCE_BEATS = 5


@contextmanager
def hold(path: Path) -> Iterator[int]:
    """Yields the lock's descriptor. Child processes that inherit it hold the lock too."""
    with ExitStack() as stack:
        folder = Anchor(path.parent)
        file = stack.enter_context(path.open("a"))
        earlier = _wait_for_our_turn(path, file, folder)
        try:
            stack.enter_context(lease.taken(folder.path, earlier))
        except FileExistsError:
            raise _refusal(path, lease.newest(folder.path)) from None
        if earlier:  # its holder may be only suspended or cut off
            new = folder.path / f"{path.name}.new"
            file = stack.enter_context(new.open("a"))
            _try_lock(file, fcntl.LOCK_EX)
            new.replace(folder.path / path.name)
        stack.enter_context(beating(file.fileno()))
        yield file.fileno()


@contextmanager
def beating(descriptor: int) -> Iterator[None]:
    """Show other machines that the lock's holder is alive."""
    done = threading.Event()

    def beat() -> None:
        # A signal that came to this thread would not wake the main one.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while not done.is_set():
            with suppress(OSError):
                os.utime(descriptor)
            done.wait(SECONDS_BETWEEN_BEATS)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def is_held(path: Path) -> bool:
    """A quick answer, for which the machines' clocks must roughly agree. `hold` does not rely on them."""
    if not path.exists():
        return False
    with path.open() as file:
        if (got := _try_lock(file, fcntl.LOCK_SH)) is False:
            return True
    current = lease.newest(path.parent)
    if current is None:
        return False
    if (alive := current.holder.still_holds(path.parent)) is not None:
        return alive
    return time.time() - _last_sign_of_life(path) < _longest_silence(current, got)


def _wait_for_our_turn(path: Path, file: IO[str], folder: Anchor) -> Lease | None:
    """Takes the kernel's lock, and returns the lease of a writer that is gone. Only this machine's clock counts."""
    began, silence = time.monotonic(), Silence()
    seen, has_spoken = None, False
    while True:
        now, got = time.monotonic(), _try_lock(file, fcntl.LOCK_EX)
        current = lease.newest(folder.path)
        alive = got is False or (current is not None and current.holder.still_holds(folder.path))
        if current and alive is None:
            sign = (current, _last_sign_of_life(folder.path / path.name))
            if silence.seconds(sign) > _longest_silence(current, got):
                alive = False
            elif seen not in (None, sign):
                alive = True
            seen = sign
        if alive is False:
            return current
        if alive and now - began > _PATIENCE_BEATS * SECONDS_BETWEEN_BEATS:
            raise _refusal(path, current)
        if not has_spoken and now - began > SECONDS_BETWEEN_BEATS:
            has_spoken = True
            patience = _PATIENCE_BEATS * SECONDS_BETWEEN_BEATS
            seconds = _longest_silence(current, got) if current and got is not False else patience
            print(
                f"Waiting up to {seconds:g} seconds to see whether another process{_where(current)} still runs "
                f"{path.parent}.",
                file=sys.stderr,
            )
        time.sleep(SECONDS_BETWEEN_BEATS / 20)


def _last_sign_of_life(path: Path) -> float:
    """Opening a file makes NFS ask its server."""
    with suppress(FileNotFoundError), path.open() as file:
        return os.fstat(file.fileno()).st_mtime
    return 0


def _longest_silence(current: Lease, got_lock: bool | None) -> float:
    beats = _SILENT_BEATS_IN_A_CONTAINER if got_lock and current.holder.shares_our_kernel() else SILENT_BEATS
    return beats * SECONDS_BETWEEN_BEATS


def _where(current: Lease | None) -> str:
    return f" on {current.holder.host}" if current else ""


def _refusal(path: Path, current: Lease | None) -> ToolkitError:
    return ToolkitError(
        f"Another process is running {path.parent}{_where(current)}. Stop it first, or use another run_dir."
    )


def _try_lock(file: IO[str], kind: int) -> bool | None:
    """None without locks. Lustre and NFS can be mounted so, which leaves it to the lease."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True
