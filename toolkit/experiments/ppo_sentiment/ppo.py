"""PPO (Schulman et al. 2017), with the adaptive KL penalty of Ziegler et al. (2019)."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import toolkit
from toolkit.experiments.ppo_sentiment.policy import FrozenModel, Top
from toolkit.experiments.ppo_sentiment.rollouts import Rollouts, replay, summarise
from toolkit.experiments.ppo_sentiment.settings import PpoSettings, UpdateSettings
from toolkit.experiments.ppo_sentiment.updates import micro_batches, update_batches

_LARGEST_KL_ERROR = 0.2


class Experience(NamedTuple):
    rollouts: Rollouts
    advantages: Tensor
    returns: Tensor


class Ppo:
    def __init__(self, frozen: FrozenModel, settings: PpoSettings, updates: UpdateSettings) -> None:
        self._settings, self._updates = settings, updates
        self._loss = partial(ppo_loss, frozen=frozen, clip=settings.clip, value_weight=settings.value_weight)
        self.state = {"kl_coefficient": settings.kl.coefficient}

    def learn(self, learner: toolkit.Learner, batches: list[Rollouts]) -> dict[str, float]:
        """Returns the last update's metrics, and how many updates there were."""
        settings, coefficient = self._settings, self.state["kl_coefficient"]
        pieces = micro_batches(batches, self._updates.micro_batch_size)
        before = learner.updates
        for batch in update_batches(experience_of(pieces, coefficient, settings.gae_lambda), self._updates):
            metrics = learner.update(self._loss, batch)
            if metrics["update_kl"] > settings.stop_kl:  # equal on all ranks, so they stop together
                break
        error = summarise(batches)["kl"] / settings.kl.target - 1
        self.state["kl_coefficient"] *= 1 + settings.kl.gain * min(max(error, -_LARGEST_KL_ERROR), _LARGEST_KL_ERROR)
        return metrics | {"updates": learner.updates - before, "kl_coefficient": coefficient}


def experience_of(pieces: list[Rollouts], kl_coefficient: float, gae_lambda: float) -> list[Experience]:
    """Advantages are whitened over the whole batch, so that its cut into micro-batches changes none."""
    advantages = [estimate_advantages(piece, kl_coefficient, gae_lambda) for piece in pieces]
    spread, mean = torch.std_mean(torch.cat(advantages), correction=0)
    return [
        Experience(piece, (each - mean) / (spread + 1e-8), each + piece.values)
        for piece, each in zip(pieces, advantages, strict=True)
    ]


def estimate_advantages(rollouts: Rollouts, kl_coefficient: float, gae_lambda: float) -> Tensor:
    """Generalised advantage estimation, undiscounted. Each token pays for its KL, and the last earns the score."""
    penalties = kl_coefficient * (rollouts.log_probs - rollouts.reference_log_probs)
    outcomes = torch.cat([rollouts.values[:, 1:], rollouts.scores[:, None]], dim=1)
    advantages = outcomes - penalties - rollouts.values
    for step in reversed(range(advantages.shape[1] - 1)):
        advantages[:, step] += gae_lambda * advantages[:, step + 1]
    return advantages


def ppo_loss(
    top: Top, batch: Experience, *, frozen: FrozenModel, clip: float, value_weight: float
) -> dict[str, Tensor]:
    log_probs, values = replay(frozen, top, batch.rollouts)
    log_ratio = log_probs - batch.rollouts.log_probs
    ratio = log_ratio.exp()
    gain = torch.minimum(ratio * batch.advantages, ratio.clamp(1 - clip, 1 + clip) * batch.advantages).mean()
    value_loss = (values - batch.returns).square().mean()
    return {
        "loss": value_weight * value_loss - gain,
        "value_loss": value_loss,
        "update_kl": (ratio - 1 - log_ratio).mean(),
        "clipped": ((ratio - 1).abs() > clip).float().mean(),
    }
