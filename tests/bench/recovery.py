"""What a killed rank costs: the seconds until the next step, and the share of the time that stays useful.

The runs take turns. Those that wait have their ranks suspended.
"""

import contextlib
import os
import signal
import socket
import statistics
import tempfile
import time
from pathlib import Path

from starting import OUR_FIRST_STEPS, contender

SECONDS_BETWEEN_SAVES, SECONDS_BETWEEN_KILLS = 5, 60
SECONDS_UNDISTURBED = 15


class Watched:
    """A contender whose ranks report their steps."""

    def __init__(self, link, ranks):
        self._link, self._ranks = link, ranks
        self.pids, self.step = {}, 0

    def run_for(self, seconds):
        """Until the first end of a step after that. Returns the seconds and the steps that it took."""
        self._signal(signal.SIGCONT)
        began, first = time.perf_counter(), self.step
        while time.perf_counter() < began + seconds:
            self.next_step()
        return time.perf_counter() - began, self.step - first

    def next_step(self):
        rank = None
        while rank != 0:
            rank, pid, step = map(int, self._link.recv(64).split())
            self.pids[rank] = pid
        self.step = step

    def suspend(self):
        self._signal(signal.SIGSTOP)
        self._link.settimeout(0.2)
        with contextlib.suppress(TimeoutError):
            while True:
                self.next_step()
        self._link.settimeout(120)

    def kill_a_rank(self):
        """Returns the seconds until new ranks have ended a step."""
        began, first = time.perf_counter(), self.pids[0]
        os.kill(self.pids[self._ranks - 1], signal.SIGKILL)
        self._signal(signal.SIGCONT)
        while self.pids[0] == first:
            self.next_step()
        return time.perf_counter() - began

    def _signal(self, number):
        for pid in self.pids.values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


@contextlib.contextmanager
def watched(tool, workload, ranks, scratch, size, save_seconds=SECONDS_BETWEEN_SAVES):
    """It has taken its first steps, and has saved if it is to."""
    address = str(Path(tempfile.mkdtemp(dir=scratch), "steps"))
    task = {"program": "struck.py", "address": address, "size": size, "save_seconds": save_seconds, "restarts": 1000}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
        link.bind(address)
        link.settimeout(120)  # a contender that failed never reports
        with contender(tool, workload, ranks, scratch, **task):
            run = Watched(link, ranks)
            while run.step < OUR_FIRST_STEPS:
                run.next_step()
            run.run_for(1.5 * (save_seconds or 0))
            run.suspend()
            yield run


def measure(workload, ranks, scratch, size, kills):
    """The useful share of our time, and the median seconds from a kill to the next step: ours, and Lightning's."""
    with (
        watched("toolkit", workload, ranks, scratch, size) as ours,
        watched("toolkit", workload, ranks, scratch, size, save_seconds=None) as undisturbed,
        watched("lightning", workload, ranks, scratch, size) as theirs,
    ):
        our_seconds, their_seconds, resumed_at, step_seconds, wall = [], [], [], [], 0.0
        for turn in range(kills + 1):  # the last kill only shows how many of the steps before it were kept
            seconds, steps = undisturbed.run_for(SECONDS_UNDISTURBED)
            undisturbed.suspend()
            step_seconds.append(seconds / steps)
            their_seconds.append(theirs.kill_a_rank())
            assert theirs.step > 1, "Lightning began again, and not from a checkpoint"
            theirs.run_for(1)
            theirs.suspend()
            our_seconds.append(ours.kill_a_rank())
            resumed_at.append(ours.step)
            if turn < kills:
                # A minute on average, spread so that the kills fall evenly between two saves.
                length = SECONDS_BETWEEN_KILLS + SECONDS_BETWEEN_SAVES * ((turn + 0.5) / kills - 0.5)
                wall += our_seconds[-1] + ours.run_for(length - our_seconds[-1])[0]
                ours.suspend()
    useful = sum(
        (resumed_at[turn + 1] - resumed_at[turn]) * statistics.mean(step_seconds[turn : turn + 2])
        for turn in range(kills)
    )
    return useful / wall, statistics.median(our_seconds), statistics.median(their_seconds)
