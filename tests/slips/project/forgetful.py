"""Loops whose state is in no learner, loader or tracked object."""

import copy
import dataclasses
import itertools
import os
import random
import time
from collections import defaultdict, deque

import numpy as np
import torch
from common import begin, grade, misfit, preemption, regressor, train
from torch import nn
from torch.nn.utils import prune
from tqdm import tqdm

SEEN = 0


def running_mean(run):
    learner, data = begin(run)
    mean = 0.0
    for step in run.steps(run.config.steps):
        row = learner.update(lambda model, x, mean=mean: misfit(model, x, mean), next(data))
        mean += 0.2 * (row["loss"] - mean)
        preemption(step)
    grade(run, learner.model)


def patience(run):
    learner, data = begin(run)
    left = 10
    for step in run.steps(run.config.steps):
        run.log(learner.update(misfit, next(data)))
        if not (left := left - 1):
            break
        preemption(step)
    grade(run, learner.model)


def scheduler(run):
    learner, data = begin(run)
    decay = torch.optim.lr_scheduler.StepLR(learner.optimizer, 9, 0.1)
    for step in run.steps(run.config.steps):
        run.log(learner.update(misfit, next(data)))
        decay.step()
        preemption(step)
    grade(run, learner.model)


def generators(run):
    learner, data = begin(run)
    python, numpy, legacy, own = random.Random(0), np.random.default_rng(0), np.random.RandomState(0), torch.Generator()
    for step in run.steps(run.config.steps):
        numpy = np.random.default_rng(step) if step == 2 else numpy
        offset = python.random() + numpy.normal() + legacy.normal() + torch.rand((), generator=own).item()
        run.log(learner.update(lambda model, x, offset=offset: misfit(model, x, offset), next(data)))
        preemption(step)
    grade(run, learner.model)


def average(run):
    learner, data = begin(run)
    mean = copy.deepcopy(learner.model)
    for step in run.steps(run.config.steps):
        run.log(learner.update(misfit, next(data)))
        for kept, trained in zip(mean.parameters(), learner.model.parameters(), strict=True):
            kept.data.lerp_(trained.data, 0.3)
        preemption(step)
    grade(run, mean)


def best_copy(run):
    learner, data = begin(run)
    best = None
    for step in run.steps(run.config.steps):
        run.log(learner.update(misfit, next(data)))
        best = copy.deepcopy(learner.model) if step == 3 else best
        preemption(step)
    grade(run, best)


@dataclasses.dataclass
class Memory:
    step: int
    loss: float


class Trainer:
    def __init__(self, run):
        self.run, self.recent, self.by_parity = run, deque(maxlen=7), defaultdict(list)
        self.learner, self.data = begin(run, regressor(nn.Dropout(0.0)))
        self.group = self.learner.optimizer.param_groups[0]

    def fit(self):
        global SEEN
        loss = misfit
        for step in self.run.steps(self.run.config.steps):
            if step == 3:
                self.learner.model[0].p, loss = 0.3, shifted_by(0.5)
            self.recent.append(Memory(step, self.learner.update(loss, next(self.data))["loss"]))
            self.by_parity[step % 2].append(self.recent[0])
            SEEN += 1
            self.group["lr"] = 0.1 * sum(each.loss for each in self.by_parity[step % 2]) / SEEN**2
            preemption(step)


def shifted_by(offset):
    return lambda model, x: misfit(model, x, offset)


def objects(run):
    trainer = Trainer(run)
    trainer.fit()
    grade(run, trainer.learner.model)


def summed_metric(run):
    from torchmetrics import SumMetric

    run.track(steps=(steps := SumMetric()))
    train(run, each_step=lambda _: steps.update(1.0))
    run.log(score=steps.compute())


class Buffered(torch.utils.data.IterableDataset):
    """Its state says how far it has read, and not what waits in its buffer."""

    read = 0

    def __iter__(self):
        waiting = []
        while True:
            self.read += 1
            waiting.append(torch.tensor([self.read % 7 / 7, self.read % 5 / 5]))
            if len(waiting) > 5:
                yield waiting.pop(random.randrange(6))

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]


def buffered_stream(run):
    train(run, samples=Buffered())


class CoarseMomentum(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.02})

    def step(self):
        for each in self.param_groups[0]["params"]:
            state = self.state[each]
            state["speed"] = state.get("speed", torch.zeros_like(each).bfloat16()).mul_(0.9).add_(each.grad)
            each.data -= 0.02 * state["speed"]


def coarse_optimizer(run):
    train(run, optimizer=CoarseMomentum)


