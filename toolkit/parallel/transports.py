"""How a bucket travels: each rank adds up one shard of everyone's rows, and all ranks get that total."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from toolkit.parallel.world import Hub, Wait, World

# Given one shard of every rank's rows, in rank order, it returns their total, which it has put in the first.
AddUp = Callable[[list[Tensor]], Tensor]


class Transport(Protocol):
    """All ranks must make the same calls in the same order."""

    def allocate(self, width: int, dtype: torch.dtype) -> Tensor:
        """A row for each of this rank's subtrees, and at least one."""

    def start(self, rows: Tensor) -> None:
        """Send a bucket on its way."""

    def finish(self, rows: Tensor, stats: Tensor) -> Tensor:
        """Send the last bucket, and put each bucket's total in its first row. Returns every rank's stats."""


def make_transport(world: World, heights: list[int], add_up: AddUp) -> Transport:
    """`heights` are the numbers of each rank's rows."""
    if world.hub and world.device.type == "cpu":
        return SharedMemory(world, world.hub, heights, add_up)
    return Network(world, heights, add_up)


class Network:
    """An all-to-all and an all-gather for each bucket, which run while the backward pass goes on."""

    def __init__(self, world: World, heights: list[int], add_up: AddUp) -> None:
        self._world, self._heights, self._add_up = world, heights, add_up
        self._arriving: tuple[Tensor, list[Tensor], Wait] | None = None
        self._gathering: Wait | None = None

    def allocate(self, width: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(max(1, self._heights[self._world.rank]), width, dtype=dtype, device=self._world.device)

    def start(self, rows: Tensor) -> None:
        self._scatter(rows, rows.new_empty(0, dtype=torch.uint8))

    def finish(self, rows: Tensor, stats: Tensor) -> Tensor:
        all_stats = self._scatter(rows, stats)
        self._add_up_and_share()
        self._end_gathering()
        return torch.stack(all_stats)

    def _scatter(self, rows: Tensor, stats: Tensor) -> list[Tensor]:
        size, own, shard = self._world.size, self._heights[self._world.rank], rows[0].nbytes // self._world.size
        sent = rows.view(torch.uint8)[:own].view(own, size, shard).transpose(0, 1).reshape(size, own * shard)
        sent = torch.cat([sent, stats.expand(size, -1)], 1) if len(stats) else sent
        lengths = [height * shard + len(stats) for height in self._heights]
        received = sent.new_empty(sum(lengths))
        wait = self._world.start_all_to_all(received, sent.flatten(), lengths, [sent.shape[1]] * size)
        # The bucket before this one has had its time to arrive. A fixed order keeps the ranks' collectives matched.
        self._add_up_and_share()
        by_rank = [
            message.split([shard] * height + [len(stats)])
            for message, height in zip(received.split(lengths), self._heights, strict=True)
        ]
        self._arriving = rows, [each.view(rows.dtype) for parts in by_rank for each in parts[:-1]], wait
        return [parts[-1] for parts in by_rank]

    def _add_up_and_share(self) -> None:
        if self._arriving:
            (rows, shards, wait), self._arriving = self._arriving, None
            wait()
            total = self._add_up(shards)
            self._end_gathering()  # so that only a few buckets' messages are held at a time
            self._gathering = self._world.start_all_gather(rows[0].view(torch.uint8), total.view(torch.uint8))

    def _end_gathering(self) -> None:
        if self._gathering:
            self._gathering()
        self._gathering = None


class SharedMemory:
    """For CPU ranks of one launcher. They see each other's rows, and have no idle processor to overlap with."""

    def __init__(self, world: World, hub: Hub, heights: list[int], add_up: AddUp) -> None:
        self._world, self._hub, self._heights, self._add_up = world, hub, heights, add_up
        # For each bucket, this rank's columns of every subtree's row, and of the other ranks' first rows.
        self._columns: list[tuple[list[Tensor], list[Tensor]]] = []
        self._all_stats = torch.empty(0, 0)

    def allocate(self, width: int, dtype: torch.dtype) -> Tensor:
        heights = [max(1, own) for own in self._heights]
        everyones: tuple[Tensor, ...] = self._zeros(sum(heights), width, dtype).split(heights)
        columns = [rows.chunk(self._world.size, 1)[self._world.rank] for rows in everyones]
        shards = [row for own, rows in zip(self._heights, columns, strict=True) for row in rows[:own]]
        self._columns.append((shards, [rows[0] for rows in columns[1:]]))
        return everyones[self._world.rank]

    def start(self, rows: Tensor) -> None:
        pass

    def finish(self, rows: Tensor, stats: Tensor) -> Tensor:
        if self._all_stats.shape[1] != len(stats):
            self._all_stats = self._zeros(self._world.size, len(stats), torch.uint8)
        self._all_stats[self._world.rank] = stats
        self._hub.barrier()
        for shards, first_rows in self._columns:  # each rank has columns of its own, so none needs a lock
            total = self._add_up(shards)  # in rank 0's first row
            for row in first_rows:
                row.copy_(total)
        all_stats = self._all_stats.clone()
        self._hub.barrier()
        return all_stats

    def _zeros(self, height: int, width: int, dtype: torch.dtype) -> Tensor:
        return torch.frombuffer(self._hub.shared_zeros(height * width * dtype.itemsize), dtype=dtype).view(height, -1)
