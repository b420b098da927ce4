"""Find this process's place in a world that torchrun, srun, or the DeepSpeed or Accelerate launcher made."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from toolkit.errors import ToolkitError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class RankInfo:
    rank: int
    size: int
    local_rank: int
    one_node: bool
    # Where the ranks' key-value store listens, and whether the outer launcher already serves it.
    host: str
    port: int
    store_is_served: bool
    # torchrun leaves its workers running when it is killed, so they must watch it.
    watches_parent: bool
    # What to tell a user whose stop signal came through a launcher that does not wait for the save.
    stop_limit: str = ""

    @property
    def store_host(self) -> str:
        """A store that we serve for one machine stays on loopback."""
        return LOOPBACK if self.one_node and not self.store_is_served else self.host


def find_rank(environment: Mapping[str, str]) -> RankInfo | None:
    """None where nobody else starts the ranks. A lone Slurm task starts its own."""
    get = environment.get
    try:
        # These come first, since srun may have started one torchrun on each machine.
        if get("RANK") and get("WORLD_SIZE") and get("MASTER_ADDR"):
            size = int(environment["WORLD_SIZE"])
            return RankInfo(
                rank=int(environment["RANK"]),
                size=size,
                local_rank=int(get("LOCAL_RANK", "0")),
                one_node=str(size) in (get("LOCAL_WORLD_SIZE"), get("LOCAL_SIZE")),
                host=environment["MASTER_ADDR"],
                port=int(environment["MASTER_PORT"]),
                store_is_served=get("TORCHELASTIC_USE_AGENT_STORE") == "True",
                watches_parent="TORCHELASTIC_RUN_ID" in environment,
                stop_limit=_stop_limit(environment),
            )
        if int(get("SLURM_STEP_NUM_TASKS", "1")) > 1 and not _is_in_a_pty_shell(environment):
            one_node = get("SLURM_STEP_NUM_NODES") == "1"
            # Each step of each job gets a port of its own, below the range that the kernel hands out.
            port = 15000 + (int(environment["SLURM_JOB_ID"]) * 31 + int(environment["SLURM_STEP_ID"])) % 15000
            return RankInfo(
                rank=int(environment["SLURM_PROCID"]),
                size=int(environment["SLURM_STEP_NUM_TASKS"]),
                local_rank=int(environment["SLURM_LOCALID"]),
                one_node=one_node,
                host=LOOPBACK if one_node else get("MASTER_ADDR") or first_host(environment["SLURM_STEP_NODELIST"]),
                port=int(get("MASTER_PORT") or port),
                store_is_served=False,
                watches_parent=False,
            )
    except (KeyError, ValueError) as error:
        raise ToolkitError(
            f"The environment describes a world of ranks, but a variable is missing or not a number: {error}. "
            "Start through torchrun or srun, or unset RANK and WORLD_SIZE."
        ) from None
    return None


def _is_in_a_pty_shell(environment: Mapping[str, str]) -> bool:
    """Of the tasks of `srun --pty bash`, only the first gets the terminal, and so our command.

    The steps that this shell starts inherit SLURM_PTY_PORT, so the task's own process has the last word.
    """
    if "SLURM_PTY_PORT" not in environment or environment["SLURM_PROCID"] != "0":
        return False
    task = environment.get("SLURM_TASK_PID")
    try:
        return task != str(os.getpid()) and Path(f"/proc/{task}/fd/0").readlink().is_relative_to("/dev/pts")
    except OSError:
        return task != str(os.getpid())


def _stop_limit(environment: Mapping[str, str]) -> str:
    consequence = "A run that has not saved by then resumes from its last checkpoint."
    if "TORCHELASTIC_RUN_ID" in environment:
        seconds = environment.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30")
        return f"torchrun kills the ranks after {seconds} seconds, or after its --shutdown-timeout. {consequence}"
    return (
        f"DeepSpeed's launcher kills the ranks after 30 seconds. {consequence}" if "CROSS_SIZE" in environment else ""
    )


def first_host(node_list: str) -> str:
    """`gpu[07-09,12],cpu3` starts with `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def launch_id(environment: Mapping[str, str]) -> tuple[str | None, bool]:
    """What a job keeps through its requeues or elastic restarts, and whether this start may be such a one."""
    get = environment.get
    restarted = any(get(name, "0") != "0" for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))
    if get("SLURM_JOB_ID"):
        return f"slurm:{get('SLURM_JOB_ID')}", restarted or get("TORCHELASTIC_RUN_ID", "none") != "none"
    if get("TORCHELASTIC_RUN_ID"):
        # A change of membership restarts workers without counting. "none" is torchrun's default, and no one's own.
        return f"torchrun:{get('TORCHELASTIC_RUN_ID')}", restarted or get("TORCHELASTIC_RUN_ID") != "none"
    return None, False
