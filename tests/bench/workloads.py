"""What every contender trains: the same model, data, loss, optimizer and batch."""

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


class Gpt(nn.Module):
    def __init__(self, vocabulary, length, width, depth, tied):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)), nn.LayerNorm(width))
        self.head = nn.Linear(width, vocabulary, bias=False)
        if tied:
            self.tokens.weight = self.head.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.tokens(tokens) + self.positions))


def convolution(inputs, outputs, kernel, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.body = nn.Sequential(
            convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            convolution(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu_()


class ResNet50(nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        layers, inputs = [convolution(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], width
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for block in range(blocks):
                layers.append(Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
                inputs = 4 * width << stage
        self.body, self.head = nn.Sequential(*layers), nn.Linear(inputs, classes)

    def forward(self, pictures):
        return self.head(self.body(pictures / 255).mean((2, 3)))


def regression(width, samples, dropout, noise):
    model = nn.Sequential(
        nn.Linear(32, width), nn.GELU(), nn.Dropout(dropout), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1)
    )
    inputs = torch.randn(samples, 32)
    dataset = Rows(inputs, inputs.sin().sum(1, keepdim=True), noise=noise)
    return Workload(model, dataset, lambda model, batch: mse_loss(model(batch[0]), batch[1]), 128, 32)


def transformer(size, deeper=1):
    """On a GPU, GPT-2's 124 million parameters. On a CPU, 10 million and short sequences, so that traffic counts."""
    on_gpu = size == "gpu"
    vocabulary, length, width, depth = (50304, 1024, 768, 12) if on_gpu else (2000, 32, 384, 5)
    tokens = torch.randint(vocabulary, (4096, length + 1))

    def loss(model, batch):
        return cross_entropy(model(batch[0][:, :-1]).flatten(0, 1), batch[0][:, 1:].flatten())

    model = Gpt(vocabulary, length, width, depth * deeper, on_gpu)
    return Workload(model, Rows(tokens), loss, *((32, 8) if on_gpu else (8, 2)))


def resnet(size):
    """On a CPU it has a quarter of the channels and small pictures, and still all 53 BatchNorm layers."""
    width, classes, side, batch_size = (64, 1000, 224, 256) if size == "gpu" else (16, 10, 64, 32)
    dataset = Rows(torch.randint(256, (2048, 3, side, side), dtype=torch.uint8), torch.randint(classes, (2048,)))

    def loss(model, batch):
        return cross_entropy(model(batch[0]), batch[1])

    return Workload(ResNet50(width, classes), dataset, loss, batch_size, batch_size // 4)


def mipnerf_dyn(scratch, size):
    from toolkit.config.compose import compose
    from toolkit.config.settings import read_settings
    from toolkit.experiments.mipnerf_dyn import model, pixels, scene, settings, training

    chosen = read_settings(settings.Settings, compose("mipnerf_dyn", ["size=paper"] if size == "gpu" else []).config)
    split = scene.Scene(Path(scratch, "scene"), 1).read_splits(required=("train",))["train"]
    loss = partial(training.pixel_loss, random_background=chosen.background == "random")
    return Workload(
        model.DynamicMipNerf(chosen.model), pixels.Pixels(split), loss, chosen.batch_size, chosen.micro_batch_size
    )


def build(task):
    """The batch grows, if need be, until all ranks have as many micro-batches. The peers can do with no less."""
    scale, size = task.scale, task.size
    work = {
        "mlp": lambda: regression(64, 65536 * scale, 0.0, 0.0),
        "wide_mlp": lambda: regression(round(1000 * scale**0.5), 4096, 0.0, 0.0),
        "augmented": lambda: regression(64, 1024, 0.1, 0.1),
        "transformer": lambda: transformer(size),
        "deep_transformer": lambda: transformer(size, deeper=5),
        "resnet": lambda: resnet(size),
        "mipnerf_dyn": lambda: mipnerf_dyn(task.scratch, size),
    }[task.workload]()
    work.batch_size += -work.batch_size % (work.micro_batch_size * task.ranks)
    return work
