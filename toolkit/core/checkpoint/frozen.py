"""Weights that do not change lie in files of their own, which each checkpoint takes over from the one before it."""

import json
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.core.checkpoint.layout import File, Source, bytes_in, identity
from toolkit.core.checkpoint.shared_files import SharedFiles
from toolkit.core.checkpoint.tensor_files import is_storable
from toolkit.core.checksum import INTEGER_OF_WIDTH, Powers, words_in
from toolkit.core.tensors import as_bytes, in_memory_order, inner_tensors
from toolkit.errors import ToolkitError, abbreviate
from toolkit.parallel.shards import Shard
from toolkit.parallel.world import World
from toolkit.record.checkpoints import FROZEN, TENSOR_DIGESTS, Checkpoint
from toolkit.record.files import sha256_of

# Fewer bytes of a module are not worth a second file.
WORTH_KEEPING = 8 * 2**20
_MODULUS = 2**64
_BASE = 0x9E3779B97F4A7C15
# As many as fit a CPU's cache, or hide a GPU's launches.
_POWERS = Powers(_BASE, torch.int64, 2**16, 2**22)


class FrozenWeights:
    """`requires_grad` only says where to look. An edit through `.data` leaves no trace but in the elements."""

    def __init__(self, world: World, modules: dict[str, nn.Module]) -> None:
        self._world, self._modules = world, modules
        self._signatures: dict[str, str] = {}

    def look(self, shards: dict[int, Shard]) -> dict[Hashable, str]:
        """By identity, the signature of each that is as it was at the last look. All ranks must call this."""
        sources = self._sources(shards)
        sums = [_sum_of(each, self._world.rank).to(self._world.device) for each in sources.values()]
        mine = dict(zip(sources, torch.stack(sums).tolist() if sums else [], strict=True))
        by_rank = self._world.gather("a look at the frozen weights", mine)
        whole = [name for name, source in sources.items() if not isinstance(source, Shard)]
        if differing := [name for name in whole if any(each.get(name) != mine[name] for each in by_rank)]:
            raise ToolkitError(
                f"The ranks' frozen weights differ ({abbreviate(differing, 3)}). Look for weights that are set from "
                "a seed from the clock, that depend on run.rank, or that a forward pass changes."
            )
        earlier, self._signatures = self._signatures, {}
        for name, source in sources.items():
            like = source.like if isinstance(source, Shard) else source
            total = sum(each[name] for each in by_rank) if isinstance(source, Shard) else mine[name]
            self._signatures[name] = f"{like.dtype} {list(like.shape)} {list(like.stride())} {total % _MODULUS:016x}"
        return {identity(sources[name]): now for name, now in self._signatures.items() if earlier.get(name) == now}

    def _sources(self, shards: dict[int, Shard]) -> dict[str, Source]:
        found: dict[str, Source] = {}
        for stem, module in self._modules.items():
            own: dict[str, Source] = {}
            for name, parameter in module.named_parameters(stem):
                if not parameter.requires_grad:
                    own |= {name: shards[id(parameter)]} if id(parameter) in shards else inner_tensors(name, parameter)
            own = {name: each for name, each in own.items() if isinstance(each, Shard) or is_storable(each)}
            if sum(map(bytes_in, own.values())) >= WORTH_KEEPING:
                found |= own
        return found


@dataclass(frozen=True)
class Earlier:
    """The files of frozen weights in the previous checkpoint."""

    checkpoint: Checkpoint | None = None
    files: dict[str, Any] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    # For each of those files that is damaged, the SHA-256 that it should have.
    damaged: dict[str, str] = field(default_factory=dict)

    @classmethod
    def in_checkpoint(cls, checkpoint: Checkpoint, shared: SharedFiles, is_last: bool) -> "Earlier":
        def is_sound(name: str) -> bool:
            return bool(sha256_of(checkpoint.path / name) == checkpoint.index["files"][name])

        try:
            if not (is_sound(FROZEN) and is_sound(TENSOR_DIGESTS)):
                return cls()
            listed, digests = (json.loads((checkpoint.path / name).read_bytes()) for name in (FROZEN, TENSOR_DIGESTS))
            hashes = {name: checkpoint.index["files"][name] for name in listed if (checkpoint.path / name).exists()}
            damaged = shared.damaged({checkpoint.path / name: sha256 for name, sha256 in hashes.items()}, is_last)
            files = {name: listed[name] for name in hashes}
            return cls(checkpoint, files, digests, {name: each for name, each in hashes.items() if each in damaged})
        except (OSError, LookupError):  # the weights are then stored anew
            return cls()

    def still_right(self, stem: str, signatures: dict[str, str]) -> list[File]:
        """One that is damaged has no `earlier_name`, and must be written again."""
        return [
            File(stem, 0, signatures=each["signatures"], earlier_name=None if name in self.damaged else name)
            for name, each in self.files.items()
            if each["stem"] == stem and each["signatures"].items() <= signatures.items()
        ]


def _sum_of(source: Source, rank: int) -> Tensor:
    """Of each word times _BASE ** its position in memory, so that the sums of the shards add up to the whole's.

    It is made on the weights' device, and has 64 bits, since a change that it missed would be lost for good.
    """
    values, first = (source.values, source.cuts[rank]) if isinstance(source, Shard) else (in_memory_order(source), 0)
    words = as_bytes(values).view(INTEGER_OF_WIDTH.get(values.element_size(), torch.int32))
    start, powers = words_in(first, values.dtype), _POWERS.on(words.device)
    total = torch.zeros((), dtype=torch.int64, device=words.device)
    for piece in words.split(len(powers)):
        total.add_(piece.long().mul_(powers[: len(piece)]).sum(), alpha=_POWERS.at(start))
        start += len(piece)
    return total
