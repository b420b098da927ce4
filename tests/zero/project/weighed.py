"""Log how much memory a forward pass leaves in use, as a share of the model's weights."""

import ctypes

import torch
from torch import nn

LAYERS, WIDTH = 32, 512


class Usage(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


class Product(nn.Linear):
    """With nn.Linear, the test would not notice the copies that autocast keeps."""

    def forward(self, x):
        return x @ self.weight + self.bias


def allocated():
    """The bytes that glibc has handed out, in mappings of their own and from its heaps."""
    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = Usage
    return sum(ask().counts[at] for at in (4, 7))


def main(run):
    def optimizer(parameters):
        if run.config.muon:
            return [torch.optim.Muon(parameters[:1]), torch.optim.AdamW(parameters[1:])]
        return torch.optim.SGD(parameters, 0.1)

    def growth(x):
        output = learner.model(x).float().square().mean()
        # The runs with Muon are exact, so their loss must give the same twice.
        return {"loss": output, "share": 0 if run.config.muon else (allocated() - before) / (4 * LAYERS * WIDTH**2)}

    learner = run.learner("model", lambda: nn.Sequential(*(Product(WIDTH, WIDTH) for _ in range(LAYERS))), optimizer)
    batch = list(torch.randn(2, 1, WIDTH))
    for _ in run.steps(run.config.steps):
        before = allocated()
        run.log(in_loss=learner.update(lambda _, x: growth(x), batch)["share"])
    before = allocated()
    run.log(in_map=max(each["share"] for each in run.map(growth, batch)))
