"""After the checkpoint of a stop, a few more steps give the resume something to be compared with.

The resume takes them again, so they must leave no trace in the experiment's files.
"""

import contextlib
import fcntl
import io
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

from toolkit.core.stopping import Interrupted
from toolkit.protocol.events import EXIT_INTERRUPTED
from toolkit.protocol.job import Job
from toolkit.system.cpython import objects_of_type

# Several, since a lost scheduler shows a step late. No further one is begun after these seconds.
_STEPS, _SECONDS = 3, 3
# torchrun and Slurm kill after 30 seconds, and a job must exit by itself to be requeued.
_LONGEST_SECONDS = 15
_NO_FILES = ("/dev/", "/proc/", "/memfd:")


class Overtime:
    def __init__(self, job: Job, saved_step: int) -> None:
        self._job, self._saved_step, self._began = job, saved_step, time.monotonic()
        timer = threading.Timer(_LONGEST_SECONDS, exit_as_interrupted)
        timer.daemon = True
        timer.start()
        self._files = objects_of_type(io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
        self._flush()
        self._silenced = {number: os.dup(number) for number in self._open_for_writing()}
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for number in self._silenced:
            os.dup2(nowhere, number)
        self._rank: int | None = os.getpid()
        sys.addaudithook(self._end_before_a_write)

    def is_over(self, step: int) -> bool:
        return step - self._saved_step == _STEPS or time.monotonic() - self._began > _SECONDS

    def end(self) -> NoReturn:
        """The experiment's `finally` blocks get its files back."""
        self._rank = None
        self._flush()
        for number, original in self._silenced.items():
            if os.path.realpath(f"/proc/self/fd/{number}") == os.devnull:  # not closed since
                os.dup2(original, number)
        raise Interrupted

    def _flush(self) -> None:
        for file in self._files:
            with contextlib.suppress(OSError, ValueError):  # closed
                file.flush()

    def _open_for_writing(self) -> list[int]:
        files = [link for link in Path("/proc/self/fd").iterdir() if link.is_file() and self._is_the_experiments(link)]
        return [
            int(link.name) for link in files if fcntl.fcntl(int(link.name), fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR)
        ]

    def _end_before_a_write(self, event: str, arguments: tuple[Any, ...]) -> None:
        """The resume then has fewer steps to compare, and with none it tests a restore on earlier ones."""
        is_write = event == "open" and not isinstance(arguments[0], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_write and os.getpid() == self._rank and self._is_the_experiments(Path(os.fsdecode(arguments[0]))):
            if threading.current_thread() is not threading.main_thread():
                exit_as_interrupted()
            self.end()

    def _is_the_experiments(self, path: Path) -> bool:
        path, job = path.resolve(), self._job
        is_record = path.is_relative_to(Path(job.run_dir).resolve()) and path.name.startswith(("seam.", ".toolkit"))
        return not (is_record or str(path).startswith(_NO_FILES) or "__pycache__" in path.parts)


def exit_as_interrupted() -> NoReturn:
    os._exit(EXIT_INTERRUPTED)
