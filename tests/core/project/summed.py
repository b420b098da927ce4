"""The exchange, in many small buckets and over each transport, against the tree's sum made in one process."""

import itertools

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from toolkit.parallel import transports
from toolkit.parallel.stats import DeviceStats
from toolkit.parallel.tree_sum import TreeSum, fold
from toolkit.parallel.world import World

# A bound method of torch's, so that no check sees the memory, as none sees a CUDA graph's.
WRITE = torch.zeros(9).copy_


class ReusingMemory(torch.autograd.Function):
    """Writes each pass's gradient to the same place, as a CUDA graph does."""

    @staticmethod
    def forward(context, x, shift):
        return x + shift

    @staticmethod
    def backward(context, gradient):
        return gradient, WRITE(gradient.sum(0)).detach()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.unused = nn.Linear(9, 1), nn.Linear(9, 9)  # not in their order of use
        self.table, self.wide = nn.Embedding(2000, 9, sparse=True), nn.Linear(9, 9).double()
        self.first, self.shared, self.sometimes = (nn.Linear(9, 9) for _ in range(3))
        self.shift, self.empty = nn.Parameter(torch.zeros(9)), nn.Parameter(torch.zeros(0))

    def forward(self, step, index):
        generator = torch.Generator().manual_seed(100 * step + index)
        x = torch.randn(4, 9, generator=generator) + self.table(torch.randint(5, (4,), generator=generator))
        # From step 3 on the shared layer's gradient grows twice, which no earlier pass has shown.
        x = checkpoint(self.shared, x, use_reentrant=True) if step >= 3 else x
        x = self.first(self.wide(x.double()).float()).tanh()
        x = self.sometimes(x) if (step + index) % 5 == 0 else x
        x = checkpoint(self.shared, ReusingMemory.apply(x, self.shift), use_reentrant=True)
        return self.head(x).square().mean() + self.empty.sum()


def in_one_process(parameters, backward, count):
    def leaf(node):
        backward(node[0])
        gradients = [None if each.grad is None else each.grad.to_dense().clone() for each in parameters]
        for each in parameters:
            each.grad = None
        return gradients

    def add(left, right):
        return [b if a is None else a if b is None else a + b for a, b in zip(left, right, strict=True)]

    return fold((0, count), (), leaf, add)


def bits(gradients):
    return [None if each is None else each.numpy().tobytes() for each in gradients]


def main(run):
    """Returns, for each step with seven micro-batches, how many buckets left within a backward pass, and in all."""
    ours, model = run._context.world, Net()
    network = World(ours.rank, ours.size, ours.device, False, None)
    machines = World(ours.rank, ours.size, ours.device, False, None)
    machines.machines = [[0], [1, 2]]
    alone = World(0, 1, ours.device, False, None)
    parameters, sent, traffic = list(model.parameters()), [], []

    def all_to_all(*arguments, usual=network.start_all_to_all):
        sent.append(torch._C._current_graph_task_id() >= 0)
        return usual(*arguments)

    network.start_all_to_all = all_to_all
    ways = [(alone, 0), (ours, 0), *itertools.product((network, machines), (0, 2**20))]
    for (world, one_hop), count in itertools.product(ways, (1, 2, 7)):
        transports._MOST_BYTES_FOR_ONE_HOP = one_hop
        summed = TreeSum(parameters, count, world, bucket_bytes=300)
        for step in range(6):

            def backward(index, step=step):
                if (step, index) != (5, 2):  # a micro-batch of no weight
                    model(step, index).backward()

            def measure(gradients):
                return [torch.tensor(sum(each is not None for each in gradients))]

            sent.clear()
            model.zero_grad()
            expected = [each if each is None else 2 * each for each in in_one_process(parameters, backward, count)]
            summed.add_own(backward)
            # The report of step 2 outgrows its envelope.
            length = 500 if step == 2 else step
            report = DeviceStats(f"rank {world.rank}", torch.full((length,), world.rank / 3, dtype=torch.float64))
            readings, (measured,) = summed.finish(report, lambda totals: torch._foreach_mul_(totals, 2), measure)
            assert bits(each.grad for each in parameters) == bits(expected), (world.hub, count, step)
            assert measured == measure(expected)[0]
            assert [(each.facts, each.numbers) for each in readings] == [
                (f"rank {rank}", [rank / 3] * length) for rank in range(world.size)
            ]
            if world is network and count == 7 and not one_hop:
                traffic.append((sum(sent), len(sent)))
    return traffic
