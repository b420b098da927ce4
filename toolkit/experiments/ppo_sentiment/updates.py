"""Turn one step's rollouts into the batches of several updates."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch

from toolkit.experiments.ppo_sentiment.rollouts import Rollouts
from toolkit.experiments.ppo_sentiment.settings import UpdateSettings

T = TypeVar("T")


def micro_batches(batches: Sequence[Rollouts], size: int) -> list[Rollouts]:
    return [each.rows(slice(start, start + size)) for each in batches for start in range(0, len(each.scores), size)]


def update_batches(pieces: Sequence[T], settings: UpdateSettings) -> Iterator[list[T]]:
    """Each pass deals the micro-batches out anew. A step is seeded alike on all ranks, so they deal alike."""
    for _ in range(settings.passes):
        for hand in torch.randperm(len(pieces)).tensor_split(min(settings.per_pass, len(pieces))):
            yield [pieces[index] for index in hand.tolist()]
