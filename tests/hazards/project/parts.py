"""What the programs of this folder share. PREEMPT=N in the environment stops a run in step N."""

import os
import signal

import torch
from torch import nn


def network():
    return nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))


def adam(parameters):
    return torch.optim.Adam(parameters, 0.02)


def misfit(model, x):
    return (model(x) - 1).square().mean()


def points(count=24):
    return torch.linspace(-1, 1, 2 * count).view(count, 2)


def preemption(step):
    if os.environ.get("PREEMPT") == str(step):
        os.kill(os.getpid(), signal.SIGTERM)


def train(run, model=None, optimizer=adam, samples=None, loss=misfit, collate=None, **options):
    learner = run.learner("model", model or network(), optimizer, **options)
    data = run.loader(points() if samples is None else samples, 8, 2, collate=collate)
    for step in run.steps(run.config.steps):
        run.log(learner.update(loss, next(data)))
        preemption(step)
