"""The process between a launcher and its ranks: `python -m toolkit.launcher.parent PLAN`.

It imports torch once and forks the ranks, so that four ranks start as quickly as one. It leads their process
group, which the kernel kills the moment that the launcher is gone. Under `max_restarts` it is itself a fork, of the
process that `python -m toolkit.launcher.parent --warm LINK LIFELINE MODULE...` starts.
"""

import contextlib
import fcntl
import os
import pkgutil
import select
import signal
import socket
import sys
from importlib import import_module
from pathlib import Path

from toolkit.launcher.plan import WARM, Plan, RankPlan, parent_command
from toolkit.launcher.warm_parent import fork_parents
from toolkit.protocol.events import STACK_SIGNAL, STOP_SIGNALS, Events, Exit
from toolkit.record.lock import beating
from toolkit.replay.sandbox import confinement
from toolkit.system.cpython import never_collected
from toolkit.system.linux import gpu_driver_has_started


def main(plan: Plan) -> None:
    die_with_launcher(plan.lifeline, -os.getpid() if os.getpgrp() == os.getpid() else os.getpid())
    if plan.sandbox:
        confinement.enter(**plan.sandbox)
        sys.path[:] = [plan.moved_imports.get(entry, entry) for entry in sys.path]
    if plan.fork:
        preload(plan.preload)
    rank = fork_ranks(plan) if plan.fork else plan.ranks[0]
    os.environ.update(rank.environment)
    rank.take_output()
    pkgutil.resolve_name(plan.entry)(plan.scratch, Events(rank.events))


def stay_warm(link: str, lifeline: str, *modules: str) -> Plan:
    """Returns in each attempt's parent."""
    die_with_launcher(int(lifeline), os.getpid())
    preload(list(modules))
    if modules and gpu_driver_has_started():  # an import did that, and no fork could use a GPU
        os.execv(sys.executable, parent_command([WARM, link, lifeline]))
    plan = fork_parents(socket.socket(fileno=int(link)))
    os.close(int(lifeline))
    return plan


def die_with_launcher(lifeline: int, owner: int) -> None:
    """When the pipe's writer writes or closes, the kernel itself sends `owner` SIGKILL: no handler has to run."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, owner)
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    watcher = select.poll()
    watcher.register(lifeline)
    if watcher.poll(0):
        os.kill(owner, signal.SIGKILL)


def preload(modules: list[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(STACK_SIGNAL, signal.SIG_IGN)
    # Imports make no garbage worth finding, and a collection after the fork would copy every page that it reads.
    with never_collected():
        for module in modules:
            with contextlib.suppress(ModuleNotFoundError):  # a rank that needs it says so
                import_module(module)


def fork_ranks(plan: Plan) -> RankPlan:
    """Returns in each rank, with its part of the plan. The parent reports their exits and never returns."""
    alive: dict[int, int] = {}
    for rank in plan.ranks:
        pid = os.fork()
        if pid == 0:
            return rank
        alive[pid] = rank.rank

    def forward(number: int, frame: object) -> None:
        for pid in list(alive):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    for number in (*STOP_SIGNALS, STACK_SIGNAL):
        signal.signal(number, forward)
    events = Events(plan.events)
    # Ctrl-Z suspends the launcher and its heartbeat, but not the ranks.
    with contextlib.nullcontext() if plan.lock is None else beating(plan.lock):
        while alive:
            pid, status = os.wait()
            if pid in alive:
                events.send(Exit(alive.pop(pid), os.waitstatus_to_exitcode(status)))
    os._exit(0)


if __name__ == "__main__":
    main(stay_warm(*sys.argv[2:]) if sys.argv[1] == WARM else Plan.read(Path(sys.argv[1])))
