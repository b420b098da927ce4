"""The ways on which shards travel between ranks, chosen so that few bytes cross from one machine to another.

Rank s owns shard s. On each machine one rank is that shard's relay: it adds up what its machine has of the shard and
sends the sums to the owner, and it takes the finished shard from the owner and hands it round its machine.

Each hop is a collective of all ranks, so there is one process group, with one order of calls.
"""

from collections.abc import Generator
from functools import cache
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from toolkit.core.device import start_aside
from toolkit.parallel.world import Wait, World

if TYPE_CHECKING:
    from toolkit.parallel.tree_sum import Node, Plan

T = TypeVar("T")
# It yields whenever it has started a collective, which it waits for as it is advanced. All ranks must advance their
# journeys in the same order.
Journey = Generator[None, None, T]
# A gather through relays sends (machines - 1) / machines of the whole from each machine, and the backend's ring nearly
# all of it. With more machines, that saves too little to pay for two more copies.
_MOST_MACHINES_FOR_RELAYED_GATHERS = 4


def advance(journeys: list[Journey[None]]) -> list[Journey[None]]:
    """Take each one hop further, in this order. Returns those that are still under way."""
    return [each for each in journeys if next(each, each) is None]


def complete(journeys: list[Journey[None]]) -> None:
    while journeys:
        journeys = advance(journeys)


