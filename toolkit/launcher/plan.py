"""What the launcher tells the ranks' parent, and how it starts that parent's interpreter."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from toolkit.protocol.job import RANK_MODULE, SCRIPT, Job

# The only places where the launcher names the layers above it. It must not import them, since they import torch,
# and only a name can be handed to another process.
_EXPERIMENT_ENTRY = f"{RANK_MODULE}:main"
_SCRIPT_ENTRY = "toolkit.script.ranks:become_script"
_PARENT_MODULE = "toolkit.launcher.parent"
# In place of a plan's path, it makes the process a warm parent.
WARM = "--warm"
# Linux takes no more in one message.
_MOST_DESCRIPTORS = 253


@dataclass(frozen=True)
class RankPlan:
    rank: int
    environment: dict[str, str]
    # Descriptors of pipes. In debug mode the rank keeps the terminal.
    events: int
    stdout: int | None
    stderr: int | None

    def take_output(self) -> None:
        if self.stdout is not None and self.stderr is not None:
            os.dup2(self.stdout, 1)
            os.dup2(self.stderr, 2)


@dataclass(frozen=True)
class Plan:
    # `module:function`, which each rank calls with `scratch` and its `Events`.
    entry: str
    scratch: str
    # A replay's: the arguments of its confinement, and the entries of sys.path that this moves.
    sandbox: dict[str, Any] | None
    moved_imports: dict[str, str]
    fork: bool
    preload: list[str]
    # Descriptors: a pipe that closes when the launcher dies, the parent's own events, and the run folder's lock.
    lifeline: int
    events: int
    lock: int | None
    ranks: list[RankPlan]

    @property
    def descriptors(self) -> list[int]:
        of_ranks = (each for rank in self.ranks for each in (rank.events, rank.stdout, rank.stderr))
        return [each for each in (self.lifeline, self.events, self.lock, *of_ranks) if each is not None]

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: Path) -> "Plan":
        content = json.loads(path.read_text())
        return cls(**content | {"ranks": [RankPlan(**rank) for rank in content["ranks"]]})

    def send(self, link: socket.socket, path: Path) -> None:
        """To a process that runs already. `path` is where this plan is written."""
        link.send(os.fsencode(path))
        for first in range(0, len(self.descriptors), _MOST_DESCRIPTORS):
            socket.send_fds(link, [b"."], self.descriptors[first : first + _MOST_DESCRIPTORS])

    @classmethod
    def receive(cls, link: socket.socket) -> "Plan | None":
        """With the numbers that its descriptors have in this process. None once the link has closed."""
        if not (path := link.recv(2**16)):
            return None
        plan, arrived = cls.read(Path(os.fsdecode(path))), list[int]()
        for _ in range(0, len(plan.descriptors), _MOST_DESCRIPTORS):
            arrived += socket.recv_fds(link, 1, _MOST_DESCRIPTORS)[1]
        here: dict[int | None, Any] = {None: None, **dict(zip(plan.descriptors, arrived, strict=True))}
        ranks = [
            replace(each, events=here[each.events], stdout=here[each.stdout], stderr=here[each.stderr])
            for each in plan.ranks
        ]
        return replace(plan, lifeline=here[plan.lifeline], events=here[plan.events], lock=here[plan.lock], ranks=ranks)


@dataclass(frozen=True)
class Interpreter:
    """What a parent starts with, and what no fork of it can take back."""

    folder: str
    environment: dict[str, str] = field(repr=False)

    def start(self, arguments: list[str], plan: Plan, inherited: list[int]) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            parent_command(arguments),
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.DEVNULL if plan.fork else None,
            stdout=plan.ranks[0].stdout,
            stderr=plan.ranks[0].stderr,
            pass_fds=inherited,
            process_group=0 if plan.fork else None,
        )


def parent_command(arguments: list[str]) -> list[str]:
    # -P: a project's own `random.py` or `toolkit/` must not be what the parent imports.
    return [sys.executable, "-P", "-m", _PARENT_MODULE, *arguments]


def entry_of(job: Job) -> str:
    return _SCRIPT_ENTRY if job.mode == SCRIPT else _EXPERIMENT_ENTRY


def modules_to_preload(job: Job) -> list[str]:
    # CUDA does not survive a fork, and nothing promises that an import leaves it untouched.
    return [] if job.mode == SCRIPT or job.device != "cpu" else modules_to_keep_warm(job)


def modules_to_keep_warm(job: Job) -> list[str]:
    """Also for ranks on GPUs, since a warm parent checks that CUDA has not started.

    None is a library of the experiment's, whose import must follow the rank's seeding and the experiment's own lines.
    """
    # Every optimizer imports torch._dynamo, which takes as long as torch itself.
    modules = [RANK_MODULE, "torch._dynamo", "torch._inductor.config"]
    return modules + ["deepspeed"] * (job.keys.backend == "deepspeed" and job.device == "cpu")
