"""Programs that act on rank 0's value, or that are stopped in time."""

import time

import torch
from torch import nn


def loss(model, x):
    return (model(x) - x.sin()).square().mean()


def set_up(run):
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 4))
    return run.learner("model", model, torch.optim.Adam), run.loader(torch.randn(64, 4), 12, 4)


def without_a_clock(run):
    learner, data = set_up(run)
    for step in run.steps(100):
        run.log(learner.update(loss, next(data)))
        (rate,) = run.broadcast(torch.tensor([0.01 / step]) if run.is_main else None)
        learner.optimizer.param_groups[0]["lr"] = rate
        if run.broadcast(run.is_main and step == 7):
            break


def two_steps(run):
    learner, data = set_up(run)
    for _ in run.steps(2):
        run.log(learner.update(loss, next(data)))


def rate_by_the_clock(run):
    learner, data = set_up(run)
    for _ in run.steps(8):
        learner.optimizer.param_groups[0]["lr"] = run.broadcast(time.time() % 0.01)
        run.log(learner.update(loss, next(data)))


def breaks_alone(run):
    learner, data = set_up(run)
    for _ in run.steps(8):
        run.log(learner.update(loss, next(data)))
        if not run.is_main:
            break


def sends_an_object(run):
    run.broadcast(object())
