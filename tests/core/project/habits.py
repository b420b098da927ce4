"""Experiments that check one part of the runtime from the inside."""

import torch
from summed import ReusingMemory
from torch import nn


def reused_outputs(run):
    """A metric and a mapped result lie in memory that the next call writes to."""
    learner = run.learner("model", nn.Linear(1, 1), lambda parameters: torch.optim.SGD(parameters, 0.1))
    # A bound method of torch's, so that no check sees the memory, as none sees a CUDA graph's.
    write = torch.zeros(()).copy_

    def mean_of(x):
        return write(x.mean())

    pieces = list(torch.arange(4.0).view(4, 1, 1))
    metrics = learner.update(lambda model, x: {"loss": model(x).sum(), "mean": mean_of(x)}, pieces)
    return [metrics["mean"], *run.map(mean_of, pieces)]


def reused_gradients(run):
    model = nn.ParameterDict({"shift": torch.zeros(9)})
    learner = run.learner("model", model, lambda parameters: torch.optim.SGD(parameters, 1.0))
    pieces = list(torch.arange(4.0).square().view(4, 1, 1).expand(4, 1, 9))
    learner.update(lambda model, x: (ReusingMemory.apply(x, model["shift"]) * x).sum(), pieces)
    return model["shift"].unique().tolist()


def mapped_tensors(run):
    def result_of(index):
        table = torch.arange(6.0).view(2, 3).T + index
        others = [torch.tensor(True), torch.ones(index, 0), torch.full((index,), 1j).conj(), table.bfloat16()]
        return {"table": table, "again": table, "others": others, "name": f"item {index}"}

    for index, result in enumerate(run.map(result_of, range(5))):
        expected = result_of(index)
        assert result.pop("name") == expected.pop("name")
        torch.testing.assert_close(result, expected, rtol=0, atol=0)
        assert result["again"] is result["table"]
        assert result["table"].is_contiguous()
        assert result["table"].untyped_storage().nbytes() == result["table"].nbytes
    return "checked"


class Lazy(torch.utils.data.Dataset):
    def __init__(self):
        self.table = None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if self.table is None:
            self.table = torch.arange(8.0).view(8, 1)
        return self.table[index]


def cache_under_workers(run):
    samples = Lazy()
    learner = run.learner("model", nn.Linear(1, 1), lambda parameters: torch.optim.SGD(parameters, 0.1))
    data = run.loader(samples, 4, 2, workers=1)
    for _ in run.steps(2):
        learner.update(lambda model, x: model(x).sum(), next(data))
        samples[0]
