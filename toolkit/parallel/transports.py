"""How a bucket travels: each rank adds up one shard of everyone's rows, and all ranks get that total."""

from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from toolkit.parallel.routes import Journey, advance, complete, routes_of
from toolkit.parallel.world import Hub, World

if TYPE_CHECKING:
    from toolkit.parallel.tree_sum import Node, Plan

# Stats ride with a bucket at the price of a copy of it. On a CPU, a collective of their own soon costs less.
_MOST_BYTES_TO_COPY = 2**20
# If a rank can receive everyone's rows within this, the bytes cost less than a second collective would.
_MOST_BYTES_FOR_ONE_HOP = 2**20


class Transport(Protocol):
    """All ranks must make the same calls in the same order."""

    def allocate(self, width: int, dtype: torch.dtype) -> Tensor:
        """A row for each of this rank's subtrees, and at least one."""

    def start(self, rows: Tensor) -> None:
        """Send a bucket on its way."""

    def finish(self, rows: Tensor, stats: Tensor) -> Tensor:
        """Send the last bucket, and put each bucket's total in its first row. Returns every rank's stats."""


def make_transport(world: World, plan: "Plan") -> Transport:
    if world.hub and world.device.type == "cpu" and len(world.machines) == 1:
        return SharedMemory(world, world.hub, plan)
    return Network(world, plan)


class Network:
    """Each bucket is scattered and gathered in a few collectives, which run while the backward pass goes on."""

    def __init__(self, world: World, plan: "Plan") -> None:
        self._world, self._plan, self._routes = world, plan, routes_of(world)
        self._height = len(plan.of_rank[world.rank])
        self._under_way: list[Journey[None]] = []
        self._all_stats: list[Tensor] = []

    def allocate(self, width: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(max(1, self._height), width, dtype=dtype, device=self._world.device)

    def start(self, rows: Tensor, stats: Tensor | None = None) -> None:
        # The earlier buckets have had their time to arrive, and only a few buckets' messages are held at a time.
        self._under_way = advance([self._travel(rows, stats), *self._under_way])

    def finish(self, rows: Tensor, stats: Tensor) -> Tensor:
        if rows.is_cpu and rows[0].nbytes > _MOST_BYTES_TO_COPY:
            self.start(rows)
            self._world.all_gather(everyones := stats.new_empty(self._world.size * len(stats)), stats)
            self._all_stats = list(everyones.chunk(self._world.size))
        else:
            self.start(rows, stats)
        complete(self._under_way)
        all_stats, self._all_stats, self._under_way = self._all_stats, [], []
        return torch.stack(all_stats)

    def _travel(self, rows: Tensor, stats: Tensor | None) -> Journey[None]:
        is_small = rows[0].nbytes * sum(map(len, self._plan.of_rank)) <= _MOST_BYTES_FOR_ONE_HOP
        route = self._routes.spread if is_small else self._routes.scatter
        sums, all_stats = yield from route(self._plan, rows[: self._height], stats)
        if stats is not None:
            self._all_stats = all_stats
        total = self._plan.add_up(self._plan.root, sums)
        if is_small:
            rows[0].copy_(total)
        else:
            yield from self._routes.gather(rows[0], total)


class SharedMemory:
    """For CPU ranks of one launcher. They see each other's rows, and have no idle processor to overlap with."""

    def __init__(self, world: World, hub: Hub, plan: "Plan") -> None:
        self._world, self._hub, self._plan = world, hub, plan
        # For each bucket, this rank's columns of every subtree's row, and of the other ranks' first rows.
        self._columns: list[tuple[dict[Node, Tensor], list[Tensor]]] = []
        self._all_stats = torch.empty(0, 0, device="cpu")

    def allocate(self, width: int, dtype: torch.dtype) -> Tensor:
        heights = [max(1, len(nodes)) for nodes in self._plan.of_rank]
        everyones: tuple[Tensor, ...] = self._zeros(sum(heights), width, dtype).split(heights)
        columns = [rows.chunk(self._world.size, 1)[self._world.rank] for rows in everyones]
        by_rank = zip(self._plan.of_rank, columns, strict=True)
        shards = {node: rows[row] for nodes, rows in by_rank for row, node in enumerate(nodes)}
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
            total = self._plan.add_up(self._plan.root, shards)  # in rank 0's first row
            for row in first_rows:
                row.copy_(total)
        all_stats = self._all_stats.clone()
        self._hub.barrier()
        return all_stats

    def _zeros(self, height: int, width: int, dtype: torch.dtype) -> Tensor:
        return torch.frombuffer(self._hub.shared_zeros(height * width * dtype.itemsize), dtype=dtype).view(height, -1)
