"""Start a job's ranks, and read their output and events."""

import contextlib
import os
import selectors
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from toolkit.launcher.cluster.environment import RankInfo
from toolkit.launcher.plan import Interpreter, Plan, RankPlan, entry_of, modules_to_keep_warm, modules_to_preload
from toolkit.launcher.warm import ForkedParent, warm_parent_for
from toolkit.launcher.warm_parent import exit_code_in
from toolkit.protocol.job import JOB_FILE, SCRIPT, Job
from toolkit.replay.sandbox.root import SandboxRoot
from toolkit.replay.sandbox.sandbox import Sandbox

STDOUT, STDERR, EVENTS = "stdout", "stderr", "events"
_LONGEST_LINE = 2**20


@dataclass
class _Pipe:
    rank: int
    kind: str
    unfinished: bytes = b""


class _NewParent:
    def __init__(self, interpreter: Interpreter, plan: Plan, path: Path) -> None:
        self._process, self._leads_a_group = interpreter.start([str(path)], plan, plan.descriptors), plan.fork

    def exit_code(self) -> int | None:
        """It is not reaped, so that its id stays ours to signal."""
        ended = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return ended and exit_code_in(ended)

    def signal(self, number: int) -> None:
        os.kill(self._process.pid, number)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            (os.killpg if self._leads_a_group else os.kill)(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()


class RankProcesses:
    """Starts all of the job's ranks or, in a joined world, the one that `joined` describes.

    In debug mode the one rank keeps the terminal, and only its events are read.
    """

    def __init__(
        self,
        job: Job,
        environment: dict[str, str],
        of_this_attempt: dict[str, str],
        scratch: Path,
        lock: int | None,
        joined: RankInfo | None,
    ) -> None:
        """Only the ranks get the variables `of_this_attempt`, so that a warm parent can serve the next one too."""
        self._of_this_attempt = of_this_attempt
        sandbox = Sandbox(SandboxRoot(Path(job.replay.sandbox_base)), job, environment) if job.replay else None
        if sandbox:
            job, environment = sandbox.job(), sandbox.environment()
        self._selector = selectors.DefaultSelector()
        lifeline, self._lifeline = os.pipe()
        self._theirs = [lifeline]
        numbers = [(joined.rank, joined.local_rank)] if joined else [(rank, rank) for rank in range(job.world_size)]
        plan = Plan(
            entry=entry_of(job),
            scratch=str(scratch),
            sandbox=sandbox.plan(scratch) if sandbox else None,
            moved_imports=sandbox.moved_imports() if sandbox else {},
            fork=not job.keeps_terminal,
            preload=modules_to_preload(job),
            lifeline=lifeline,
            events=self._pipe(numbers[0][0], EVENTS),
            lock=lock,
            ranks=[self._plan_rank(*pair, job, is_joined=joined is not None) for pair in numbers],
        )
        job.write(scratch / JOB_FILE)
        plan.write(path := scratch / "plan.json")
        # We read an experiment's output as UTF-8, whatever the locale.
        encoding = {} if job.keeps_terminal or job.mode == SCRIPT else {"PYTHONIOENCODING": "utf-8:surrogateescape"}
        interpreter = Interpreter(job.project, environment | encoding | {"DS_ACCELERATOR": job.device})
        warm = warm_parent_for(job, interpreter, modules_to_keep_warm(job), plan)
        self._parent = ForkedParent(warm, plan, path, self._lifeline) if warm else _NewParent(interpreter, plan, path)
        for descriptor in self._theirs:
            os.close(descriptor)

    def read(self, seconds: float) -> Iterator[tuple[int, str, bytes]]:
        """The rank, the pipe's kind and the content of the whole lines that arrive within `seconds`."""
        for key, _ in self._selector.select(seconds):
            pipe, arrived = key.data, os.read(key.fd, 2**16)
            content = pipe.unfinished + arrived
            # Lines are passed on whole, so that no secret is cut in two before it is hidden.
            end = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1
            if not arrived or (pipe.kind != EVENTS and len(content) > _LONGEST_LINE):
                end = len(content)
            pipe.unfinished = content[end:]
            if not arrived:
                self._selector.unregister(key.fd)
                os.close(key.fd)
            if end:
                yield pipe.rank, pipe.kind, content[:end]

    def has_unread(self) -> bool:
        return bool(self._selector.select(0))

    def is_open(self) -> bool:
        return bool(self._selector.get_map())

    def exit_code(self) -> int | None:
        """The parent's, or None while it lives."""
        return self._parent.exit_code()

    def signal(self, number: int) -> None:
        self._parent.signal(number)

    def kill(self) -> None:
        """End every rank, and whatever the ranks started."""
        self._parent.kill()

    def close(self) -> None:
        self._parent.close()
        for descriptor in [self._lifeline, *(key.fd for key in self._selector.get_map().values())]:
            os.close(descriptor)
        self._selector.close()

    def _plan_rank(self, rank: int, local_rank: int, job: Job, is_joined: bool) -> RankPlan:
        numbers = {"RANK": rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": job.world_size}
        numbers |= {} if is_joined else {"LOCAL_WORLD_SIZE": job.world_size}
        return RankPlan(
            rank=rank,
            environment={name: str(number) for name, number in numbers.items()} | self._of_this_attempt,
            events=self._pipe(rank, EVENTS),
            stdout=None if job.keeps_terminal else self._pipe(rank, STDOUT),
            stderr=None if job.keeps_terminal else self._pipe(rank, STDERR),
        )

    def _pipe(self, rank: int, kind: str) -> int:
        ours, theirs = os.pipe()
        self._selector.register(ours, selectors.EVENT_READ, _Pipe(rank, kind))
        self._theirs.append(theirs)
        return theirs