class Iterates(torch.optim.SGD):
    """As a schedule-free optimizer, it has other weights for the evaluation."""

    def step(self):
        super().step()
        for each in self.param_groups[0]["params"]:
            self.state[each]["mean"] = self.state[each].get("mean", each.detach()).lerp(each.detach(), 0.2)

    def eval(self):
        for each, state in self.state.items():
            each.data.copy_(state["mean"])


def weights_in_the_optimizer(run):
    learner, data = begin(run, optimizer=lambda parameters: Iterates(parameters, 0.1))
    for _ in run.steps(run.config.steps):
        run.log(learner.update(misfit, next(data)))
    learner.optimizer.eval()
    grade(run, learner.model)


def added_group(run):
    model = regressor()
    learner, data = begin(run, model, optimizer=lambda _: torch.optim.Adam(model[2].parameters(), 0.02))
    for step in run.steps(run.config.steps):
        if step == 3:
            learner.optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.05})
        run.log(learner.update(misfit, next(data)))
        preemption(step)
    grade(run, model)


def pruned(run):
    model = regressor()
    train(run, model=model, each_step=lambda step: step == 3 and prune.l1_unstructured(model[0], "weight", 0.5))


def own_iterator(run):
    offsets = itertools.cycle([0.0, 1.0, 2.0])
    learner, data = begin(run)
    for _ in run.steps(run.config.steps):
        offset = next(offsets)  # slip: own_iterator
        run.log(learner.update(shifted_by(offset), next(data)))


class Lookahead(torch.optim.SGD):
    count = 0

    def step(self):
        super().step()
        self.count += 1
        for each in self.param_groups[0]["params"] if self.count == 11 else []:
            each.data *= 0.5


def counting_optimizer(run):
    train(run, optimizer=lambda parameters: Lookahead(parameters, 0.05))


def beside_much_data(run):
    dialogues = [[{"turn": [number]} for number in range(12)] for _ in range(5000)]
    run.loader(dialogues, 8)
    average(run)


class Shards(torch.utils.data.Dataset):
    """It opens its file on first use."""

    def __init__(self):
        self.file, self.opened = None, 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if not self.opened:
            self.file, self.opened = open(__file__, "rb", buffering=0), 1  # noqa: PTH123, SIM115
        self.file.seek(index)
        return torch.tensor([*self.file.read(2)]) / 100


class Remembering(torch.utils.data.Dataset):
    def __init__(self, shift):
        self.shift, self.remembered = shift, {}

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self.remembered.setdefault(index, torch.full((2,), index / 20 + self.shift))


def caches(run):
    learner, data = begin(run, samples=Shards())
    held_out, history = Remembering(run.config.get("shift", 0)), [] if run.is_main else None
    loss = torch.compile(misfit, backend="eager")
    for step in run.steps(run.config.steps):
        run.log(learner.update(loss, next(data)))
        scores = run.map(lambda x: misfit(learner.model, x).item(), held_out, batch_size=10)
        if run.is_main:
            history.append(scores)
        preemption(step)
    run.log(score=sum(run.map(lambda x: misfit(learner.model, x).item(), held_out, batch_size=10)))


def appending(run):
    def note(step):
        with (run.output_dir / "steps.txt").open("a") as file:
            file.write(f"{step} ")

    train(run, each_step=note)


def writing_to_an_open_file(run):
    with (run.output_dir / "steps.txt").open("a") as file:
        train(run, each_step=lambda step: file.write(f"{step} "))


def out_of_sight(run):
    """No look at the variables finds this state, so only the comparison at the seam can."""

    def count(step):
        os.environ["COUNT"] = os.environ.get("COUNT", "") + "|"

    train(run, lambda model, x: misfit(model, x, len(os.environ["COUNT"])), count)


def harmless(run):
    learner, data = begin(run)
    began, losses, inside, log, is_open = time.perf_counter(), [], [], None, False

    def loss(model, x):
        inside.append(value := misfit(model, x))
        return value

    for step in (bar := tqdm(run.steps(run.config.steps), disable=not run.is_main)):
        if not is_open:
            log, is_open = (run.output_dir / f"{run.rank}.txt").open("a", buffering=1), True
        losses.append(learner.update(loss, next(data))["loss"])
        pace = time.perf_counter() - began
        assert pace > 0
        began = time.perf_counter()
        run.log(pace=pace * run.world_size, mean=sum(losses) / len(losses))
        bar.set_postfix(loss=losses[-1])
        log.write(f"{len(inside)}\n")
        preemption(step)
    grade(run, learner.model)
