"""Losses, with their gradients."""

import math
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from toolkit.arithmetic.kernels.losses import MEAN, NONE, ctc_backward
from toolkit.arithmetic.portable.table import Takes, kernel


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def _spread(grad: Tensor, slopes: Tensor, reduction: int) -> Tensor:
    return slopes * (grad / slopes.numel() if reduction == MEAN else grad)


@kernel("mse_loss")
def squared_error(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    error = x - target
    return _reduced(error.mul_(error), reduction)


@kernel("mse_loss_backward")
def squared_error_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _spread(grad, (x - target).mul_(2), reduction)


@kernel("kl_div", Takes.GRAPH)
def divergence(x: Tensor, target: Tensor, reduction: int = MEAN, *, log_target: bool = False) -> Tensor:
    """torch's C++ leaves the order of the two terms to the compiler, and the gradients are added in that order."""
    if log_target:
        return _reduced((target - x) * target.exp(), reduction)
    cross = target * x
    return _reduced(torch.xlogy(target, target) - cross, reduction)


@kernel("poisson_nll_loss", Takes.GRAPH)
def poisson(x: Tensor, target: Tensor, is_log: bool, is_full: bool, eps: float, reduction: int) -> Tensor:
    losses = x.exp() - target * x if is_log else x - target * (x + eps).log()
    if is_full:  # Stirling's approximation
        large = target.clamp(min=1)
        losses = losses + (large * large.log() - large + 0.5 * (math.tau * large).log()) * (target > 1)
    return _reduced(losses, reduction)


@kernel("huber_loss")
def huber(x: Tensor, target: Tensor, reduction: int = MEAN, delta: float = 1.0) -> Tensor:
    size = (x - target).abs()
    within = size.clamp(max=delta)
    return _reduced(within * (size - within * 0.5), reduction)


@kernel("huber_loss_backward")
def huber_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    return _spread(grad, (x - target).clamp(-delta, delta), reduction)


@kernel("smooth_l1_loss")
def smooth_l1(x: Tensor, target: Tensor, reduction: int = MEAN, beta: float = 1.0) -> Tensor:
    return huber(x, target, reduction, beta) / beta if beta else _reduced((x - target).abs(), reduction)


@kernel("smooth_l1_loss_backward")
def smooth_l1_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    return _spread(grad, ((x - target) / beta).clamp(-1, 1) if beta else (x - target).sign(), reduction)


@kernel("binary_cross_entropy")
def binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN) -> Tensor:
    if not ((x >= 0) & (x <= 1)).all():
        raise RuntimeError("binary_cross_entropy takes probabilities, but some are not between 0 and 1")
    # torch has the same floor.
    losses = (target - 1) * (-x).log1p().clamp(min=-100) - target * x.log().clamp(min=-100)
    return _reduced(losses if weight is None else losses * weight, reduction)


@kernel("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    slopes = (x - target) / ((1 - x) * x).clamp(min=1e-12)
    return _spread(grad, slopes if weight is None else slopes * weight, reduction)


@kernel("binary_cross_entropy_with_logits", Takes.GRAPH)
def binary_cross_entropy_of_logits(
    x: Tensor, target: Tensor, weight: Tensor | None = None, positives: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    """torch's formula for the gradient differs between its versions."""
    of_positives = (target if positives is None else target * positives) * logsigmoid(x)
    losses = (target - 1) * logsigmoid(-x) - of_positives
    return _reduced(losses if weight is None else losses * weight, reduction)


@kernel("nll_loss_forward nll_loss2d_forward")
def negative_log_likelihood(
    log_probs: Tensor, targets: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    axis, places, weights, is_ignored = _chosen(log_probs, targets, weight, ignored)
    losses = (-log_probs.gather(axis, places) * weights).masked_fill_(is_ignored, 0).squeeze(axis)
    total_weight = weights.sum()
    return losses.sum() / total_weight if reduction == MEAN else _reduced(losses, reduction), total_weight


@kernel("nll_loss_backward nll_loss2d_backward")
def negative_log_likelihood_backward(
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Tensor:
    axis, places, weights, is_ignored = _chosen(log_probs, targets, weight, ignored)
    grad = grad.unsqueeze(axis) if reduction == NONE else grad / total_weight if reduction == MEAN else grad
    return log_probs.new_zeros(log_probs.shape).scatter_(axis, places, (-grad * weights).masked_fill_(is_ignored, 0))


def _chosen(
    log_probs: Tensor, targets: Tensor, weight: Tensor | None, ignored: int
) -> tuple[int, Tensor, Tensor, Tensor]:
    """The axis of the classes and, with one number along it, each target's class, its weight and if it is ignored."""
    axis = min(log_probs.dim() - 1, 1)
    shape = [*log_probs.shape[:axis], 1, *log_probs.shape[axis + 1 :]]
    if targets.numel() != math.prod(shape) or targets.is_floating_point():
        raise ValueError(f"An input of size {list(log_probs.shape)} got {targets.dtype} targets {list(targets.shape)}")
    is_ignored = (targets == ignored).view(shape)
    places = targets.long().view(shape).masked_fill(is_ignored, 0)
    weights = log_probs.new_ones(shape) if weight is None else weight[places]
    return axis, places, weights.masked_fill_(is_ignored, 0), is_ignored


@kernel("_ctc_loss")
def ctc(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: list[int] | Tensor,
    target_lengths: list[int] | Tensor,
    blank: int = 0,
    zero_infinity: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each sample's loss, and the forward variables [batch, frames, states] of Graves et al. (2006)."""
    (frames, batch, _), lengths = log_probs.shape, _listed(target_lengths)
    starts = [0, *accumulate([targets.shape[1]] * batch if targets.dim() == 2 else lengths)]
    labels = targets.new_full((batch, 2 * max(lengths) + 1), blank, dtype=torch.int64)
    for sample, (start, length) in enumerate(zip(starts, lengths, strict=False)):
        labels[sample, 1 : 2 * length : 2] = targets.flatten()[start : start + length]
    labels = labels.to(log_probs.device)
    emitted = log_probs.gather(2, labels.expand(frames, -1, -1))
    cannot_skip = labels == labels.roll(2, 1)
    # Before the first frame, all paths stand at the first blank. Two states that none reaches lie before it.
    paths = log_probs.new_full((batch, frames + 1, labels.shape[1] + 2), -math.inf)
    paths[:, 0, 2] = 0
    for frame in range(frames):
        before = paths[:, frame]
        ways = torch.stack([before[:, 2:], before[:, 1:-1], before[:, :-2].masked_fill(cannot_skip, -math.inf)])
        paths[:, frame + 1, 2:] = ways.logsumexp(0) + emitted[frame]
    ends = zip(paths, _listed(input_lengths), lengths, strict=True)
    last_two = torch.stack([own[duration, 2 * length + 1 : 2 * length + 3] for own, duration, length in ends])
    return -last_two.logsumexp(1), paths[:, 1:, 2:].contiguous()


@kernel("_ctc_loss_backward")
def ctc_gradient(
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: list[int] | Tensor,
    target_lengths: list[int] | Tensor,
    *rest: object,
) -> Tensor:
    lengths = _listed(input_lengths), _listed(target_lengths)
    return ctc_backward(grad, log_probs, targets.to(log_probs.device), *lengths, *rest)  # type: ignore[arg-type]


def _listed(lengths: list[int] | Tensor) -> list[int]:
    return lengths.tolist() if isinstance(lengths, Tensor) else lengths
