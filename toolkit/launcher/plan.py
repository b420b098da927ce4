"""What the launcher tells the ranks' parent, which is a new interpreter."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from toolkit.protocol.job import RANK_MODULE, SCRIPT, Job

# The only places where the launcher names the layers above it. It must not import them, since they import torch,
# and only a name can be handed to another process.
_EXPERIMENT_ENTRY = f"{RANK_MODULE}:main"
_SCRIPT_ENTRY = "toolkit.script.ranks:become_script"


@dataclass(frozen=True)
class RankPlan:
    rank: int
    environment: dict[str, str]
    # Descriptors of pipes. In debug mode the rank keeps the terminal.
    events: int
    stdout: int | None
    stderr: int | None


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

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: Path) -> "Plan":
        content = json.loads(path.read_text())
        return cls(**content | {"ranks": [RankPlan(**rank) for rank in content["ranks"]]})


def entry_of(job: Job) -> str:
    return _SCRIPT_ENTRY if job.mode == SCRIPT else _EXPERIMENT_ENTRY


def modules_to_preload(job: Job) -> list[str]:
    # CUDA does not survive a fork, and nothing promises that an import leaves it untouched.
    if job.mode == SCRIPT or job.device != "cpu":
        return []
    # Every optimizer imports torch._dynamo, which takes as long as torch itself.
    modules = [RANK_MODULE, "torch._dynamo", "torch._inductor.config"]
    return modules + ["deepspeed"] * (job.keys.backend == "deepspeed")
