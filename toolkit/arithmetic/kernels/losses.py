"""The loss over pixels, and the backward pass of CTC."""

import math
from itertools import accumulate

import torch
from torch import Tensor

from .sums import wide

NONE, MEAN, SUM = range(3)


def pixel_nll(
    log_probs: Tensor, targets: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    """The loss and the pixels' total weight. torch refuses only to add up the pixels' losses, not to find them."""
    dtype, counts = wide(log_probs.dtype), targets != ignored
    losses, _ = torch.ops.aten.nll_loss2d_forward(log_probs, targets, weight, NONE, ignored)
    weights = counts if weight is None else weight[targets.long().where(counts, 0)].where(counts, 0)
    total, total_weight = losses.sum(dtype=dtype), weights.sum(dtype=dtype)
    return (total / total_weight if reduction == MEAN else total).to(log_probs.dtype), total_weight.to(log_probs.dtype)


def ctc_backward(
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: list[int],
    target_lengths: list[int],
    losses: Tensor,
    log_alpha: Tensor,
    blank: int,
    zero_infinity: bool = False,
) -> Tensor:
    """Equation 16 of Graves et al. (2006). A state is a label of the target, or a blank before or after one."""
    (frame_count, batch, classes), device = log_probs.shape, log_probs.device
    frames, states = torch.arange(frame_count, device=device), torch.arange(log_alpha.shape[2], device=device)
    starts = [0, *accumulate([targets.shape[1]] * batch if targets.dim() == 2 else target_lengths)]
    on_the_host = torch.tensor([input_lengths, target_lengths, starts[:batch]], device="cpu")
    durations, lengths, firsts = on_the_host.to(device, non_blocking=True)[..., None]
    positions, samples = states[: len(states) // 2], torch.arange(batch, device=device)[:, None]

    def labels_at(places: Tensor) -> Tensor:
        is_label = positions < lengths
        return targets.flatten()[(firsts + places).where(is_label, 0)].long().where(is_label, blank)

    # The backward variables are the forward ones of the reversed problem, which torch's own kernel finds.
    by_sample = log_probs.transpose(0, 1)
    back_frames, back_states = (durations - 1 - frames).clamp(min=0), (2 * lengths - states).clamp(min=0)
    reversed_problem = by_sample[samples, back_frames].transpose(0, 1), labels_at(lengths - 1 - positions)
    _, reversed_alpha = torch.ops.aten._ctc_loss(*reversed_problem, input_lengths, target_lengths, blank, False)
    log_beta = reversed_alpha[samples, back_frames].gather(2, back_states[:, None].expand_as(log_alpha))

    labels = torch.full_like(back_states, blank)
    labels[:, 1::2] = labels_at(positions)
    log_paths = log_alpha + log_beta
    emitted = by_sample.gather(2, labels[:, None].expand_as(log_alpha))
    is_reached = (states <= 2 * lengths)[:, None] & (log_paths > -math.inf)
    shares = (log_paths + losses.view(-1, 1, 1) - emitted).exp().where(is_reached, 0)
    by_class = shares.new_zeros(batch * classes, frame_count)
    by_class.index_add_(0, (samples * classes + labels).flatten(), shares.mT.flatten(0, 1))

    result = log_probs.exp().contiguous().sub_(by_class.view(batch, classes, frame_count).permute(2, 0, 1))
    result.mul_(grad.reshape(-1, 1)).masked_fill_(losses.isposinf()[:, None], 0 if zero_infinity else math.nan)
    return result.masked_fill_((frames >= durations).T[..., None], 0)
