"""Filtered behaviour cloning: imitate the best-rewarded rollouts, with no value head and no KL penalty."""

import torch
from torch import Tensor

import toolkit
from toolkit.experiments.ppo_sentiment.policy import FrozenModel, Top
from toolkit.experiments.ppo_sentiment.rollouts import Rollouts, replay
from toolkit.experiments.ppo_sentiment.settings import CloningSettings, UpdateSettings
from toolkit.experiments.ppo_sentiment.updates import micro_batches, update_batches


class Cloning:
    def __init__(self, frozen: FrozenModel, settings: CloningSettings, updates: UpdateSettings) -> None:
        self._frozen, self._keep, self._updates = frozen, settings.keep, updates
        self.state: dict[str, float] = {}

    def learn(self, learner: toolkit.Learner, batches: list[Rollouts]) -> dict[str, float]:
        """Returns the last update's metrics, and how many updates there were."""
        pieces = micro_batches(best_of(batches, self._keep), self._updates.micro_batch_size)
        metrics = [learner.update(self._loss, batch) for batch in update_batches(pieces, self._updates)]
        return metrics[-1] | {"updates": len(metrics)}

    def _loss(self, top: Top, rollouts: Rollouts) -> Tensor:
        return -replay(self._frozen, top, rollouts)[0].mean()


def best_of(batches: list[Rollouts], share: float) -> list[Rollouts]:
    """That share of all episodes, and at least one. Ties with the last of them are kept too."""
    scores = torch.cat([each.scores for each in batches])
    least = scores.topk(max(round(share * len(scores)), 1)).values[-1]
    return [each.rows(each.scores >= least) for each in batches]
