"""Small models of the kinds that torch's deterministic mode stops on CUDA, or leaves to depend on the process."""

import contextlib

import like_cuda
import torch
from torch import nn
from torch.nn import functional

import toolkit

MICRO_BATCHES = 6


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.bottom = nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), nn.Conv2d(4, 4, 3, padding=1)
        self.head = nn.Conv2d(12, 3, 1)

    def forward(self, pictures):
        top = self.top(pictures).relu()
        pooled, winners = functional.max_pool2d(top, 2, return_indices=True)
        bottom = self.bottom(pooled)
        context = functional.interpolate(functional.adaptive_avg_pool2d(bottom, 3), top.shape[2:], mode="bicubic")
        raised = functional.interpolate(bottom, scale_factor=2, mode="bilinear")
        scores = self.head(torch.cat([top + context, raised, functional.max_unpool2d(bottom, winners, 2)], 1))
        labels = (pictures > 0).sum(1).where(pictures[:, 0] < 1.5, 255)
        return functional.cross_entropy(scores, labels, scores.new_tensor([1, 0.5, 2]), ignore_index=255)


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.flow = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 3, padding=1)

    def forward(self, pictures):
        grid = functional.affine_grid(torch.eye(2, 3).to(pictures).expand(len(pictures), 2, 3), pictures.shape, True)
        grid, features = grid + 0.1 * self.flow(pictures).movedim(1, -1), self.features(pictures)
        # The first of these is cuDNN's, and the second torch's own.
        warped = functional.grid_sample(features, grid, align_corners=True)
        warped = warped + functional.grid_sample(features, grid, padding_mode="border", align_corners=False)
        return (warped - pictures.roll(1, 3)).square().mean()


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = nn.Conv1d(16, 4, 3, padding=1, padding_mode="reflect")

    def forward(self, pictures):
        log_probs = self.scores(pictures.flatten(1, 2)).permute(2, 0, 1).log_softmax(2)
        return functional.ctc_loss(log_probs, 1 + (pictures[:, 0, 0, :3] > 0), [8, 6], [3, 2])


class Lstm(nn.Module):
    """cuDNN has a dropout state of its own, which torch makes anew after each seeding."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8, num_layers=2, dropout=0.3, batch_first=True)

    def forward(self, pictures):
        return (self.lstm(pictures[:, 0])[0] - 0.5).square().mean()


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(4), nn.Conv2d(4, 1, 4))

    def forward(self, pictures):
        mixed = pictures.lerp(torch.randn_like(pictures), 0.5).requires_grad_()
        (slopes,) = torch.autograd.grad(self.score(mixed).sum(), mixed, create_graph=True)
        penalty = (slopes.flatten(1).norm(dim=1) - 1).square().mean()
        return penalty + 0.1 * (self.score(mixed) - self.score(pictures)).mean()


class Sequences(nn.Module):
    """For `torch.compile`: sums whose kernels depend on the length, dropout, and a stand-in's operation."""

    def __init__(self):
        super().__init__()
        self.gains = nn.Parameter(torch.ones(()))

    def forward(self, values):
        longer = functional.pad(values[None] * self.gains, (2, 2), mode="reflect")
        return functional.dropout(longer, 0.2, self.training).square().mean()


MODELS = {"unet": UNet, "flow": Flow, "speech": Speech, "lstm": Lstm, "critic": Critic}


def main(run: toolkit.Run):
    key = {"cpu": "CPU", "sim": "PrivateUse1"}.get(run.device.type)
    with like_cuda.refusing(key=key) if key else contextlib.nullcontext():
        train(run)


def train(run):
    learners = {}
    for name in run.config.models:
        model = torch.compile(Sequences()) if name == "compiled" else MODELS[name]()
        learners[name] = run.learner(name, model, lambda params: torch.optim.Adam(params, 2e-2))
    pictures = list(torch.randn(MICRO_BATCHES, 2, 2, 8, 8))
    # Each of three ranks meets another length first.
    sequences = [torch.randn(1, length) for length in (19, 19, 500, 19, 5000, 500)]
    for _ in run.steps(run.config.steps):
        for name, learner in learners.items():
            metrics = learner.update(lambda model, each: model(each), sequences if name == "compiled" else pictures)
            run.log(metrics, prefix=f"{name}/")
