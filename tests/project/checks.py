"""Experiments that check the library from the inside, on however many ranks they get."""

import copy
import multiprocessing
import random
import time

import numpy as np
import torch
from torch import nn


def gradient(run):
    """One SGD step of rate 1 must equal plain PyTorch's gradient of the whole batch."""
    lengths = torch.tensor([1, 1, 12, 9, 0, 0, 2, 7, 12, 12, 1, 3, 5, 1])
    inputs, targets = torch.randn(14, 12, 4), torch.randn(14, 12)
    mask = torch.arange(12) < lengths[:, None]
    dataset = torch.utils.data.TensorDataset(inputs, targets, mask)

    def by_token(model, batch):
        x, y, valid = batch
        return (model(x).squeeze(-1) - y)[valid].square().mean()

    def by_sample(model, batch):
        return (model(batch[0]).squeeze(-1) - batch[1]).square().mean()

    ragged = [dataset[start:end] for start, end in ((0, 1), (1, 8), (8, 10), (10, 14))]
    loaders = [run.loader(dataset, 14, 2, shuffle=False) for _ in range(3)]
    cases = {
        "equal": (by_sample, lambda: next(loaders[0]), None, None),
        "tokens": (by_token, lambda: next(loaders[1]), lambda batch: batch[2].sum(), None),
        "ragged": (by_sample, lambda: ragged, None, None),
        "clipped": (by_sample, lambda: next(loaders[2]), None, 0.01),
    }
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
    learners = {
        name: run.learner(name, copy.deepcopy(model), lambda params: torch.optim.SGD(params, 1.0), clip=case[3])
        for name, case in cases.items()
    }
    for _ in run.steps(1):
        for name, (loss_fn, batch, weight, clip) in cases.items():
            metrics = learners[name].update(loss_fn, batch(), weight=weight)
            model.zero_grad()
            loss = loss_fn(model, dataset[:])
            loss.backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            pairs = zip(model.parameters(), learners[name].model.parameters(), strict=True)
            error = max((old - new - old.grad).abs().max().item() for old, new in pairs)
            run.log({f"{name}/gradient": error, f"{name}/loss": abs(metrics["loss"] - loss.item())})


def tree_sum(run):
    """Gradients of very different sizes, whose sum shows the order in which they were added."""

    def by_halves(values):
        half = len(values) // 2
        return by_halves(values[:half]) + by_halves(values[half:]) if half else values[0]

    def learner_of(count):
        model = nn.Linear(64, 1, bias=False)
        nn.init.zeros_(model.weight)
        return run.learner(f"of{count}", model, lambda params: torch.optim.SGD(params, 1.0))

    # Of 16 samples in all, so that each micro-batch's share of the batch is exact.
    sizes = [[16], [8, 8], [4, 4, 8], [4] * 4, [2, 2, 4, 4, 4], [2] * 6 + [4], [2] * 8, [1] * 6 + [2] * 5, [1] * 16]
    values = torch.randn(16, 64) * 10 ** (6 * torch.rand(16, 64))
    learners = [learner_of(len(each)) for each in sizes]
    for _ in run.steps(1):
        for learner, counts in zip(learners, sizes, strict=True):
            batch = [value.repeat(count, 1) for value, count in zip(values, counts, strict=False)]
            learner.update(lambda model, x: model(x[0]).sum(), batch)
            expected = by_halves([x[0] * len(x) / 16 for x in batch])
            run.log({f"of{len(counts)}": int((learner.model.weight[0] != -expected).sum())})


class Draws:
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return random.random(), np.random.rand(), torch.rand((), dtype=torch.float64)


def mapping(run):
    def visit(item):
        with (run.output_dir / f"seen{run.rank}.txt").open("a") as seen:
            seen.write(f"{item} ")
        assert not torch.is_grad_enabled()
        return item, torch.rand(2), random.random(), np.random.rand()

    before = torch.get_rng_state()
    results = run.map(visit, range(101))
    assert torch.equal(before, torch.get_rng_state())
    assert [result[0] for result in results] == list(range(101))
    assert run.map(lambda item: item * 2, [5, 6]) == [10, 12]
    assert run.map(visit, []) == []
    chunks = run.map(lambda chunk: chunk, torch.arange(101), batch_size=10)
    assert [len(chunk) for chunk in chunks] == [10] * 10 + [1]
    assert torch.equal(torch.cat(chunks), torch.arange(101))
    draws = [draw for _, pair, *others in results for draw in (*pair.tolist(), *others)]
    run.log(distinct=len(set(draws)), total=sum(draws))

    cache = run.dir / "cache"
    with run.main_first():
        if not cache.exists():
            time.sleep(run.config.get("preparation", 0.3))
            cache.write_text(f"{run.rank} {torch.rand(1)}")
    assert cache.read_text().startswith("0 ")
    assert torch.equal(before, torch.get_rng_state())

    noisy = run.loader(Draws(), 12, 2, workers=2)
    draws = torch.cat([each for _ in range(3) for each in run.map(torch.cat, next(noisy))])
    assert len(draws.unique()) == len(draws) == 108

    data = run.loader(torch.arange(10), 4, 1)
    stream = [int(sample) for _ in range(data.steps_for(epochs=2)) for sample in run.map(lambda x: x, next(data))]
    assert sorted(stream[:10]) == sorted(stream[10:]) == list(range(10))
    assert stream[:10] != stream[10:]
    assert data.epoch == 2


def linear(run):
    """A small run whose behaviour `case` picks."""
    case = run.config.case
    model = nn.Linear(2, 1)
    learner = run.learner(
        "model",
        model,
        lambda params: torch.optim.SGD(params, 0.1),
        schedule=lambda opt: torch.optim.lr_scheduler.CosineAnnealingLR(opt, run.config.steps),
    )
    data = run.loader(torch.randn(16, 2), 6, 2)
    if case == "unseeded":
        model.weight.data += random.SystemRandom().gauss()
    if case == "benchmark":
        torch.backends.cudnn.benchmark = True
    for step in run.steps(run.config.steps):
        if case == "breakpoint" and step == 2:
            breakpoint()
        if case == "stray":
            torch.rand(2 if run.is_main else 1)
        if case == "lonely" and run.is_main:
            run.map(abs, [1, 2, 3])
        scale = float("nan") if case == "diverges" and step == 5 else 1.0
        run.log(learner.update(lambda model, x, scale=scale: scale * model(x).square().mean(), next(data)))
        if case == "break" and step == 4:
            break
    if case == "break":
        assert model.weight.shape == (1, 2)
        model.weight.data.zero_()
    run.log(after=torch.rand(()))


class Curriculum:
    scale = 1.0

    def __init__(self):
        self.inputs = torch.randn(16, 3)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.scale * self.inputs[index]


def habits(run):
    """What loops commonly do beside their update."""
    model = nn.utils.spectral_norm(nn.Linear(3, 3))
    model.a, model.b = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
    learner = run.learner("model", model, lambda params: torch.optim.SGD(params, 0.05))
    samples = Curriculum()
    data = run.loader(samples, 4, 1)

    def loss_fn(model, x):
        # Autograd gives these two parameters views of one gradient.
        return (model(x) + (model.a.unsqueeze(0) + model.b.unsqueeze(0))).square().mean()

    for step in run.steps(run.config.steps):
        samples.scale = 1.0 + step // 3
        if run.is_main:
            model(torch.randn(1, 3))  # a preview, which moves spectral norm's vectors
        run.log(learner.update(loss_fn, next(data)))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(time.sleep, (600,))
