"""Seconds for a step under toolkit, and in a hand-written loop that is timed before and after it.

Both take four micro-batches from the host, compute in bf16 and step AdamW. The hand-written loop logs nothing, and
keeps torch's default switches. toolkit logs each step, and runs its checks.
"""

import contextlib
import itertools
import time

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import BatchSampler, DataLoader, TensorDataset

MICRO_BATCHES = 4


def mlp(is_tiny):
    """So small that the host's work decides."""
    width, size = (8, 2) if is_tiny else (256, 256)
    model = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 10))
    return model, TensorDataset(torch.randn(16 * size, width), torch.randint(10, (16 * size,))), size


def transformer(is_tiny):
    width, depth, length, words, size = (8, 1, 4, 16, 1) if is_tiny else (512, 6, 512, 8192, 8)
    layers = (nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True) for _ in range(depth))
    model = nn.Sequential(nn.Embedding(words, width), *layers, nn.Linear(width, words))
    return model, TensorDataset(*torch.randint(words, (2, 16 * size, length))), size


def loss_of(model, batch):
    return functional.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def adamw(parameters):
    return torch.optim.AdamW(parameters, 1e-4)


def now(device):
    torch.get_device_module(device.type).synchronize()
    return time.perf_counter()


@contextlib.contextmanager
def default_switches():
    torch.use_deterministic_algorithms(False)
    with torch.autograd.set_multithreading_enabled(torch.cuda.is_initialized()):
        yield
    torch.use_deterministic_algorithms(True)


def by_hand(make, device, is_tiny, warm_up, timed):
    model, samples, size = make(is_tiny)
    optimizer = adamw(model.to(device).parameters())
    order = BatchSampler(itertools.cycle(range(len(samples))), size, drop_last=True)
    batches = iter(DataLoader(samples, batch_size=None, sampler=order, pin_memory=device.type != "cpu"))
    with default_switches():
        for step in range(warm_up + timed):
            if step == warm_up:
                began = now(device)
            for batch in itertools.islice(batches, MICRO_BATCHES):
                with torch.autocast(device.type, torch.bfloat16):
                    loss = loss_of(model, [each.to(device, non_blocking=True) for each in batch])
                (loss / MICRO_BATCHES).backward()
            optimizer.step()
            optimizer.zero_grad()
        return (now(device) - began) / timed


def main(run):
    is_tiny, makers = run.config.tiny, {"mlp": mlp, "transformer": transformer}
    # The checks watch each of a learner's first 24 steps, which a real run soon leaves behind.
    warm_up, timed = (1, 2) if is_tiny else (30, 50)
    before = {name: by_hand(make, run.device, is_tiny, warm_up, timed) for name, make in makers.items()}
    learners, loaders = {}, {}
    for name, make in makers.items():
        model, samples, size = make(is_tiny)
        learners[name] = run.learner(name, model, adamw)
        loaders[name] = run.loader(samples, MICRO_BATCHES * size, size)
    turn, stamps = warm_up + timed + 1, {name: [] for name in makers}
    for step in run.steps(turn * len(makers)):
        name = list(makers)[(step - 1) // turn]
        if (step - 1) % turn in (warm_up, warm_up + timed):
            stamps[name].append(now(run.device))
        run.log(learners[name].update(loss_of, next(loaders[name])))
    after = {name: by_hand(make, run.device, is_tiny, warm_up, timed) for name, make in makers.items()}
    return {
        name: {"toolkit": (end - start) / timed, "by_hand": (before[name] + after[name]) / 2}
        for name, (start, end) in stamps.items()
    }
