"""What every contender trains: the same model, data, loss, optimizer and micro-batches."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, scaled_dot_product_attention


@dataclass
class Workload:
    model: nn.Module
    dataset: object
    loss: Callable
    batch_size: int
    micro_batch_size: int


def collated(batch):
    return batch


def make_optimizer(parameters):
    return torch.optim.AdamW(parameters, 1e-3, fused=True)


class Rows(torch.utils.data.Dataset):
    """Fetches a whole micro-batch at once, so that no contender pays for a Python call on each sample."""

    def __init__(self, *tensors, noise=0.0):
        self.tensors, self.noise = tensors, noise

    def __len__(self):
        return len(self.tensors[0])

    def __getitem__(self, index):
        return self.__getitems__([index])

    def __getitems__(self, indices):
        first, *rest = (tensor[torch.tensor(indices)] for tensor in self.tensors)
        return [first + self.noise * (torch.randn_like(first) + random.random()) if self.noise else first, *rest]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before_attention, self.project, self.merge = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.project(self.before_attention(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.merge(scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.feed(x)


def regression(width, samples, dropout, noise):
    model = nn.Sequential(
        nn.Linear(32, width), nn.GELU(), nn.Dropout(dropout), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1)
    )
    inputs = torch.randn(samples, 32)
    dataset = Rows(inputs, inputs.sin().sum(1, keepdim=True), noise=noise)
    return Workload(model, dataset, lambda model, batch: mse_loss(model(batch[0]), batch[1]), 128, 32)


def transformer():
    """10.4 million parameters on short sequences, so that the gradient's traffic counts."""
    model = nn.Sequential(
        nn.Embedding(2000, 384), *(Block(384) for _ in range(5)), nn.LayerNorm(384), nn.Linear(384, 2000)
    )
    tokens = torch.randint(2000, (4096, 33))

    def loss(model, batch):
        return cross_entropy(model(batch[0][:, :-1]).flatten(0, 1), batch[0][:, 1:].flatten())

    return Workload(model, Rows(tokens), loss, 8, 2)


def mipnerf_dyn(scratch):
    from toolkit.config.compose import compose
    from toolkit.config.settings import read_settings
    from toolkit.experiments.mipnerf_dyn import model, pixels, scene, settings, training

    chosen = read_settings(settings.Settings, compose("mipnerf_dyn").config)
    split = scene.Scene(Path(scratch, "scene"), 1).read_splits(required=("train",))["train"]
    loss = partial(training.pixel_loss, random_background=True)
    return Workload(
        model.DynamicMipNerf(chosen.model), pixels.Pixels(split), loss, chosen.batch_size, chosen.micro_batch_size
    )


def build(name, scratch, scale=1):
    return {
        "mlp": lambda: regression(64, 65536 * scale, 0.0, 0.0),
        "wide_mlp": lambda: regression(round(1000 * scale**0.5), 4096, 0.0, 0.0),
        "augmented": lambda: regression(64, 1024, 0.1, 0.1),
        "transformer": transformer,
        "mipnerf_dyn": lambda: mipnerf_dyn(scratch),
    }[name]()
