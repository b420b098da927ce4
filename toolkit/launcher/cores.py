"""How many cores a rank keeps busy, and whether it has them."""

import os
from typing import NamedTuple

from toolkit.config.toolkit_keys import ToolkitKeys
from toolkit.record.provenance import hardware


def cores_needed(keys: ToolkitKeys, uses_nccl: bool) -> int:
    """NCCL has a thread that spins while it moves bytes."""
    return keys.threads + keys.workers + uses_nccl


def has_spare_cores(keys: ToolkitKeys, uses_nccl: bool, ranks: int) -> bool:
    """Whether each of this machine's `ranks` has one more than it needs."""
    return hardware.usable_cores() >= ranks * (cores_needed(keys, uses_nccl) + 1)


class Allowance(NamedTuple):
    """The cores on which a rank may run, and how many of them it may keep busy."""

    cores: set[int]
    usable: int

    @classmethod
    def own(cls) -> "Allowance":
        return cls(os.sched_getaffinity(0), hardware.usable_cores())


def shortage(keys: ToolkitKeys, uses_nccl: bool, by_machine: list[list[Allowance]]) -> str | None:
    """What to tell a user whose GPUs would wait for their ranks. `by_machine` has each of a machine's ranks."""
    fewest = min(
        own.usable / sum(not own.cores.isdisjoint(other.cores) for other in ranks)
        for ranks in by_machine
        for own in ranks
    )
    if fewest >= (needed := cores_needed(keys, uses_nccl)):
        return None
    return (
        f"A rank has {round(fewest, 1):g} of the {needed} cores that it needs for threads={keys.threads}, "
        f"workers={keys.workers}{' and NCCL' if uses_nccl else ''}, so its GPU will often wait. Give it more, as with "
        f"Slurm's --cpus-per-task={needed}{', or lower workers' if keys.workers else ''}."
    )
