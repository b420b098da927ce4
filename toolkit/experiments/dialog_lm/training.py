"""The loss, the optimizer and its schedule."""

import math

from torch import Tensor, nn
from torch.nn import functional
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from toolkit.experiments.dialog_lm.settings import OptimizerSettings
from toolkit.experiments.dialog_lm.windows import PADDING, TokenBatch, collate

LENGTH_STEP = 64


def collate_to_few_lengths(windows: list[list[int]]) -> TokenBatch:
    """Each length is compiled anew."""
    inputs, targets = collate(windows)
    room = (0, -inputs.shape[1] % LENGTH_STEP)
    return TokenBatch(functional.pad(inputs, room), functional.pad(targets, room, value=PADDING))


def token_loss(model: nn.Module, batch: TokenBatch) -> Tensor:
    real = batch.targets != PADDING
    return functional.cross_entropy(model(batch.inputs, real), batch.targets[real])


def make_optimizer(parameters: list[nn.Parameter], settings: OptimizerSettings) -> AdamW:
    groups = [
        {"params": [each for each in parameters if each.dim() > 1], "weight_decay": settings.weight_decay},
        {"params": [each for each in parameters if each.dim() <= 1], "weight_decay": 0.0},
    ]
    return AdamW(groups, lr=settings.lr, betas=(0.9, 0.95))


def make_schedule(optimizer: Optimizer, settings: OptimizerSettings, steps: int) -> LambdaLR:
    """A linear warm-up, then half a cosine down to the final rate."""

    def factor(step: int) -> float:
        if step < settings.warmup_steps:
            return (step + 1) / settings.warmup_steps
        progress = min((step - settings.warmup_steps) / max(steps - settings.warmup_steps, 1), 1)
        final = settings.final_lr / settings.lr
        return final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2

    return LambdaLR(optimizer, factor)