class Routes:
    def __init__(self, world: World) -> None:
        self._world, machines = world, world.machines
        places = {rank: place for place, rank in enumerate(rank for ranks in machines for rank in ranks)}

        def relay(ranks: list[int], shard: int) -> int:
            """An owner is its own relay. Between like machines, a GPU talks only to those in the same slot."""
            return ranks[(places[shard] - places[ranks[0]]) % len(ranks)]

        self._machine, neighbours = next(each for each in enumerate(machines) if world.rank in each[1])
        # For each machine the relay of this rank's shard, and for each rank of this machine the shards that it relays.
        self._relays = [relay(ranks, world.rank) for ranks in machines]
        self._shards_of: dict[int, list[int]] = {rank: [] for rank in neighbours}
        for shard in range(world.size):
            self._shards_of[relay(neighbours, shard)].append(shard)
        self._own_shards = self._shards_of[world.rank]
        self._by_relay = [shard for shards in self._shards_of.values() for shard in shards]
        self._relays_gathers = 1 < len(machines) <= _MOST_MACHINES_FOR_RELAYED_GATHERS and len(machines) < world.size

    def scatter(
        self, plan: "Plan", rows: Tensor, note: Tensor | None = None
    ) -> Journey[tuple[dict["Node", Tensor], list[Tensor]]]:
        """`rows` are the sums of this rank's subtrees. A `note` has as many bytes on every rank, and goes to all.

        Returns this rank's shard of sums that cover the same micro-batches as all ranks' rows, and every rank's note.
        """
        size, width = self._world.size, rows.shape[1] // self._world.size
        rows = rows.view(len(rows), size, width).transpose(0, 1)
        owners, senders = list(range(size)), dict(enumerate(plan.of_rank))
        if plan.adds_within_machines:
            adding = self._add_within_machine(plan, rows)
            del rows  # here and below, so that a message's memory goes once it has been sent
            rows = yield from adding
            owners, senders = self._own_shards, dict(zip(self._relays, plan.of_machine, strict=True))
        expected = {rank: len(nodes) * width for rank, nodes in senders.items()}
        hop = self._hop(rows, dict.fromkeys(owners, rows.shape[1] * width), expected, note)
        del rows
        arrived, notes = yield from hop
        nodes = [node for rank in sorted(senders) for node in senders[rank]]
        sums = [row for message in arrived for row in message.view(-1, width)]
        return dict(zip(nodes, sums, strict=True)), notes

    def spread(
        self, plan: "Plan", rows: Tensor, note: Tensor | None = None
    ) -> Journey[tuple[dict["Node", Tensor], list[Tensor]]]:
        """As `scatter`, but every rank gets the whole rows. That needs no gather, at the price of more bytes."""
        size, width = self._world.size, rows.shape[1]
        expected = {rank: len(nodes) * width for rank, nodes in enumerate(plan.of_rank)}
        to_all = dict.fromkeys(range(size), rows.numel())
        arrived, notes = yield from self._hop(rows.expand(size, -1, -1), to_all, expected, note)
        sums = [row for message in arrived for row in message.view(-1, width)]
        return dict(zip((node for nodes in plan.of_rank for node in nodes), sums, strict=True)), notes

    def gather(self, whole: Tensor, shard: Tensor) -> Journey[None]:
        """Fill `whole` with every rank's `shard`."""
        whole, shard, width = whole.view(torch.uint8), shard.view(torch.uint8), shard.nbytes
        if not (self._relays_gathers and width):
            wait = self._world.start_all_gather(whole, shard)
            yield
            wait()
            return
        to_relays, from_owners = dict.fromkeys(self._relays, width), dict.fromkeys(self._own_shards, width)
        copies = shard.to(whole.device).expand(len(to_relays), -1)  # ZeRO may keep a shard on the host
        own, _ = yield from self._hop(copies, to_relays, from_owners)
        relayed = {rank: len(shards) * width for rank, shards in self._shards_of.items()}
        to_neighbours = dict.fromkeys(relayed, len(own) * width)
        arrived, _ = yield from self._hop(torch.cat(own * len(relayed)), to_neighbours, relayed)
        by_owner = dict(zip(self._by_relay, (part for each in arrived for part in each.split(width)), strict=True))
        torch.cat([by_owner[rank] for rank in range(self._world.size)], out=whole)

    def start_gather(self, whole: Tensor, shard: Tensor) -> Wait:
        """`gather`, for ranks that may wait for it at different times."""
        if not self._relays_gathers:
            return self._world.start_all_gather(whole, shard)
        return start_aside(lambda: complete([self.gather(whole, shard)]), self._world.device)

    def _add_within_machine(self, plan: "Plan", by_shard: Tensor) -> Journey[Tensor]:
        """From this rank's sums for all shards, to its machine's sums for the shards that it relays."""
        (_, height, width), dtype, count = by_shard.shape, by_shard.dtype, len(self._own_shards)
        to_relays = {rank: len(shards) * height * width for rank, shards in self._shards_of.items()}
        expected = {rank: count * len(plan.of_rank[rank]) * width for rank in self._shards_of}
        hop = self._hop(torch.stack([by_shard[shard] for shard in self._by_relay]), to_relays, expected)
        del by_shard
        arrived, _ = yield from hop
        nodes = [node for rank in self._shards_of for node in plan.of_rank[rank]]
        sums = [each for message in arrived for each in message.view(count, -1, width).unbind(1)]
        known = dict(zip(nodes, sums, strict=True))
        totals = [plan.add_up(node, known) for node in plan.of_machine[self._machine]]
        if not totals:  # the whole machine is idle
            return torch.empty(count, 0, width, dtype=dtype, device=self._world.device)
        return torch.stack(totals, 1)

    def _hop(
        self, sent: Tensor, to: dict[int, int], expected: dict[int, int], note: Tensor | None = None
    ) -> Journey[tuple[list[Tensor], list[Tensor]]]:
        """One all-to-all. `sent` has the messages in rank order, and `to` and `expected` give each rank's elements.

        Returns the messages that are not empty, in rank order, and every rank's note.
        """
        ranks, dtype, extra = range(self._world.size), sent.dtype, 0 if note is None else len(note)
        outgoing, incoming = ([each.get(rank, 0) * dtype.itemsize for rank in ranks] for each in (to, expected))
        sent = sent.contiguous().view(-1).view(torch.uint8)
        if note is not None:
            sent = torch.cat([part for message in sent.split(outgoing) for part in (message, note)])
        received = sent.new_empty(sum(incoming) + extra * len(ranks))
        wait = self._world.start_all_to_all(
            received, sent, [each + extra for each in incoming], [each + extra for each in outgoing]
        )
        del sent
        yield
        wait()
        parts = received.split([length for each in incoming for length in (each, extra)])
        return [each.view(dtype) for each in parts[::2] if len(each)], list(parts[1::2])


@cache
def routes_of(world: World) -> Routes:
    return Routes(world)
