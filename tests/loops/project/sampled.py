"""Loaders with a batch sampler, or with sizes that change."""

import itertools

import torch
from torch import nn
from torch.utils.data import BatchSampler, RandomSampler

from toolkit import ToolkitError


class Noisy:
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(())])


class Counting:
    """A stream with a state of its own."""

    def __init__(self):
        self.place = 0

    def __iter__(self):
        while True:
            self.place += 1
            yield torch.tensor([self.place - 1.0, 0])

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def loss(model, x):
    return {"loss": model(x / 20).square().mean(), "mean": x[:, 0].mean()}


def three_loaders(run):
    """A sampler that has a generator and that the loop changes, and sizes that change under the other two kinds."""
    torch.manual_seed(3)
    sampler = BatchSampler(RandomSampler(Noisy(), generator=torch.Generator().manual_seed(1)), 4, drop_last=False)
    listed = run.loader(Noisy(), batches=sampler, micro_batches=4)
    indexed, stream = run.loader(Noisy(), 2, shuffle=False), run.loader(Counting(), 2, 2)
    learner = run.learner("model", nn.Linear(2, 1), torch.optim.Adam)
    for step in run.steps(8):
        for name, data in {"listed": listed, "indexed": indexed, "stream": stream}.items():
            batch = next(data)
            metrics = learner.update(loss, batch)
            run.log({name: str(run.map(lambda x: x[:, 0].long().tolist(), batch)), f"{name}/mean": metrics["mean"]})
        if step == 2:
            sampler.batch_size, listed.micro_batches, indexed.batch_size = 3, 3, 3
            stream.batch_size, stream.micro_batch_size = 9, 3


def split_by_rank(run):
    run.loader(Noisy(), batches=[[run.rank]])


def mistakes(run):
    def resized(**sizes):
        data = run.loader(Noisy(), 4, **({"micro_batch_size": 2} if "batch_size" in sizes else {}))
        vars(data).update(sizes)
        next(data)

    attempts = {
        "needs the lists of each epoch anew": lambda: run.loader(Noisy(), batches=iter([[0]])),
        "pass it through torch's BatchSampler": lambda: run.loader(Noisy(), batches=range(3)),
        "gave [0.5], but": lambda: run.loader(Noisy(), batches=[[0.5]]),
        "gave [], but": lambda: run.loader(Noisy(), batches=[[]]),
        "gave no list": lambda: run.loader(Noisy(), batches=[]),
        "gave the index 23": lambda: run.loader(Noisy(), batches=[[0, 23]]),
        "no end": lambda: run.loader(Noisy(), batches=lambda epoch: itertools.repeat(torch.zeros(10**6).byte())),
        "Set micro_batches": lambda: run.loader(Noisy(), 4, batches=[[0]]),
        "'micro_batches' is 0": lambda: run.loader(Noisy(), batches=[[0]], micro_batches=0),
        "goes with batches=": lambda: run.loader(Noisy(), 4, micro_batches=2),
        "decides the order": lambda: run.loader(Noisy(), batches=[[0]], shuffle=True),
        "'batch_size' is null": lambda: run.loader(Noisy()),
        "does not divide batch_size=5": lambda: resized(batch_size=5),
        "give run.loader a first one": lambda: resized(micro_batch_size=2),
    }
    found = dict.fromkeys(attempts, "")
    for expected, attempt in attempts.items():
        try:
            attempt()
        except ToolkitError as error:
            found[expected] = str(error)
    return found
