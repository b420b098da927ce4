"""Programs whose result would depend on the number of ranks or workers."""

import functools
import random

import numpy as np
import torch
import torch.distributed as dist
from common import begin, grade, misfit, preemption, regressor, train
from torch import nn

GAIN = 1.0


def mean_in_the_loss(run):
    run.track(state=(state := {"mean": 0.0}))

    def loss(model, x):
        state["mean"] += 0.1 * (x.mean().item() - state["mean"])  # slip: mean_in_the_loss
        return misfit(model, x, state["mean"])

    train(run, loss)


def late_count_in_the_loss(run):
    hits = 0

    def loss(model, x):
        nonlocal hits
        if run.step > 5:
            hits += int((model(x) > 0).sum())  # slip: late_count_in_the_loss
        return misfit(model, x)

    train(run, loss)
    run.log(score=hits)


def last_value_of_the_loss(run):
    learner, data = begin(run)
    last = {}

    def loss(model, x):
        last["size"] = x.norm().item()  # slip: last_value_of_the_loss
        return misfit(model, x)

    for _ in run.steps(run.config.steps):
        run.log(learner.update(loss, next(data)), size=last["size"])


class Evaluator:
    def __init__(self):
        self.sizes = torch.zeros(8)

    def measure(self, index):
        self.sizes[index] = index  # slip: table_in_map

    def score(self):
        return self.sizes.mean()


def table_in_map(run):
    run.map((evaluator := Evaluator()).measure, range(8))
    run.log(score=evaluator.score())


def generator_in_the_loss(run):
    noise = np.random.default_rng(0)
    train(run, lambda model, x: misfit(model, x, noise.normal()))  # slip: generator_in_the_loss


def unseeded_loss(run):
    train(run, lambda model, x: misfit(model, x, np.random.default_rng().normal()))


class Recentre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("middle", torch.zeros(2), persistent=False)

    def forward(self, x):
        self.middle = self.middle.lerp(x.mean(0), 0.1)  # slip: unsaved_buffer
        return x - self.middle


def unsaved_buffer(run):
    train(run, model=regressor(Recentre()))


class Tally(nn.Module):
    def __init__(self, measure):
        super().__init__()
        self.measure = measure
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += self.measure(x)  # slip: counting_buffer, slip: averaging_buffer
        return x


def counting_buffer(run):
    train(run, model=regressor(Tally(len)))


def averaging_buffer(run):
    train(run, model=regressor(Tally(torch.mean)))


def gathering(run):
    def loss(model, x):
        dist.all_gather(parts := [torch.empty_like(x) for _ in range(run.world_size)], x)  # slip: gathering
        return misfit(model, x, torch.cat(parts).mean())

    train(run, loss)


def list_in_map(run):
    train(run)
    sizes = []
    run.map(lambda x: sizes.append(x.norm().item()), torch.randn(8, 2))  # slip: list_in_map
    run.log(score=max(sizes))


def scaled_rate(run):
    rate = run.config.lr * run.world_size  # slip: scaled_rate
    run.learner("model", regressor(), lambda parameters: torch.optim.SGD(parameters, rate))


def loss_by_rank(run):
    offset = 0.5 * run.rank
    train(run, lambda model, x: misfit(model, x, offset))


def map_by_rank(run):
    starts = np.random.default_rng(run.rank).normal(size=4)
    train(run, each_step=lambda _: run.map(lambda index: starts[index], range(4)))


def score_by_rank(run):
    train(run)
    run.log(score=torch.arange(8.0)[run.rank :: run.world_size].mean())  # slip: score_by_rank


class Samples(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.noise = np.linspace(-1, 1, 80, dtype="float32").reshape(40, 2), random.Random(0)

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.tensor(self.rows[index]) * GAIN


class Noisy(Samples):
    def __getitem__(self, index):
        return torch.tensor(self.rows[index]) + self.noise.random()  # slip: generator_in_the_data


def generator_in_the_data(run):
    train(run, samples=Noisy())


class Stream:
    """Shuffled by the generator that `generator_for` gives each epoch."""

    def __init__(self, generator_for):
        self.generator_for, self.epochs = generator_for, 0

    def __iter__(self):
        self.epochs += 1
        yield from torch.linspace(-1, 1, 80).view(40, 2)[self.generator_for(self.epochs).permutation(40)]


def unseeded_stream(run):
    train(run, samples=Stream(lambda epoch: np.random.default_rng()))


def stream_unseeded_later(run):
    train(run, samples=Stream(lambda epoch: np.random.default_rng(None if epoch > 1 else 0)))


def generator_in_a_streams_collate(run):
    noise = random.Random(0)
    learner, _ = begin(run)
    rows = Stream(lambda epoch: np.random.default_rng())
    data = run.loader(rows, 8, 2, collate=lambda rows: torch.stack(rows) + noise.random())
    for step in run.steps(run.config.steps):
        run.log(learner.update(misfit, next(data)))
        preemption(step)
    grade(run, learner.model)


class Remembered(Samples):
    @functools.cache  # noqa: B019
    def __getitem__(self, index):
        return torch.randn(2)


def cached_augmentation(run):
    train(run, samples=Remembered())


def data_out_of_sight(run):
    class Unseen(Samples):
        def __getitem__(self, index):
            return torch.full((2,), float(np.get_printoptions()["precision"]))

    train(run, samples=Unseen(), each_step=lambda step: np.set_printoptions(precision=step))


def edited_data(run):
    samples = Samples()
    train(run, samples=samples, each_step=lambda step: step % 3 or np.random.shuffle(samples.rows))


def edited_global(run):
    train(run, samples=Samples(), each_step=lambda step: globals().update(GAIN=1 + step // 4))


def stray_batch_norm(run):
    teacher = nn.BatchNorm1d(2).requires_grad_(False)
    learner, data = begin(run)
    for _ in run.steps(run.config.steps):
        run.log(learner.update(lambda model, x: misfit(model, teacher(x)), next(data)))
    grade(run, nn.Sequential(teacher, learner.model))


def penalty(run):
    train(run, lambda model, x: misfit(model, x) + sum(p.square().sum() for p in model.parameters()))  # slip: penalty
