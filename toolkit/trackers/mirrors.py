"""The launcher's side of the trackers: start a process for each, pass on what it says, and end it."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from importlib.util import find_spec
from types import TracebackType
from typing import Self

from toolkit.config.secrets.hiding import Secrets
from toolkit.config.toolkit_keys import ToolkitKeys
from toolkit.errors import ToolkitError
from toolkit.launcher.console import Console
from toolkit.protocol.events import Event, Listener, Progress
from toolkit.record.folder import FINISHED, RunFolder
from toolkit.trackers.protocol import ALIVE, FAILURE, NOTICE, TENSORBOARD, TITLES, WANDB

_USUAL_WAIT = 60
# A run that was told to stop is about to be killed, and its resume catches up.
_LONGEST_WAIT_UNLESS_FINISHED = 15
_SECONDS_BEFORE_RETRY = 60
# How W&B's client names what it is working on while a run finishes.
_UPLOADING = re.compile(r"wandb: .*\buploading ")
# The only secrets that a tracker gets, and only to reach W&B.
_NEEDED_ONLINE = {"WANDB_API_KEY", "HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY"}

# A password may well be a word of one of these paths, and Python does not start without them.
_LOCATIONS = {"HOME", "PATH", "PYTHONHOME", "PYTHONPATH", "LD_LIBRARY_PATH"}


def require_trackers(keys: ToolkitKeys) -> None:
    if keys.wandb.mode != "disabled" and find_spec("wandb") is None:
        raise ToolkitError(
            f"wandb.mode={keys.wandb.mode} needs the wandb package, which is not installed. "
            "Install it with: pip install 'wandb>=0.32', or set wandb.mode=disabled."
        )


class Mirrors:
    """Leaving the block brings each tracker up to date, so the manifest should hold the run's end by then."""

    def __init__(self, folder: RunFolder, keys: ToolkitKeys, secrets: Secrets, console: Console) -> None:
        self._folder, self._console = folder, console
        wanted = {
            TENSORBOARD: keys.tensorboard,
            WANDB: keys.wandb.mode != "disabled" and not folder.read_manifest().debug,
        }
        self._workers = [_Worker(name, folder, keys, secrets, console) for name in wanted if wanted[name]]
        self._started = self._is_abandoned = False

    def watching(self, listener: Listener) -> Listener:
        """Wrap a supervisor's `on_event`, so that the trackers start with the first step.

        By then they delay nothing, and rank 0 has dropped the rows that a resume runs again.
        """

        def on_event(event: Event) -> None:
            listener(event)
            if isinstance(event, Progress):
                self._start()

        return on_event

    def abandon(self) -> None:
        """Leaving the block then waits for no tracker. Whoever comes next catches up, as after a kill."""
        self._is_abandoned = True

    def are_complete(self) -> bool:
        return all(worker.complete for worker in self._workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            if error is None and not self._is_abandoned and self._folder.metrics.exists():
                with contextlib.suppress(KeyboardInterrupt):  # it gives up the wait, not the run's result
                    self._finish()
        finally:
            for worker in self._workers:
                worker.kill()
        behind = [TITLES[worker.name] for worker in self._workers if not worker.complete]
        if self._started and behind and not self._is_abandoned:
            self._console.say(
                f"The mirror in {' and '.join(behind)} is incomplete; metrics.jsonl is whole. "
                f"To catch up: toolkit mirror {self._folder.path}"
            )

    def _start(self) -> None:
        if not self._started:
            self._started = True
            for worker in self._workers:
                worker.start()

    def _finish(self) -> None:
        finished = self._folder.read_manifest().attempts[-1].status == FINISHED
        for worker in self._workers:
            worker.ask_to_finish()
        self._start()
        for worker in self._workers:
            worker.wait(finished)


class _Worker(threading.Thread):
    """Keeps one tracker's process going. A process that failed is replaced later, and the new one catches up."""

    def __init__(self, name: str, folder: RunFolder, keys: ToolkitKeys, secrets: Secrets, console: Console) -> None:
        super().__init__(name=name, daemon=True)
        self._folder, self._secrets, self._console = folder, secrets, console
        assert folder.held_lock, "only a folder's owner may start its trackers"
        self._lock_identity = folder.held_lock.identity
        self._mode = keys.wandb.mode if name == WANDB else "local"
        self._patience: float = keys.wandb.wait if name == WANDB else _USUAL_WAIT
        self._guard = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._ending, self._killed = threading.Event(), False
        self._last_sign_of_life = time.monotonic()
        self._reported: set[str] = set()
        self._uploads: set[str] = set()
        self.complete = False

    def run(self) -> None:
        pause = _SECONDS_BEFORE_RETRY
        while True:
            try:
                self.complete = self._run_process() == 0
            except OSError as error:
                self._report_failure(str(error))
            if self._ending.is_set():
                return
            self._ending.wait(pause)  # the run's end brings one last try forward
            pause *= 2

    def ask_to_finish(self) -> None:
        self._last_sign_of_life = time.monotonic()
        with self._guard:
            self._ending.set()
            if self._process and self._process.stdin:
                self._process.stdin.close()

    def wait(self, finished: bool) -> None:
        """After a finished run, a tracker that is working through a backlog may take as long as it needs."""
        deadline = time.monotonic() + (float("inf") if finished else _LONGEST_WAIT_UNLESS_FINISHED)
        self.join(min(5, self._patience))
        if self.is_alive() and self._patience > 5:
            self._console.say(f"Waiting for {TITLES[self.name]} to catch up. Ctrl-C skips this.")
        while self.is_alive() and time.monotonic() < min(deadline, self._last_sign_of_life + self._patience):
            self.join(0.1)

    def kill(self) -> None:
        with self._guard:
            self._killed = True
            self._ending.set()
            if self._process:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
        if self.is_alive():
            self.join(1)

    def _run_process(self) -> int | None:
        with contextlib.ExitStack() as stack:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="toolkit-", ignore_cleanup_errors=True))
            lifeline, ours = os.pipe()
            stack.callback(os.close, lifeline)
            stack.callback(os.close, ours)
            with self._guard:
                if self._killed:
                    return None
                process = self._process = stack.enter_context(self._spawn(lifeline, scratch))
                assert process.stdin and process.stdout
                if self._ending.is_set():
                    process.stdin.close()
            for line in process.stdout:
                self._hear(self._secrets.hide(line.rstrip()))
            with self._guard:  # once it is reaped, its id is no longer ours to signal
                self._process = None
        if process.returncode < 0 and not self._killed:
            self._report_failure(f"its process was killed by signal {-process.returncode}")
        return process.returncode

    def _spawn(self, lifeline: int, scratch: str) -> "subprocess.Popen[str]":
        needed = _NEEDED_ONLINE if self._mode == "online" else set()
        environment = {
            name: value
            for name, value in os.environ.items()
            if name.upper() in needed or name in _LOCATIONS or not self._holds_a_secret(name, value)
        }
        environment.update(TMPDIR=scratch, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", WANDB_ERROR_REPORTING="false")
        arguments = [self.name, self._mode, str(self._folder.path.absolute()), self._lock_identity, str(lifeline)]
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "toolkit.trackers.worker", *arguments],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            pass_fds=[lifeline],
            process_group=0,  # Ctrl-C is for the launcher
        )

    def _holds_a_secret(self, name: str, value: str) -> bool:
        return name in self._secrets.values or self._secrets.hide(value) != value

    def _hear(self, line: str) -> None:
        kind, _, text = line.partition(" ")
        if kind == ALIVE:
            self._last_sign_of_life = time.monotonic()
        elif kind == NOTICE:
            self._console.say(text)
        elif kind == FAILURE:
            self._report_failure(text)
        elif line:
            if _UPLOADING.match(line) and line not in self._uploads:  # a retry says the same again
                self._uploads.add(line)
                self._last_sign_of_life = time.monotonic()
            self._console.log(f"{TITLES[self.name]}: {line}")

    def _report_failure(self, reason: str) -> None:
        if reason not in self._reported:
            self._reported.add(reason)
            self._console.say(f"{TITLES[self.name]} failed, which does not affect the run: {reason}")
