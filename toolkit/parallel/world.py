"""The ranks of a run, and how they exchange bytes. No collective here adds numbers."""

import io
import marshal
import mmap
import os
import pickle
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeGuard, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from toolkit.core.tensors import Layout, Packing, as_bytes, from_bytes
from toolkit.errors import ToolkitError
from toolkit.system.linux import memory_file

T = TypeVar("T")
# Waits for a collective that is under way. Under NCCL it is the device that waits, and not the host.
Wait = Callable[[], None]

# Most messages fit in one collective of this size; a longer one takes a second.
SHORT_MESSAGE = 1024
_LENGTH_BYTES = 8
# The tag that keeps shards apart from short messages.
_SHARDS = 1


def share_of(count: int, rank: int, world_size: int) -> range:
    """A rank's contiguous run of `count` items. Rounding up gives rank 0 the first item, even among idle ranks."""
    return range(-(-count * rank // world_size), -(-count * (rank + 1) // world_size))


class World:
    def __init__(self, rank: int, size: int, device: torch.device, uses_nccl: bool, hub: "Hub | None") -> None:
        self.rank, self.size, self.device = rank, size, device
        self.uses_nccl, self.hub = uses_nccl, hub
        # Each machine's ranks. It decides the way that bytes take, and never a result.
        self.machines = [list(range(size))]
        self._error_in_update: str | None = None
        self._wire = device if uses_nccl else torch.device("cpu")

    def leave(self) -> None:
        dist.destroy_process_group()

    def share(self, count: int, rank: int | None = None) -> range:
        """Which of `count` micro-batches or items a rank works on; by default, this one."""
        return share_of(count, self.rank if rank is None else rank, self.size)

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
        purposes, values = self._gather_pairs(purpose, value)
        for rank, other in enumerate(purposes):
            if other != purposes[0]:
                raise ToolkitError(
                    f"Rank 0 is at {purposes[0]} while rank {rank} is at {other}. All ranks must make the same "
                    "calls in the same order: look for one under 'if run.is_main'. To act on a clock, or on anything "
                    "else that ranks may see differently, pass it through run.broadcast."
                )
        return list(values)

    def broadcast(self, tensors: list[Tensor], layouts: list[Layout]) -> list[Tensor]:
        """Rank 0's `tensors`, whose dtypes and shapes every rank knows as `layouts`."""
        if self.size == 1 or not layouts:
            return tensors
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
        incoming, sent = self._on_wire(received), sent.to(self._wire)
        if not self.uses_nccl:
            works = self._send_directly(incoming.split(rows_received), sent.split(rows_sent))
            return partial(_wait, works, incoming, received)
        work = dist.all_to_all_single(incoming, sent, rows_received, rows_sent, async_op=True)
        return partial(_wait, [work], incoming, received)

    def start_all_gather(self, whole: Tensor, shard: Tensor) -> Wait:
        incoming = self._on_wire(whole)
        if not self.uses_nccl and len(self.machines) in (1, self.size):
            # gloo's all-gather copies all of it twice. Its ring saves bytes only where ranks share a machine's link.
            parts, copies = incoming.view(self.size, shard.numel()).unbind(), [shard.to(self._wire).reshape(-1)]
            return partial(_wait, self._send_directly(parts, copies * self.size), incoming, whole)
        # Given a list, NCCL would gather into a buffer of its own, and copy each rank's part from there.
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name before 2.13
        work = all_gather(incoming, shard.to(self._wire), async_op=True)
        return partial(_wait, [work], incoming, whole)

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

    def _gather_pairs(self, purpose: str, value: object) -> tuple[Any, Any]:
        """Every rank's purpose, and every rank's value."""
        return self._exchange(self.encode((purpose, value)))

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

    def _send_directly(self, incoming: Sequence[Tensor], outgoing: Sequence[Tensor]) -> list[Any]:
        """One message from and one to each rank. A collective of gloo's would first have to wake a thread."""
        others = [(self.rank + distance) % self.size for distance in range(1, self.size)]
        works = [dist.irecv(incoming[rank], rank, tag=_SHARDS) for rank in others if incoming[rank].numel()]
        works += [dist.isend(outgoing[rank], rank, tag=_SHARDS) for rank in others if outgoing[rank].numel()]
        if incoming[self.rank].data_ptr() != outgoing[self.rank].data_ptr():
            incoming[self.rank].copy_(outgoing[self.rank])
        return works

    def _on_wire(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.device == self._wire else torch.empty_like(tensor, device=self._wire)

    def _gather_over_gloo(self, message: bytes) -> list[bytes]:
        message = len(message).to_bytes(_LENGTH_BYTES) + message
        heads = self._gather_padded(message[:SHORT_MESSAGE], SHORT_MESSAGE)
        ends = [_LENGTH_BYTES + int.from_bytes(head[:_LENGTH_BYTES]) for head in heads]
        if max(ends) > SHORT_MESSAGE:
            heads = self._gather_padded(message, max(ends))
        return [head[_LENGTH_BYTES:end] for head, end in zip(heads, ends, strict=True)]

    def _gather_padded(self, message: bytes, size: int) -> list[bytes]:
        """Bruck's all-gather takes log2 of the rank count in steps, where gloo's ring takes the count itself."""
        rows = torch.empty(self.size, size, dtype=torch.uint8, device="cpu")
        rows[0] = torch.frombuffer(bytearray(message.ljust(size, b"\0")), dtype=torch.uint8)
        for distance in (2**power for power in range((self.size - 1).bit_length())):
            count = min(distance, self.size - distance)
            sending = dist.isend(rows[:count], (self.rank - distance) % self.size)
            dist.recv(rows[distance : distance + count], (self.rank + distance) % self.size)
            assert sending is not None
            sending.wait()
        return [each.tobytes() for each in rows.roll(self.rank, 0).numpy()]


class Hub:
    """The ranks that one launcher started talk over Unix sockets and share memory, far faster than over gloo's TCP.

    It is a star around rank 0. Its socket lies in the launcher's private folder, so no other user can reach it.
    """

    def __init__(self, scratch: Path, rank: int, size: int) -> None:
        self._rank = rank
        folder = os.open(scratch, os.O_RDONLY)
        address = f"/proc/self/fd/{folder}/hub"  # a socket's path may have only 107 bytes
        self._sockets = _accept(address, size) if rank == 0 else [_connect(address, rank)]
        os.close(folder)
        self._links = [Connection(os.dup(each.fileno())) for each in self._sockets]

    def gather(self, message: bytes) -> list[bytes]:
        if self._rank:
            self._links[0].send_bytes(message)
            everyone: list[bytes] = marshal.loads(self._links[0].recv_bytes())
            return everyone
        everyone = [message, *(link.recv_bytes() for link in self._links)]
        for link in self._links:
            link.send_bytes(marshal.dumps(everyone))
        return everyone

    def barrier(self) -> None:
        if self._rank:
            self._sockets[0].sendall(b"b")
        for each in self._sockets:
            if not each.recv(1):
                raise EOFError
        for each in [] if self._rank else self._sockets:
            each.sendall(b"b")

    def shared_zeros(self, size: int) -> mmap.mmap:
        """Memory that every rank sees. It takes none of /dev/shm, and goes when the last rank lets go of it."""
        if self._rank:
            descriptor = socket.recv_fds(self._sockets[0], 1, 1)[1][0]
        else:
            descriptor = memory_file("toolkit-gradients")
            os.ftruncate(descriptor, size)
            for each in self._sockets:
                socket.send_fds(each, [b"m"], [descriptor])
        try:
            return mmap.mmap(descriptor, size)
        finally:
            os.close(descriptor)


def _accept(address: str, size: int) -> list[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(size)
        sockets = [listener.accept()[0] for _ in range(size - 1)]
    return sorted(sockets, key=lambda each: each.recv(2, socket.MSG_WAITALL))


def _connect(address: str, rank: int) -> socket.socket:
    link = socket.socket(socket.AF_UNIX)
    while True:
        with suppress(FileNotFoundError, ConnectionRefusedError):
            link.connect(address)
            link.sendall(rank.to_bytes(2))
            return link
        time.sleep(0.002)


def _wait(works: list[Any], incoming: Tensor, destination: Tensor) -> None:
    while works:  # a second wait for a message would hang
        works.pop().wait()
    if incoming is not destination:
        destination.copy_(incoming)


class TensorPickler(pickle.Pickler):
    """Sends a tensor's elements and not its whole storage, and lands a GPU's tensor on the receiver's own GPU."""

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return NotImplemented
        return _rebuild_tensor, (as_bytes(value).cpu().numpy(), value.dtype, tuple(value.shape), value.device.type)


def _rebuild_tensor(content: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...], device_type: str) -> Tensor:
    return from_bytes(torch.from_numpy(content), dtype, shape, device_type)
