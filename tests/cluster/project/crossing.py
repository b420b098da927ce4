"""Each rank notes, step by step, the bytes that it sends to other machines."""

import itertools
from pathlib import Path

import torch
from torch import nn

from toolkit.parallel.fsdp import sharder


def watch(world, note):
    neighbours = next(ranks for ranks in world.machines if world.rank in ranks)

    def all_to_all(received, sent, expected, lengths, usual=world.start_all_to_all):
        note(sent.element_size() * sum(length for rank, length in enumerate(lengths) if rank not in neighbours))
        return usual(received, sent, expected, lengths)

    def all_gather(whole, shard, usual=world.start_all_gather):
        """It is a ring."""
        note(0 if (world.rank + 1) % world.size in neighbours else whole.nbytes - shard.nbytes)
        return usual(whole, shard)

    world.start_all_to_all, world.start_all_gather = all_to_all, all_gather


def on_the_wire():
    """Linux's own count, in both directions."""
    counters = [line.split() for line in Path("/proc/self/net/dev").read_text().splitlines() if " wire:" in line]
    return sum(int(each[1]) + int(each[9]) for each in counters)


def main(run):
    config, world = run.config, run._context.world
    if config.machines:
        ranks = iter(range(world.size))
        world.machines = [list(itertools.islice(ranks, size)) for size in config.machines]
    sharder.LEAST_SPARE = 0  # so that a small model's blocks are gathered as often as a large one's

    def note(word):
        with Path(run.output_dir, f"crossed-{world.rank}").open("a") as file:
            print(word, file=file)

    watch(world, note)
    model = nn.Sequential(*(nn.Linear(config.width, config.width, bias=False) for _ in range(config.layers)))
    learner = run.learner("model", model, lambda parameters: torch.optim.AdamW(parameters), clip=0.01)
    data = run.loader(torch.randn(256, config.width), 2 * config.micro_batches, 2)
    for _ in run.steps(config.steps):
        note(f"step {on_the_wire()}")
        run.log(learner.update(lambda model, x: (model(x) - x).square().mean(), next(data)))
