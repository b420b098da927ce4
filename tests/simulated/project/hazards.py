"""Ordinary programs that only a GPU would trip up."""

import gc
import os
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import Subset, TensorDataset


def adam(parameters):
    return torch.optim.Adam(parameters, 1e-2)


def squared(model, batch):
    return model(batch[0]).square().mean()


def crowd(device, spare):
    """As a large activation does, it leaves `spare` bytes of the card."""
    torch.sim.empty_cache()
    return torch.empty(torch.sim.mem_get_info()[0] - spare, dtype=torch.uint8, device=device)


def pictures(run):
    """In the step that CROWDED names, the convolution's result fits and its workspace does not."""
    learner = run.learner("model", nn.Conv1d(8, 8, 5), adam)
    data = run.loader(TensorDataset(torch.randn(8, 8, 512)), 2, 1)
    for step in run.steps(run.config.steps):
        is_crowded = os.environ.get("CROWDED") == f"{step} {os.environ['RANK']}"
        ballast = crowd(run.device, 2**18) if is_crowded else None
        run.log(learner.update(squared, next(data)))
        del ballast


def at_the_peak(run):
    """torch's allocator holds the whole card by the time of the first exchange."""
    crowd(run.device, 0)
    learner = run.learner("model", nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), adam)
    for _ in run.steps(1):
        run.log(learner.update(squared, [[torch.randn(3, 4)]] * 2))


def metric_beside_buckets(run):
    """Two dtypes make two buckets. Rank 0's first leaves in its backward pass, and the idle rank has none."""
    from torchmetrics import MeanMetric

    def loss(model, x):
        mean.update(x)
        return model[1](model[0](x).double()).square().mean()

    mean = MeanMetric().to(run.device)
    learner = run.learner("model", nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 1).double()]), adam)
    for _ in run.steps(run.config.steps):
        run.log(learner.update(loss, [torch.randn(3, 4)]), mean=mean.compute())


class Collecting(TensorDataset):
    def __getitem__(self, index):
        gc.collect()
        return super().__getitem__(index)


def late_workers(run):
    """A second loader's workers start while garbage still holds an uploaded input."""

    def loss(model, batch):
        cycle = [batch[0]]
        cycle.append(cycle)
        return squared(model, batch)

    gc.disable()  # so that the garbage is certain to be there
    learner = run.learner("model", nn.Linear(4, 4), adam)
    loaders = [run.loader(Collecting(torch.randn(8, 4)), 2, 2, workers=workers) for workers in (0, 1)]
    for step in run.steps(2):
        run.log(learner.update(loss, next(loaders[step - 1])))


@dataclass
class Sentences:
    words: torch.Tensor
    lengths: torch.Tensor

    def to(self, device):
        self.words = self.words.to(device)
        return self


def host_lengths(run):
    def packed(model, words, lengths):
        return model(pack_padded_sequence(words, lengths, batch_first=True))[1][0].square().mean()

    learner = run.learner("model", nn.LSTM(4, 4), adam)
    words, lengths = torch.randn(2, 3, 4), torch.tensor([3, 2])
    own, listed = [Sentences(words, lengths)], [(words, lengths.tolist())]
    for _ in run.steps(1):
        learner.update(lambda model, batch: packed(model, batch.words, batch.lengths), own)
        learner.update(lambda model, batch: packed(model, *batch), listed)
        assert run.map(lambda batch: [batch.words.is_cpu, batch.lengths.is_cpu], own) == [[False, True]]
    assert own[0].words.is_cpu


def default_device(run):
    samples = TensorDataset(torch.randn(8, 4))
    torch.set_default_device(run.device)
    learner = run.learner("model", nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), adam)
    loaders = [run.loader(each, 4, 2, workers=1) for each in (samples, Subset(samples, range(6)))]
    total = torch.zeros(())
    for step in run.steps(run.config.steps):
        run.log(learner.update(squared, next(loaders[step % 2])))
        total += sum(run.map(lambda each: each + torch.rand(()), [1, 2]))
        run.log(total=total)
