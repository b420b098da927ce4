"""Give each rank a GPU, whether it sees all of its machine's, one, or some."""

import socket
from collections import Counter
from typing import Any

from toolkit.errors import ToolkitError


def assign_gpus(visible: list[list[str]], may_share: bool) -> list[int]:
    """For each rank, an index into the GPUs that it sees, which are named by their UUIDs."""
    users: Counter[str] = Counter()
    chosen = [0] * len(visible)
    # Those with the least choice pick first.
    for rank in sorted(range(len(visible)), key=lambda rank: len(visible[rank])):
        gpu = min(visible[rank], key=lambda uuid: users[uuid])
        if users[gpu] and not may_share:
            raise ToolkitError(
                f"Rank {rank} sees {len(visible[rank])} GPUs, and other ranks have them all. Start one rank for "
                "each GPU, or pass share_gpus=true."
            )
        users[gpu] += 1
        chosen[rank] = visible[rank].index(gpu)
    return chosen


def nccl_can_join(store: Any, rank: int, size: int, card: Any) -> bool:
    """Whether each rank's `card`, given by its device properties, has a place of its own on its machine's bus.

    NCCL refuses two ranks at one place. The MIG slices of a card share theirs, although their UUIDs differ.
    """
    store.set(f"bus/{rank}", f"{socket.gethostname()} {card.pci_domain_id}:{card.pci_bus_id}:{card.pci_device_id}")
    return len({store.get(f"bus/{each}") for each in range(size)}) == size
