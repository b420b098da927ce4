"""Optimizers with a closure, beside the same steps in plain torch."""

import copy

import torch
from torch import nn


class Wrapping(torch.optim.Optimizer):
    """SAM in its usual form: around another optimizer, whose groups it shares. It also keeps the first gradient."""

    def __init__(self, params):
        super().__init__(params, {})
        self.inner = torch.optim.SGD(self.param_groups, 0.1, 0.9)
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        params = self.param_groups[0]["params"]
        first = [each.grad for each in params]
        for each in params:
            self.state[each]["before"] = each.data.clone()
            each.add_(each.grad, alpha=0.05)
        self.zero_grad()
        torch.enable_grad()(closure)()
        for each, gradient in zip(params, first, strict=True):
            each.data = self.state[each]["before"]
            each.grad.lerp_(gradient, 0.25)
        self.inner.step()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.param_groups = self.param_groups


def quasi_newton(params):
    return torch.optim.LBFGS(params, max_iter=3, history_size=4, line_search_fn="strong_wolfe")


def decay(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def loss(model, x):
    return (model(x) - x.sin()).square().mean()


def small(*more):
    return nn.Sequential(nn.Linear(3, 5), *more, nn.Tanh(), nn.Linear(5, 3))


def both(run):
    noisy = small(nn.BatchNorm1d(5), nn.Dropout(0.2))
    sam = run.learner("sam", noisy, Wrapping, schedule=decay, clip=0.3, closure=True)
    lbfgs, data = run.learner("lbfgs", small(nn.Dropout(0.2)), quasi_newton), run.loader(torch.randn(64, 3), 12, 4)
    for _ in run.steps(6):
        run.log(sam.update(loss, next(data)), prefix="sam/", passes=noisy[1].num_batches_tracked)
        run.log(lbfgs.update(loss, next(data)), prefix="lbfgs/")


def against_plain_torch(run):
    learners = [run.learner("sam", small(), Wrapping, closure=True), run.learner("lbfgs", small(), quasi_newton)]
    twins, x, found = [copy.deepcopy(each.model) for each in learners], torch.randn(12, 3).double(), {}
    for learner, twin, make in zip(learners, twins, (Wrapping, quasi_newton), strict=True):
        optimizer, calls = make(twin.parameters()), []

        def closure(twin=twin, calls=calls):
            twin.zero_grad()
            calls.append(loss(twin, x))
            calls[-1].backward()
            return calls[-1]

        evaluations = 0
        for _ in range(3):
            evaluations += learner.update(loss, list(x.split(4)))["evaluations"]
            if make is Wrapping:
                closure()
            optimizer.step(closure)
        pairs = zip(learner.model.parameters(), twin.parameters(), strict=True)
        found[learner.name] = [
            max((ours - plain).abs().max().item() for ours, plain in pairs),
            evaluations - len(calls),
        ]
    return found
