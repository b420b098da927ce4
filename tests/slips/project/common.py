"""What the programs of this folder share. PREEMPT=N in the environment stops a run in step N."""

import os
import signal

import torch
from torch import nn


def regressor(*first):
    return nn.Sequential(*first, nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 1))


def misfit(model, x, offset=0.0):
    return (model(x) - x.prod(1, keepdim=True) - offset).square().mean()


def begin(run, model=None, samples=None, optimizer=None, **options):
    make = optimizer or (lambda parameters: torch.optim.Adam(parameters, run.config.lr))
    learner = run.learner("model", model or regressor(), make, **options)
    return learner, run.loader(torch.randn(40, 2) if samples is None else samples, 8, 2)


def preemption(step):
    if os.environ.get("PREEMPT") == str(step):
        os.kill(os.getpid(), getattr(signal, os.environ.get("PREEMPT_BY", "SIGTERM")))


def grade(run, model):
    model.eval()
    run.log(score=sum(run.map(lambda x: misfit(model, x).item(), torch.linspace(-1, 1, 24).view(12, 2), batch_size=3)))


def train(run, loss=misfit, each_step=lambda step: None, **set_up):
    learner, data = begin(run, **set_up)
    for step in run.steps(run.config.steps):
        each_step(step)
        run.log(learner.update(loss, next(data)))
        preemption(step)
    grade(run, learner.model)
    return {"next": sum(run.map(lambda x: x.sum().item(), next(data)))}
