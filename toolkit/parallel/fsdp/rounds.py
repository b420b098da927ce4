"""Sum an update's gradients in the fixed tree, with each rank holding only its part of them.

In round r, rank k runs micro-batch r * ranks + k. So a rank gets its part of the leaves from left to right, and never
holds more than one partial sum for each level of the tree. A machine's ranks have neighbouring leaves, which they add
up as far as the tree allows before anything crosses the network.
"""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, nn

from toolkit.errors import ToolkitError
from toolkit.parallel.fsdp.blocks import Block
from toolkit.parallel.fsdp.flat import Flat
from toolkit.parallel.fsdp.requests import ShardedWorld
from toolkit.parallel.fsdp.sharder import Sharder
from toolkit.parallel.routes import Journey, advance, complete, routes_of
from toolkit.parallel.tree_sum import Node, Plan, subtrees
from toolkit.parallel.world import World
from toolkit.system.pytorch import base_of, copy_each, leaves_of

# Small gradients travel together, up to this many bytes.
_LARGEST_JOINED = 2**22


class RoundRobinWorld(ShardedWorld):
    """Sharded gradients must reach their ranks in order, so the work is dealt one item at a time."""

    def share(self, count: int, rank: int | None = None) -> range:
        return range(self.rank if rank is None else rank, count, self.size)


class RunningSum:
    """The fixed tree's sum, for subtrees that arrive from left to right."""

    def __init__(self, count: int) -> None:
        self._root = (0, count)
        # The finished subtrees that still wait for a sibling.
        self._sums: list[tuple[Node, Tensor]] = []

    def add(self, sums: dict[Node, Tensor]) -> None:
        """They cover the next leaves, and are used up."""
        for first, end in sorted(sums):
            total = sums[first, end]
            while self._sums and len(subtrees(self._root, range(self._sums[-1][0][0], end))) == 1:
                (first, _), left = self._sums.pop()
                total = left.add_(total)
            self._sums.append(((first, end), total))
        # A row would keep all of the rows alive.
        self._sums = [(node, total if base_of(total) is total else total.clone()) for node, total in self._sums]

    def result(self) -> Tensor:
        ((_, total),) = self._sums
        return total


