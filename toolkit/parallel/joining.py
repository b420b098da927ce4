"""How a rank joins the others: they meet at a key-value store, and each takes a GPU of those that it sees."""

import os
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from toolkit.core.device import HOST, collectives_backend, take_card, visible_cards
from toolkit.errors import ToolkitError
from toolkit.parallel.rehearsal import rehearse
from toolkit.parallel.world import Hub, World
from toolkit.protocol.job import COLLECTIVE_TIMEOUT, Job


def join_world(job: Job, scratch: Path, kind: type[World]) -> World:
    rank, device, uses_nccl = int(os.environ["RANK"]), torch.device("cpu"), False
    store = _open_store(job, scratch)
    if job.device == "cuda":
        device, uses_nccl = _take_gpu(job, rank, store)
    backend = f"cpu:gloo,{device.type}:{collectives_backend(device)}" if uses_nccl else "gloo"
    with _new_threads_wait_their_turn():
        dist.init_process_group(backend, store=store, rank=rank, world_size=job.world_size, timeout=COLLECTIVE_TIMEOUT)
    hub = Hub(scratch, rank, job.world_size) if job.store is None and job.world_size > 1 else None
    world = kind(rank, job.world_size, device, uses_nccl, hub)
    if job.store is not None:
        names = world.gather("the ranks' meeting", machine_name())
        world.machines = [[each for each, own in enumerate(names) if own == name] for name in dict.fromkeys(names)]
    if uses_nccl and world.size > 1:
        rehearse(world, with_sums=job.keys.backend in ("ddp", "deepspeed"))
    return world


def slow_exchange(world: World) -> str | None:
    """What to tell the user, if the GPUs' bytes go through the host."""
    if world.device == HOST or world.uses_nccl:
        return None
    return (
        "Some ranks share a GPU, or have MIG slices of one, which NCCL refuses. So all ranks exchange their gradients "
        "through the host, over gloo. That is much slower. For NCCL, give each rank a whole GPU."
    )


def machine_name() -> str:
    """As NCCL tells machines apart: two may have one name, and containers share the kernel's id."""
    return f"{socket.gethostname()} {Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"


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
    store.set(f"bus/{rank}", f"{machine_name()} {card.pci_domain_id}:{card.pci_bus_id}:{card.pci_device_id}")
    return len({store.get(f"bus/{each}") for each in range(size)}) == size


@contextmanager
def _new_threads_wait_their_turn() -> Iterator[None]:
    """They inherit SCHED_BATCH, under which a thread that wakes does not push another off its core.

    Without a spare core, gloo's thread otherwise pushes off a sender that is not done, and a message of 0.1 ms
    often takes 3 ms.
    """
    with ExitStack() as afterwards:
        with suppress(OSError):  # a sandbox may forbid it
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                afterwards.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _open_store(job: Job, scratch: Path) -> Any:
    stores: Any = dist
    if job.store is None:
        # torch's TCP store listens on every interface; a file listens nowhere.
        store = stores.FileStore(str(scratch / "store"), job.world_size)
        store.set_timeout(COLLECTIVE_TIMEOUT)
        return store
    return stores.PrefixStore(
        job.store.prefix, stores.TCPStore(job.store.host, job.store.port, timeout=COLLECTIVE_TIMEOUT)
    )


def _take_gpu(job: Job, rank: int, store: Any) -> tuple[torch.device, bool]:
    """This rank's device, and whether every rank has a card to itself, without which NCCL does not work."""
    if not (cards := visible_cards()):
        raise ToolkitError(
            f"A GPU is present, but torch (CUDA {torch.version.cuda}) cannot use it. "
            "Update the NVIDIA driver, or pass device=cpu."
        )
    store.set(f"gpus/{rank}", " ".join(str(card.uuid) for card in cards))
    visible = [store.get(f"gpus/{each}").decode().split() for each in range(job.world_size)]
    index = assign_gpus(visible, job.keys.share_gpus)[rank]
    return take_card(index), nccl_can_join(store, rank, job.world_size, cards[index])
