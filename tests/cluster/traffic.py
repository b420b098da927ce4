"""What project/crossing.py has noted of its second step, as multiples of the gradient's size."""

import re

from toolkit import open_run


def crossed(run):
    """By the ranks' own count, in all directions."""
    steps = (path.read_text().split("step ")[2].split()[1:] for path in run.glob("output/crossed-*"))
    return sum(int(each) for step in steps for each in step) / _gradient_bytes(run)


def on_the_wire(run):
    """By Linux's count on rank 0's machine."""
    _, before, after = map(int, re.findall(r"step (\d+)", (run / "output" / "crossed-0").read_text()))
    return (after - before) / _gradient_bytes(run)


def ring_all_reduce(machines, ranks):
    """A reduce-scatter and an all-gather, in each of which all shards but one leave each machine."""
    return 2 * machines * (ranks - 1) / ranks


def ring_fsdp(machines, ranks):
    """For one micro-batch on each rank: two all-gathers and a reduce-scatter."""
    return 1.5 * ring_all_reduce(machines, ranks)


def _gradient_bytes(run):
    return sum(each.nbytes for each in open_run(run).weights(checkpoint="last").values())
