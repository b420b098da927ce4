"""A model with tied, frozen and shared weights, and a backend that keeps only a slice of each between updates."""

import contextlib
import copy
import os
import signal
import sys
import time

import torch
from torch import nn

from toolkit.parallel.backends.base import Parts
from toolkit.parallel.backends.exact import ExactBackend
from toolkit.parallel.shards import Shard


class CutBackend(ExactBackend):
    """Whoever reads a parameter between updates gets NaN, and whoever writes to one gets an error."""

    def __init__(self, parts):
        super().__init__(parts)
        self._depth = 0
        self._put_away()

    def backward(self, micro_batches, scale):
        self._bring_out()
        self._depth += 1
        super().backward(micro_batches, scale)

    def step(self, scale):
        applied = super().step(scale)
        self._depth -= 1
        self._put_away()
        return applied

    @contextlib.contextmanager
    def whole(self):
        if not self._depth:
            self._bring_out()
        self._depth += 1
        yield
        self._depth -= 1
        if not self._depth:
            self._put_away()

    def weight_shards(self):
        return self._shards

    def optimizer_state(self):
        state = super().optimizer_state()
        cut = {
            number: {key: self._cut(value) if value.dim() else value for key, value in each.items()}
            for number, each in state["state"].items()
        }
        return state | {"state": cut}

    def _cut(self, whole):
        # Uneven, and with nothing for rank 0 of a short tensor.
        cuts = tuple(whole.numel() * rank**2 // self._world.size**2 for rank in range(self._world.size + 1))
        like = torch.empty_like(whole, device="meta")
        return Shard(like, cuts, Shard(like, cuts, whole).part_of(whole.detach(), self._world.rank).clone())

    def _put_away(self):
        self._shards = {id(each): self._cut(each) for each in self._model.parameters()}
        for each in self._model.parameters():
            each.data = torch.tensor(torch.nan).expand(each.shape)

    def _bring_out(self):
        for each in self._model.parameters():
            shard = self._shards[id(each)]
            flat = torch.cat(self._world.gather("a weight", shard.values))
            each.data = flat.as_strided(shard.like.shape, shard.like.stride())


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.convolution = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(3)
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.base = nn.Linear(3, width).requires_grad_(False)
        self.gain = nn.Parameter(torch.ones(()))
        self.calls = 0

    def forward(self, pictures):
        hidden = self.second(self.first(self.norm(self.convolution(pictures).flatten(1))))
        return self.base(hidden).mean(1) * self.gain

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def plant_fault(rank):
    """FAULT="KIND STEP RANK" strikes as that rank opens its first file of that step's checkpoint."""
    kind, step, victim = os.environ["FAULT"].split()

    def strike(event, arguments):
        if event == "open" and f".partial-{step}/" in str(arguments[0]):
            if kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(28, "No space left on device", str(arguments[0]))

    if rank == int(victim):
        sys.addaudithook(strike)


def main(run):
    config, context = run.config, run._context
    if "FAULT" in os.environ:
        plant_fault(context.world.rank)
    model = Net(config.width)
    average = copy.deepcopy(model).requires_grad_(False)
    learner = run.learner("model", model, lambda parameters: torch.optim.Adam(parameters, 0.1))
    if "CUT" in os.environ:
        learner.backend = CutBackend(Parts(context.resources(), "model", model, learner.optimizer, None))
    run.track(average=average)
    if config.head:
        run.track(head=nn.ModuleList([model.base]))
    data = run.loader(torch.randn(24, 2, 2, 2), 12, 4)
    for step in run.steps(config.steps):
        run.log(learner.update(lambda model, pictures: model(pictures).square().mean(), next(data)))
        model.calls += 1
        with learner.backend.whole() if "CUT" in os.environ else contextlib.nullcontext():
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.data.mul_(0.5).add_(weight.data)
            if step == config.edit_at:
                model.base.weight.data[-1, -1].neg_()
        if step == config.unfreeze_at:
            model.base.requires_grad_(True)


def failing(run):
    """Rank 1 raises in the step after a save, for which rank 0's disk is slow."""
    sys.addaudithook(
        lambda event, arguments: event == "os.rename" and ".partial" in str(arguments[0]) and time.sleep(1)
    )
    learner = run.learner("model", nn.Linear(2, 2), torch.optim.Adam)
    for step in run.steps(3):
        if step == 3 and not run.is_main:
            raise ValueError("planted")
        learner.update(lambda model, x: model(x).sum(), [torch.ones(1, 2)] * 2)


def signalled(run):
    """Rank 1 gets a stop signal during the last save, for which its disk is slow."""

    def strike(event, arguments):
        if event == "open" and ".partial" in str(arguments[0]) and not run.is_main:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)

    sys.addaudithook(strike)
    learner = run.learner("model", nn.Linear(32, 32), torch.optim.Adam)
    for _ in run.steps(1):
        learner.update(lambda model, x: model(x).sum(), [torch.ones(1, 32)] * 2)


def out_of_space(run):
    """The disk fills up during the evaluation."""

    def strike(event, arguments):
        if event == "open" and "result.json" in str(arguments[0]):
            raise OSError(28, "No space left on device", str(arguments[0]))

    learner = run.learner("model", nn.Linear(2, 2), torch.optim.Adam)
    for _ in run.steps(1):
        learner.update(lambda model, x: model(x).sum(), [torch.ones(1, 2)])
    if "FULL" in os.environ:
        sys.addaudithook(strike)
    return {"score": 1}


def language_model(run):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_positions=4, n_embd=8, n_layer=1, n_head=2))
    learner = run.learner("model", model, torch.optim.Adam)
    learner.backend = CutBackend(Parts(run._context.resources(), "model", model, learner.optimizer, None))
    for _ in run.steps(1):
        learner.update(lambda model, tokens: model(tokens, labels=tokens).loss, [torch.arange(4)[None]])
