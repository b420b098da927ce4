"""Programs whose result would depend on the number of ranks or workers."""

import functools
import os
import random
import time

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
    train(run, optimizer=lambda parameters: torch.optim.SGD(parameters, rate))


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


def rate_from_the_environment(run):
    rate = 0.01 * int(os.getenv("WORLD_SIZE", 1))  # slip: rate_from_the_environment
    train(run, optimizer=lambda parameters: torch.optim.SGD(parameters, rate))


def printed_count(run):
    seen = []

    def loss(model, x):
        seen.append(len(x))  # slip: printed_count
        return misfit(model, x)

    train(run, loss)
    print(f"rank {run.rank} saw {sum(seen)}")


def brief_calibration(run):
    """In steps that no check is scheduled for."""
    scale = 0.0

    def loss(model, x):
        nonlocal scale
        if run.step == 27:
            scale += x.std().item()  # slip: brief_calibration
        return misfit(model, x, scale)

    train(run, loss)


def running_maximum(run):
    """A second call changes nothing, and yet a result depends on the calls before it."""
    widest = {"x": 0.0}

    def loss(model, x):
        widest["x"] = max(widest["x"], x.abs().max().item())  # slip: running_maximum
        return misfit(model, x / widest["x"])

    train(run, loss)


def growing_rope(run):
    from transformers import LlamaConfig, LlamaForCausalLM

    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    widths = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=9, max_position_embeddings=4, rope_parameters=rope, **widths))
    learner = run.learner("model", model, lambda parameters: torch.optim.SGD(parameters, 0.1))
    for step in run.steps(run.config.steps):
        texts = [torch.randint(9, (1, length + step)) for length in (12, 5, 7, 6)]
        run.log(learner.update(lambda model, text: model(text, labels=text).loss, texts))


def large_table_in_the_loss(run):
    visits = np.zeros(2**20)

    def loss(model, x):
        visits[1 + int(x.abs().sum() * 1000)] += 1  # slip: large_table_in_the_loss
        return misfit(model, x)

    train(run, loss)
    run.log(score=visits.sum())


def limited_embedding(run):
    model = nn.Sequential(nn.Embedding(40, 2, max_norm=0.5), regressor())
    learner, data = begin(run, model, torch.arange(40))
    for _ in run.steps(run.config.steps):
        run.log(learner.update(lambda model, index: model(index).square().mean(), next(data)))


def clamped_weight(run):
    def loss(model, x):
        with torch.no_grad():
            model[0].weight.clamp_(-0.5, 0.5)
        return misfit(model, x)

    train(run, loss)


def features_and_a_cache(run):
    model, features, table = regressor(), {}, {}
    model[1].register_forward_hook(lambda layer, given, result: features.update(last=result))

    def loss(model, x):
        offset = table.setdefault(round(x.sum().item()), round(x.sum().item()) / 9)
        return misfit(model, x, offset) + features["last"].abs().mean()

    train(run, loss, model=model)


def edited_inputs(run):
    train(run, lambda model, x: misfit(model, x.mul_(2)))


def metrics_in_the_loss(run):
    from torchmetrics import CatMetric, MeanMetric, MetricCollection, PearsonCorrCoef

    model = regressor()
    model[0].mean, others = MeanMetric(), MetricCollection({"pearson": PearsonCorrCoef()})

    def loss(model, x):
        others.update(model(x)[:, 0], x[:, 0])
        return {"loss": (value := misfit(model, x)), "batch": model[0].mean(value)}

    train(run, loss, model=model)
    order = CatMetric()
    run.map(lambda number: order.update(number), [3.0, 1.0, 2.0, 5.0, 4.0])
    assert order.compute().tolist() == [3, 1, 2, 5, 4]
    assert model[0].mean.weight == 4 * run.config.steps
    run.log(score=model[0].mean.compute() + others.compute()["pearson"])


def total_of_a_metric(run):
    from torchmetrics import SumMetric

    total = SumMetric()

    def loss(model, x):  # slip: total_of_a_metric
        total.update(x.mean())
        return misfit(model, x, total.compute())

    train(run, loss)


def timed_and_overwritten(run):
    learner, data = begin(run)
    last, began = {}, time.time()

    def loss(model, x):
        last["size"] = x.norm().item()
        return misfit(model, x)

    for _ in run.steps(run.config.steps):
        run.log(learner.update(loss, next(data)), size=last["size"], pace=time.time() - began)


def random_bytes_in_the_loss(run):
    train(run, lambda model, x: misfit(model, x, int.from_bytes(os.urandom(4)) / 2**32))


def mean_of_a_share(run):
    state = {"mean": 0.0}

    def loss(model, x):
        state["mean"] += 0.1 * (x.mean().item() - state["mean"])
        return misfit(model, x, state["mean"])

    train(run, loss)


def late_large_accumulator(run):
    bank = torch.zeros(2**17)

    def loss(model, x):
        if run.step > 26:
            bank[:2].add_(x[0])  # slip: late_large_accumulator
        return misfit(model, x)

    train(run, loss)


def large_metric(run):
    from torchmetrics import ConfusionMatrix

    matrix = ConfusionMatrix(task="multiclass", num_classes=300)

    def loss(model, x):
        matrix.update((x[:, 0] > 0).long(), (x[:, 1] > 0).long())
        return misfit(model, x)

    train(run, loss)
    run.log(score=matrix.compute().trace())
