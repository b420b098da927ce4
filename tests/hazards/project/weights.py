"""Programs whose parameters come in an odd order, or whose tensors lie oddly in memory."""

import os
import random

import torch
from parts import adam, misfit, points, preemption, train
from torch import nn
from torch.nn.utils.rnn import pack_sequence


def deep():
    return nn.Sequential(*(nn.Linear(2, 2) for _ in range(6)))


def as_from_a_set(parameters):
    """In another order in each process."""
    parameters = list(parameters)
    return random.Random(os.getpid()).sample(parameters, len(parameters))


def groups(run):
    model, arrange = deep(), list if run.config.way == "in order" else as_from_a_set
    made = [{"params": arrange(model[:4].parameters())}, {"params": arrange(model[4:].parameters()), "lr": 0.1}]
    train(run, model, lambda _: adam(made), clip=0.01)


def late_group(run):
    model = deep()
    learner = run.learner("model", model, lambda _: adam(model[0].parameters()), clip=0.01)
    for step in run.steps(run.config.steps):
        if step == 2:
            learner.optimizer.add_param_group({"params": as_from_a_set(model[1:].parameters())})
        run.log(learner.update(misfit, [points(2), points(3)]))
        preemption(step)


def groups_by_rank(run):
    turn = -1 if os.environ["RANK"] == "1" else 1
    train(run, deep(), lambda parameters: adam([{"params": [each]} for each in parameters[::turn]]))


class Whitened(torch.optim.Optimizer):
    """Its state does not lie in memory as its parameter does, and its sums depend on that."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            if each.grad is not None:
                gradient = each.grad.reshape(len(each), -1)
                mean = self.state[each].setdefault("mean", gradient.new_zeros(gradient.shape[::-1]).T)
                assert mean.T.is_contiguous()
                mean.lerp_(gradient, 0.1)
                each -= 0.01 * (mean / mean.norm()).reshape(each.shape)


def channels_last(run):
    model = nn.Sequential(nn.Conv2d(2, 5, 2), nn.Tanh(), nn.Conv2d(5, 3, 2)).to(memory_format=torch.channels_last)
    make = Whitened if run.config.way == "own" else lambda parameters: torch.optim.Adam(parameters, 0.02, fused=True)
    train(run, model, make, torch.randn(24, 2, 4, 4))


def packed(run):
    def loss(model, sentences):
        return model(sentences)[1].square().mean()

    sentences = [torch.randn(1 + number % 4, 2) for number in range(24)]
    train(run, nn.GRU(2, 3), adam, sentences, loss, lambda each: pack_sequence(each, enforce_sorted=False))
