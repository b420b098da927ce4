"""Models whose parameters the loop changes."""

import copy

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        self.points, self.codes = nn.Parameter(torch.randn(4, 3)), nn.Parameter(torch.randn(2, 3))

    def forward(self, x):
        return self.layers(x) + (x @ self.points.T).tanh() @ self.points + self.codes.square().sum(0)


def loss(model, x):
    return (model(x) - x.sin()).square().mean()


def set_up(run):
    learner = run.learner("model", Net(), lambda params: torch.optim.Adam(params, 0.01), clip=1.0)
    return learner.model, learner, run.loader(torch.randn(64, 3), 12, 4)


def swap(optimizer, old, new):
    params = optimizer.param_groups[0]["params"]
    params[:] = [*new, *(each for each in params if not any(each is gone for gone in old))]
    for each in old:
        optimizer.state.pop(each, None)


def in_every_way(run):
    model, learner, data = set_up(run)
    optimizer, average = learner.optimizer, copy.deepcopy(model)
    points, first_points, aside = model.points, model.points, []
    run.track(average=average)
    for step in run.steps(10):
        if step == 2:  # a new layer with buffers, before this step's update
            model.layers.append(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3)))
            optimizer.add_param_group({"params": model.layers[-1].parameters(), "lr": 0.02})
        run.log(
            learner.update(loss, next(data)), first=first_points.sum(), size=sum(map(torch.numel, model.parameters()))
        )
        if step in (1, 4, 8):  # replaced, with other strides and under a second name
            old, points = points, nn.Parameter(torch.cat([points.detach(), torch.randn(1, 3)]).T.contiguous().T)
            model.points, average.points = points, nn.Parameter(points.detach().clone())
            swap(optimizer, [old], [points])
        if step in (2, 5):  # resized in place
            model.codes.grad, model.codes.data = None, torch.randn(step + 1, 3)
            del optimizer.state[model.codes]
        if step == 2:  # a layer leaves, and comes back
            aside.append(model.layers.pop(0))
            swap(optimizer, list(aside[0].parameters()), [])
        if step == 8:
            model.layers.append(aside.pop())
            swap(optimizer, [], model.layers[-1].parameters())
        if step == 3:
            prune.l1_unstructured(model.layers[0], "weight", 0.5)
        with torch.no_grad():
            points.mul_(0.99)
            average.points.lerp_(points, 0.5)
    run.log(final=run.map(lambda x: loss(model.eval(), x), [torch.ones(4, 3)])[0])


def best_was_smaller(run):
    model, learner, data = set_up(run)
    for step in run.steps(4):
        learner.update(loss, next(data))
        old, model.points = model.points, nn.Parameter(torch.randn(4 + step, 3))
        swap(learner.optimizer, [old], [model.points])
        run.log({"val/loss": abs(step - 2), "sum": model.points.sum()})
    run.log(best=run.load_best(), rows=len(model.points), best_sum=model.points.sum())


def mistaken(run):
    model, learner, data = set_up(run)
    for _ in run.steps(3):
        learner.update(loss, next(data))
        old, mistake = model.points, run.config.mistake
        if mistake == "class":
            parametrizations.orthogonal(model.layers[0])
            continue
        if mistake == "resized":
            old.data = torch.randn(5, 3)
            continue
        model.points = nn.Parameter(torch.randn(5, 3))
        if mistake == "state":
            learner.optimizer.param_groups[0]["params"][0] = model.points
        if mistake in ("attribute", "none"):
            swap(learner.optimizer, [old], [model.points])
            vars(model.points).update({"tag": 1} if mistake == "attribute" else {})
