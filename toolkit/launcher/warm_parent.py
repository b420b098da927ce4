"""The process that outlives attempts. It has imported torch, and forks a parent for each attempt's ranks.

It runs none of the experiment's code and never uses a GPU, so each attempt begins from the state of the first.
"""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Iterator

from toolkit.launcher.plan import Plan
from toolkit.protocol.events import STACK_SIGNAL, STOP_SIGNALS
from toolkit.system.linux import adopt_orphans

_FORWARDED = (*STOP_SIGNALS, STACK_SIGNAL)
_SECONDS_TO_DIE = 60


def fork_parents(link: socket.socket) -> Plan:
    """Returns in each attempt's parent, which leads a new process group. Its exit code goes back over `link`."""
    adopt_orphans()
    while plan := Plan.receive(link):
        signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)  # until there is someone to forward them to
        if (parent := os.fork()) == 0:
            os.setpgid(0, 0)
            link.close()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED)
            plan.ranks[0].take_output()
            return plan
        _let_go_of(plan)
        with _forwarding_signals(parent):
            code = _wait_for(parent)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(parent, signal.SIGKILL)
        link.send(b"%d" % code)
        _wait_for_group(parent)
    os._exit(0)


def exit_code_in(ended: os.waitid_result) -> int:
    """Negative for a signal, as subprocess has it."""
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _let_go_of(plan: Plan) -> None:
    """The launcher reads an attempt's pipes until they close. The first one's have been our output, too."""
    nothing = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nothing, 1)
    os.dup2(nothing, 2)
    for descriptor in (nothing, *plan.descriptors):
        os.close(descriptor)


@contextlib.contextmanager
def _forwarding_signals(parent: int) -> Iterator[None]:
    usual = {each: signal.signal(each, lambda number, frame: os.kill(parent, number)) for each in _FORWARDED}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED)
    yield
    for number, handler in usual.items():
        signal.signal(number, handler)


def _wait_for(parent: int) -> int:
    """It is not reaped, so that its id stays ours to signal. The orphans that end before it are."""
    while True:
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        assert ended
        if ended.si_pid == parent:
            return exit_code_in(ended)
        os.waitpid(ended.si_pid, 0)


def _wait_for_group(group: int) -> None:
    """A killed rank may take seconds to give back its memory and its GPU, which the next attempt needs."""
    deadline = time.monotonic() + _SECONDS_TO_DIE
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-group, os.WNOHANG)[0]:
                time.sleep(0.005)
