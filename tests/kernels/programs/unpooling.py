"""Trains through max unpooling, and then calls an operation that has no stand-in."""

import torch
from torch.nn import functional

import toolkit


def loss_fn(model, signals):
    return functional.max_unpool1d(*functional.max_pool1d(model(signals), 2, return_indices=True), 2).square().mean()


def main(run: toolkit.Run):
    learner = run.learner("model", torch.nn.Conv1d(1, 2, 1), lambda params: torch.optim.SGD(params, 0.1))
    signals = [torch.randn(2, 1, 8)]
    for _ in run.steps(3):
        run.log(learner.update(loss_fn, signals))
    resize()


def resize():
    quantized = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.quint8)
    quantized.resize_(4)