class Rounds:
    def __init__(self, sharder: Sharder, world: World, trainable: list[nn.Parameter], count: int) -> None:
        self._sharder, self._world, self._count = sharder, world, count
        self._trainable = {id(each) for each in trainable}
        self._blocks = sorted(sharder.blocks_of(trainable), key=lambda block: -block.number)
        self._sums = {
            flat: RunningSum(count)
            for block in self._blocks
            for flat in block.flats
            if any(id(each) in self._trainable for each in flat.parameters)
        }
        self._touched: set[int] = set()
        self._plan: Plan  # of the present round
        self._under_way: list[Journey[None]] = []
        self.is_descending = False
        self._unsent = self._finished = 0
        self._uses: Counter[Block] = Counter()
        # For each block, the parameters whose gradient has yet to come in this backward pass.
        self._awaited: dict[Block, set[int]] = {}

    def run(self, loss_of: Callable[[int], Tensor | None]) -> None:
        world = self._world
        for first in range(0, self._count, world.size):
            shares = [range(index, min(index + 1, self._count)) for index in range(first, first + world.size)]
            self._plan = Plan(self._count, shares, world.machines)
            self._unsent, self._finished = sum(1 << block.number for block in self._blocks), 0
            self.is_descending, self._uses, self._sharder.backward = False, Counter(), self
            loss = loss_of(first + world.rank) if shares[world.rank] else None
            self._sharder.stop_refusing_edits()
            if loss is not None and loss.requires_grad:
                self._expect_gradients_of(loss)
                loss.backward()
            self._finished, self._awaited = self._unsent, {}
            self._sharder.ask_until(lambda: not self._unsent)
            self._sharder.backward = None
            self._sharder.forget_casts()
        complete(self._under_way)

    def totals(self) -> dict[Flat, tuple[Tensor, list[bool]]]:
        """This rank's part of each flat's gradient, and for each parameter whether any micro-batch reached it."""
        mine = [[id(each) in self._touched for each in flat.parameters] for flat in self._sums]
        by_flat = zip(*self._world.gather("the gradient's sum", mine), strict=True)
        return {
            flat: (total.result(), [any(flags) for flags in zip(*by_rank, strict=True)])
            for (flat, total), by_rank in zip(self._sums.items(), by_flat, strict=True)
        }

    def note_use(self, block: Block) -> None:
        self._uses[block] += not self.is_descending

    def note_gradient(self, parameter: Tensor) -> None:
        block = self._sharder.block_of(parameter)
        if block is None or id(parameter) not in self._trainable:
            parameter.grad = None
        elif not self._unsent >> block.number & 1:
            raise ToolkitError(
                f"The gradient of '{block.name}' comes in several backward passes, and its first part has been sent. "
                "Pass use_reentrant=False to torch's checkpoint, and leave `backward` to learner.update."
            )
        elif block in self._awaited:
            self._awaited[block].discard(id(parameter))
            if not self._awaited[block]:
                self._finished |= 1 << block.number

    def finished(self) -> int:
        return self._finished & self._unsent

    def send(self, finished: int) -> None:
        self._unsent &= ~finished
        flats = [flat for block in self._blocks if finished >> block.number & 1 for flat in block.flats]
        waiting: list[Flat] = []
        for flat in (each for each in flats if each in self._sums):
            size = sum(each.values.nbytes for each in (*waiting, flat)) * self._world.size
            if waiting and (size > _LARGEST_JOINED or flat.values.dtype != waiting[0].values.dtype):
                self._exchange(waiting)
                waiting = []
            waiting.append(flat)
        if waiting:
            self._exchange(waiting)

    def _expect_gradients_of(self, loss: Tensor) -> None:
        """A block that gets none is finished at once, and must not hold up the ranks on which it gets one."""
        reached, is_reentrant = leaves_of(loss)
        self.is_descending = True
        for block in self._blocks:
            # Reentrant checkpointing hides a part of the graph, and gives a gradient for each use.
            if is_reentrant and self._uses[block] != 1:
                continue
            own = {id(each) for each in block.parameters} & self._trainable
            self._awaited[block] = own if is_reentrant else own & reached
            if not self._awaited[block]:
                self._finished |= 1 << block.number

    def _exchange(self, flats: list[Flat]) -> None:
        # The earlier ones go first, so that their memory is free, and a flat's rounds arrive in their order.
        self._under_way = advance([*self._under_way, self._travel(flats)])

    def _travel(self, flats: list[Flat]) -> Journey[None]:
        sums, _ = yield from routes_of(self._world).scatter(self._plan, self._rows_of(flats))
        parts = {node: total.split([len(each.values) for each in flats]) for node, total in sums.items()}
        for place, flat in enumerate(flats):
            self._sums[flat].add({node: by_flat[place] for node, by_flat in parts.items()})

    def _rows_of(self, flats: list[Flat]) -> Tensor:
        """One with each rank's parts of the gradients side by side, or none if this rank is idle in this round."""
        size = self._world.size
        if not self._plan.of_rank[self._world.rank]:
            return flats[0].values.new_empty(0, size * sum(len(each.values) for each in flats))
        wholes = [self._take_gradients(each).view(size, -1) for each in flats]
        return (wholes[0] if len(wholes) == 1 else torch.cat(wholes, 1)).view(1, -1)

    @torch.no_grad()
    def _take_gradients(self, flat: Flat) -> Tensor:
        whole, views, gradients = flat.new_whole(), [], []
        for parameter, view in zip(flat.parameters, flat.views_of(whole), strict=True):
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:
                # Adding -0.0 changes no bit of any number, just as a skipped addition does.
                view.fill_(complex(-0.0, -0.0) if view.is_complex() else -0.0)
            else:
                self._touched.add(id(parameter))
                views.append(view)
                gradients.append(gradient.to_dense() if gradient.is_sparse else gradient)
        if views:
            copy_each(views, gradients)
        return whole
