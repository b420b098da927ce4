"""A step's fingerprint, which does not read large frozen weights at every step."""

import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property

from torch import Tensor, nn

from toolkit.runtime.checkpoint.frozen import WORTH_KEEPING
from toolkit.runtime.checksum import MODULUS, checksum, words_in
from toolkit.runtime.context import Context
from toolkit.runtime.distributed.shards import Shard
from toolkit.runtime.tensors import in_memory_order, inner_tensors
from toolkit.runtime.update.learner import Learner

# A stretch in which each weight is either whole, or among the shards that it gives.
Readable = Callable[[], AbstractContextManager[dict[int, Shard]]]


class Fingerprint:
    """A module's frozen weights are read at fixed steps, and at every step for as long as those show them to change.

    Nothing here follows the checkpoints or the process, so a resume gives the same fingerprints.
    """

    def __init__(self, context: Context, learners: dict[str, Learner], readable: Readable) -> None:
        self._context, self._learners, self._readable = context, learners, readable
        # For a module, its frozen weights' checksum at the last fixed step, and whether it had changed by then.
        self.readings: dict[str, tuple[int, bool]] = {}

    def take(self) -> str | None:
        """Of the weights of the learners and the tracked modules; None if there are none."""
        context, sums = self._context, []
        tracked = {name: list(each.parameters()) for name, each in context.modules.items() if name not in self._trained}
        for name, weights in (self._trained | tracked).items():
            frozen = [each for each in weights if not each.requires_grad]
            if context.job.format_version > 1 and sum(map(_bytes_in, frozen)) >= WORTH_KEEPING:
                with self._readable() as shards:
                    trainable = [each for each in weights if each.requires_grad]
                    sums.append([self._checksum(trainable, shards), self._of_frozen(name, frozen, shards)])
            else:
                sums.append(context.checksums(weights) if name in tracked else self._learners[name].backend.checksums())
        return hashlib.blake2b(repr(sums).encode(), digest_size=8).hexdigest() if sums else None

    @cached_property
    def _trained(self) -> dict[str, list[nn.Parameter]]:
        """Listed once, as the loop begins: a loop that replaces one is stopped before its next checkpoint."""
        return {name: list(learner.model.parameters()) for name, learner in self._learners.items()}

    def _of_frozen(self, name: str, frozen: list[nn.Parameter], shards: dict[int, Shard]) -> int:
        step = self._context.step
        if step is None:
            return self._checksum(frozen, shards)
        if name not in self.readings or step.bit_count() == 1 or step % 1000 == 0:
            now = self._checksum(frozen, shards)
            self.readings[name] = now, name in self.readings and now != self.readings[name][0]
            return now
        last, is_changing = self.readings[name]
        return self._checksum(frozen, shards) if is_changing else last

    def _checksum(self, weights: list[nn.Parameter], shards: dict[int, Shard]) -> int:
        """The elements count in the order of memory, as they do in a shard."""
        world = self._context.world
        if not any(id(each) in shards for each in weights):
            return checksum(in_memory_order(part) for each in weights for part in inner_tensors("", each).values())
        of_whole = of_shards = start = 0
        for weight in weights:
            if shard := shards.get(id(weight)):
                of_shards += checksum([shard.values], start + words_in(shard.cuts[world.rank], weight.dtype))
                start += words_in(shard.cuts[-1], weight.dtype)
                continue
            for part in inner_tensors("", weight).values():
                of_whole += checksum([in_memory_order(part)], start)
                start += words_in(part.numel(), part.dtype)
        return (of_whole + sum(world.gather("a fingerprint", of_shards))) % MODULUS


def _bytes_in(weight: Tensor) -> int:
    # ZeRO stage 3 empties a parameter, and keeps its shape beside it.
    return getattr(weight, "ds_shape", weight.shape).numel() * weight.dtype.itemsize
