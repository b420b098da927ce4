"""Sum an update's gradients in the fixed tree, with each rank holding only its part of them.

In round r, rank k runs micro-batch r * ranks + k. So a rank gets its part of the leaves from left to right, and never
holds more than one partial sum for each level of the tree.
"""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from toolkit.errors import ToolkitError
from toolkit.runtime.distributed.world import World
from toolkit.runtime.sharding.block import Block
from toolkit.runtime.sharding.flat import Flat
from toolkit.runtime.sharding.running_sum import RunningSum
from toolkit.runtime.sharding.sharder import Sharder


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
        self._arrival: Callable[[], None] = lambda: None
        self.is_descending = False
        self._senders = self._unsent = self._finished = 0
        self._uses: Counter[Block] = Counter()
        # For each block, the parameters whose gradient has yet to come in this backward pass.
        self._awaited: dict[Block, set[int]] = {}

    def run(self, loss_of: Callable[[int], Tensor | None]) -> None:
        for first in range(0, self._count, self._world.size):
            self._senders = min(self._world.size, self._count - first)
            self._unsent, self._finished = sum(1 << block.number for block in self._blocks), 0
            self.is_descending, self._uses, self._sharder.backward = False, Counter(), self
            loss = loss_of(first + self._world.rank) if self._world.rank < self._senders else None
            self._sharder.stop_refusing_edits()
            if loss is not None and loss.requires_grad:
                self._expect_gradients_of(loss)
                loss.backward()
            self._finished, self._awaited = self._unsent, {}
            self._sharder.ask_until(lambda: not self._unsent)
            self._sharder.backward = None
            self._sharder.settle()
        self._receive()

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
        for block in self._blocks:
            for flat in block.flats if finished >> block.number & 1 else ():
                if flat in self._sums:
                    self._exchange(flat)

    def _expect_gradients_of(self, loss: Tensor) -> None:
        """A block that gets none is finished at once, and must not hold up the ranks on which it gets one."""
        reached, is_reentrant = _leaves_of(loss)
        self.is_descending = True
        for block in self._blocks:
            # Reentrant checkpointing hides a part of the graph, and gives a gradient for each use.
            if is_reentrant and self._uses[block] != 1:
                continue
            own = {id(each) for each in block.parameters} & self._trainable
            self._awaited[block] = own if is_reentrant else own & reached
            if not self._awaited[block]:
                self._finished |= 1 << block.number

    def _exchange(self, flat: Flat) -> None:
        self._receive()
        world, length, senders = self._world, len(flat.values), self._senders
        sent = self._take_gradients(flat) if world.rank < senders else flat.values[:0]
        received = flat.values.new_empty(senders * length)
        lengths = [length] * senders + [0] * (world.size - senders)
        wait = world.start_all_to_all(received, sent, lengths, [len(sent) // world.size] * world.size)

        def add_up() -> None:
            wait()
            self._sums[flat].add(received.view(senders, length))

        self._arrival = add_up

    def _receive(self) -> None:
        arrival, self._arrival = self._arrival, lambda: None
        arrival()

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
            torch._foreach_copy_(views, gradients)
        return whole


def _leaves_of(loss: Tensor) -> tuple[set[int], bool]:
    """The tensors that the backward pass will reach, and whether it starts further backward passes."""
    seen, waiting = {loss.grad_fn}, [loss.grad_fn]
    while waiting:
        for node, _ in getattr(waiting.pop(), "next_functions", ()):
            if node not in seen:
                seen.add(node)
                waiting.append(node)
    is_reentrant = any(isinstance(node, BackwardCFunction) and "Checkpoint" in type(node).__name__ for node in seen)
    return {id(getattr(node, "variable", loss)) for node in seen}, is_reentrant
