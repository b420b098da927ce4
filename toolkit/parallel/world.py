"""The ranks of a run, and how they exchange bytes. No collective here adds numbers."""

import io
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from toolkit.core.tensors import Layout, Packing, as_bytes, from_bytes
from toolkit.errors import ToolkitError
from toolkit.parallel.gpus import assign_gpus, nccl_can_join
from toolkit.parallel.hub import Hub
from toolkit.parallel.tree import share_of
from toolkit.protocol.job import COLLECTIVE_TIMEOUT, Job

T = TypeVar("T")
# Waits for a collective that is under way. Under NCCL it is the device that waits, and not the host.
Wait = Callable[[], None]

# Most messages fit in one collective of this size; a longer one takes a second.
_SHORT_MESSAGE = 1024
_LENGTH_BYTES = 8


class World:
    def __init__(self, rank: int, size: int, device: torch.device, uses_nccl: bool, hub: Hub | None) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.hub = hub
        # Sharded gradients must reach their ranks in order, so there the work is dealt one item at a time.
        self.deals_in_rounds = False
        # With sharded weights: what every rank does about the requests that some ranks have made.
        self.serve: Callable[[list[Any]], object] | None = None
        self._error_in_update: str | None = None
        self._wire = device if uses_nccl else torch.device("cpu")

    @classmethod
    def join(cls, job: Job, scratch: Path, deals_in_rounds: bool) -> "World":
        rank, device, uses_nccl = int(os.environ["RANK"]), torch.device("cpu"), False
        store = _open_store(job, scratch)
        if job.device == "cuda":
            device, uses_nccl = _take_gpu(job, rank, store)
        backend = "cpu:gloo,cuda:nccl" if uses_nccl else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=job.world_size, timeout=COLLECTIVE_TIMEOUT)
        hub = Hub(scratch, rank, job.world_size) if job.store is None and job.world_size > 1 else None
        world = cls(rank, job.world_size, device, uses_nccl, hub)
        world.deals_in_rounds = deals_in_rounds
        return world

    def leave(self) -> None:
        dist.destroy_process_group()

    def share(self, count: int, rank: int | None = None) -> range:
        """Which of `count` micro-batches or items a rank works on; by default, this one."""
        rank = self.rank if rank is None else rank
        return range(rank, count, self.size) if self.deals_in_rounds else share_of(count, rank, self.size)

    def holds(self, value: object) -> TypeGuard[Tensor]:
        """Whether `value` is a tensor on this rank's device."""
        return isinstance(value, Tensor) and value.device == self.device

    @contextmanager
    def in_update(self) -> Iterator[None]:
        """After an error in this block the other ranks may still wait in it, so this rank cannot meet them again."""
        try:
            yield
        except Exception as error:
            self._error_in_update = f"{type(error).__name__}: {error}"
            raise

    def gather(self, purpose: str, value: T) -> list[T]:
        """Every rank's `value`, in rank order. `purpose` names the call, which all ranks must be making."""
        if self.size == 1:
            return [value]
        message = self.encode((purpose, value))
        # Ranks that ask for weights make the others say this again each time, so a long message waits its turn.
        held_back = self.encode((purpose, ...)) if self.serve and len(message) > _SHORT_MESSAGE else message
        purposes, values = self._exchange(held_back)
        while self.serve and None in purposes:
            self.serve(_requests(purposes, values))
            purposes, values = self._exchange(held_back)
        if any(each is ... for each in values):
            purposes, values = self._exchange(message)
        for rank, other in enumerate(purposes):
            if other != purposes[0]:
                raise ToolkitError(
                    f"Rank 0 is at {purposes[0]} while rank {rank} is at {other}. All ranks must make the same "
                    "calls in the same order: look for one under 'if run.is_main'."
                )
        return list(values)

    def ask(self, request: T) -> list[T | None]:
        """Every rank's request, and None for those that wait in `gather`. Each rank must then `serve` them."""
        return _requests(*self._exchange(self.encode((None, request))))

    def meet(self) -> None:
        """Before a collective of another kind, since a rank may still need weights from those that have come to it."""
        if self.serve:
            self.gather("a collective", None)

    def broadcast(self, tensors: list[Tensor], layouts: list[Layout]) -> list[Tensor]:
        """Rank 0's `tensors`, whose dtypes and shapes every rank knows as `layouts`."""
        if self.size == 1 or not layouts:
            return tensors
        self.meet()
        packing = Packing(layouts)
        flat = torch.zeros(packing.size, dtype=torch.uint8, device=self.device)
        if self.rank == 0:
            packing.write(tensors, flat)
        dist.broadcast(flat := flat.to(self._wire), 0)
        return tensors if self.rank == 0 else packing.views(flat.to(self.device))

    def all_to_all(self, received: Tensor, sent: Tensor, rows_received: list[int], rows_sent: list[int]) -> None:
        self.start_all_to_all(received, sent, rows_received, rows_sent)()

    def all_gather(self, whole: Tensor, shard: Tensor) -> None:
        self.start_all_gather(whole, shard)()

    def start_all_to_all(self, received: Tensor, sent: Tensor, rows_received: list[int], rows_sent: list[int]) -> Wait:
        incoming = self._on_wire(received)
        work = dist.all_to_all_single(incoming, sent.to(self._wire), rows_received, rows_sent, async_op=True)
        return partial(_wait, work, incoming, received)

    def start_all_gather(self, whole: Tensor, shard: Tensor) -> Wait:
        incoming = self._on_wire(whole)
        work = dist.all_gather(list(incoming.chunk(self.size)), shard.to(self._wire), async_op=True)
        return partial(_wait, work, incoming, whole)

    def encode(self, value: object) -> bytes:
        stream = io.BytesIO()
        TensorPickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
        return stream.getvalue()

    def from_rank(self, rank: int, value: T) -> T | None:
        """A copy of that rank's `value` on every rank, that one too. None if it cannot be sent."""
        try:
            encoded = self.encode(value) if self.rank == rank else None
        except (pickle.PicklingError, AttributeError, TypeError):
            encoded = None
        encoded = self.gather("an item for all ranks", encoded)[rank]
        return None if encoded is None else self.decode(encoded)

    def decode(self, content: bytes) -> Any:
        return pickle.loads(content)  # from this run's own ranks, never from a file

    def _exchange(self, message: bytes) -> tuple[Any, Any]:
        if self._error_in_update:
            raise ToolkitError(
                f"The experiment caught an error from learner.update ({self._error_in_update}), but several ranks "
                "cannot go on after one, since only some may have met it. Check the batch before the update, or catch "
                "the error inside the loss function."
            )
        gather_bytes = self.hub.gather if self.hub else self._gather_over_gloo
        purposes, values = zip(*map(self.decode, gather_bytes(message)), strict=True)
        return purposes, values

    def _on_wire(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.device == self._wire else torch.empty_like(tensor, device=self._wire)

    def _gather_over_gloo(self, message: bytes) -> list[bytes]:
        message = len(message).to_bytes(_LENGTH_BYTES) + message
        heads = self._gather_padded(message[:_SHORT_MESSAGE], _SHORT_MESSAGE)
        ends = [_LENGTH_BYTES + int.from_bytes(head[:_LENGTH_BYTES]) for head in heads]
        if max(ends) > _SHORT_MESSAGE:
            heads = self._gather_padded(message, max(ends))
        return [head[_LENGTH_BYTES:end] for head, end in zip(heads, ends, strict=True)]

    def _gather_padded(self, message: bytes, size: int) -> list[bytes]:
        """Bruck's all-gather takes log2 of the rank count in steps, where gloo's ring takes the count itself."""
        rows = torch.empty(self.size, size, dtype=torch.uint8)
        rows[0] = torch.frombuffer(bytearray(message.ljust(size, b"\0")), dtype=torch.uint8)
        for distance in (2**power for power in range((self.size - 1).bit_length())):
            count = min(distance, self.size - distance)
            sending = dist.isend(rows[:count], (self.rank - distance) % self.size)
            dist.recv(rows[distance : distance + count], (self.rank + distance) % self.size)
            assert sending is not None
            sending.wait()
        return [each.tobytes() for each in rows.roll(self.rank, 0).numpy()]


def _requests(purposes: tuple[str | None, ...], values: tuple[T, ...]) -> list[T | None]:
    return [value if purpose is None else None for purpose, value in zip(purposes, values, strict=True)]


def _wait(work: Any, incoming: Tensor, destination: Tensor) -> None:
    work.wait()
    if incoming is not destination:
        destination.copy_(incoming)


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
    if not torch.cuda.is_available():
        raise ToolkitError(
            f"A GPU is present, but torch (CUDA {torch.version.cuda}) cannot use it. "
            "Update the NVIDIA driver, or pass device=cpu."
        )
    uuids = (str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count()))
    store.set(f"gpus/{rank}", " ".join(uuids))
    visible = [store.get(f"gpus/{each}").decode().split() for each in range(job.world_size)]
    chosen = assign_gpus(visible, job.keys.share_gpus)
    torch.cuda.set_device(chosen[rank])
    card = torch.cuda.get_device_properties(chosen[rank])
    return torch.device("cuda", chosen[rank]), nccl_can_join(store, rank, job.world_size, card)


class TensorPickler(pickle.Pickler):
    """Sends a tensor's elements and not its whole storage, and lands a GPU's tensor on the receiver's own GPU."""

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return NotImplemented
        return _rebuild_tensor, (as_bytes(value).cpu().numpy(), value.dtype, tuple(value.shape), value.device.type)


def _rebuild_tensor(content: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...], device_type: str) -> Tensor:
    return from_bytes(torch.from_numpy(content), dtype, shape, device_type)
