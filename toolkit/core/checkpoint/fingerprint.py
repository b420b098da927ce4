"""A step's fingerprint, which does not read large frozen weights at every step."""

import hashlib
from collections.abc import Collection

from torch import Tensor, nn

from toolkit.core.checkpoint.frozen import WORTH_KEEPING
from toolkit.core.checksum import begin_checksum, read_checksums
from toolkit.core.context import Context
from toolkit.parallel.fsdp.measures import checksums, plain_sums
from toolkit.parallel.shards import Shard


class Fingerprint:
    """A module's frozen weights are read at fixed steps, and at every step for as long as those show them to change.

    Nothing here follows the checkpoints or the process, so a resume gives the same fingerprints.
    """

    def __init__(self, context: Context, learners: Collection[str]) -> None:
        self._context, self._learners = context, learners
        self._is_plain = context.job.format.has_plain_fingerprint
        # For a module, its frozen weights' checksum at the last fixed step, and whether it had changed by then.
        self.readings: dict[str, tuple[int, bool]] = {}

    def take(self, shards: dict[int, Shard]) -> str | None:
        """Of the weights of the learners and the tracked modules; None if there are none."""
        context = self._context
        weights = context.follow_weights()
        if not (models := {name: weights[name] for name in self._learners} | weights):  # the learners' come first
            return None
        if self._is_plain:
            sums = [plain_sums(context.world, _sources(each, shards)) for each in models.values()]
        else:
            sums = self._checksums(models, shards)
        return hashlib.blake2b(repr(sums).encode(), digest_size=8).hexdigest()

    def _checksums(self, models: dict[str, list[nn.Parameter]], shards: dict[int, Shard]) -> list[list[int]]:
        """For each model one, and a second for its frozen weights if they are large."""
        frozen = {name: [each for each in weights if not each.requires_grad] for name, weights in models.items()}
        frozen = {name: weights for name, weights in frozen.items() if sum(w.nbytes for w in weights) >= WORTH_KEEPING}
        rest = [[w for w in each if w.requires_grad] if name in frozen else each for name, each in models.items()]
        due = {name: weights for name, weights in frozen.items() if self._is_fixed_step(name) or self.readings[name][1]}
        if shards:
            found = checksums(self._context.world, [_sources(each, shards) for each in (*rest, *due.values())])
        else:
            found = read_checksums([begin_checksum([(each, 0)]) for each in (*rest, *due.values())])
        fresh = dict(zip(due, found[len(rest) :], strict=True))
        for name, now in fresh.items():
            if self._context.step is not None and self._is_fixed_step(name):
                self.readings[name] = now, name in self.readings and now != self.readings[name][0]
        second = {name: [fresh[name] if name in fresh else self.readings[name][0]] for name in frozen}
        return [[first, *second.get(name, [])] for name, first in zip(models, found, strict=False)]

    def _is_fixed_step(self, name: str) -> bool:
        step = self._context.step
        return step is None or name not in self.readings or step.bit_count() == 1 or step % 1000 == 0


def _sources(weights: list[nn.Parameter], shards: dict[int, Shard]) -> list[Tensor | Shard]:
    return [shards.get(id(each), each) for each in weights]
