"""Where each parameter lies in ZeRO's flat shards.

Checkpoints hold whole tensors for each parameter, as a plain optimizer does. So they load on any rank count, and
without DeepSpeed's own format, which is a pickle.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.parallel.shards import Shard
from toolkit.parallel.world import World
from toolkit.system.deepspeed_zero import fragment_of


@dataclass(frozen=True)
class Piece:
    """This rank's part of a parameter: `length` elements from `start`, which lie in `flat` from `flat_start`."""

    parameter: nn.Parameter
    # On the meta device, with the whole parameter's shape and strides. Its elements count in the order of memory.
    like: Tensor
    flat: Tensor
    start: int
    flat_start: int
    length: int

    def in_flat(self, like_flat: Tensor) -> Tensor:
        return like_flat[self.flat_start : self.flat_start + self.length]

    def in_whole(self, like_parameter: Tensor) -> Tensor:
        if not self.like.is_contiguous():
            like_parameter = like_parameter.permute(self.like.dim_order())
        return like_parameter.reshape(-1)[self.start : self.start + self.length]


class Shards:
    def __init__(self, engine: Any, groups: list[list[nn.Parameter]], world: World) -> None:
        zero = engine.optimizer
        self._optimizer, self._groups, self._world = zero.optimizer, groups, world
        three = engine.zero_optimization_stage() == 3
        self.held = {id(each) for group in (zero.fp16_groups if three else zero.bit16_groups) for each in group}
        numbered = enumerate((group, each) for group, members in enumerate(groups) for each in members)
        # By the parameter's number in a plain optimizer's state.
        self.pieces = {
            number: _stage_three_piece(zero, each, world.rank) if three else _piece(zero, each, group)
            for number, (group, each) in numbered
            if id(each) in self.held
        }

    def state(self) -> dict[str, Any]:
        """As a plain optimizer's, but with a `Shard` for each tensor that no rank has. All ranks must call it."""
        state: dict[int, dict[str, Any]] = {}
        by_rank = self._world.gather("an optimizer's state", [each.length for each in self.pieces.values()])
        for (number, piece), *lengths in zip(self.pieces.items(), *by_rank, strict=True):
            cuts = tuple(accumulate(lengths, initial=0))
            for key, value in self._optimizer.state.get(piece.flat, {}).items():
                is_sharded = isinstance(value, Tensor) and value.shape == piece.flat.shape
                state.setdefault(number, {})[key] = _shard_of(piece, cuts, value) if is_sharded else value
        numbers = iter(range(sum(map(len, self._groups))))
        groups = zip(self._optimizer.param_groups, self._groups, strict=True)
        return {
            "state": state,
            "param_groups": [{**group, "params": [next(numbers) for _ in members]} for group, members in groups],
        }

    def load_state(self, saved: dict[str, Any]) -> None:
        for group, settings in zip(self._optimizer.param_groups, saved["param_groups"], strict=True):
            group.update({key: value for key, value in settings.items() if key != "params"})
        for number, piece in self.pieces.items():
            state = self._optimizer.state[piece.flat]
            for key, value in saved["state"].get(number, {}).items():
                if isinstance(value, Tensor) and value.shape == _stored_shape(piece):
                    if key not in state:
                        state[key] = torch.zeros_like(piece.flat, dtype=value.dtype)
                    piece.in_flat(state[key]).copy_(piece.in_whole(value))
                else:
                    state[key] = value


def _shard_of(piece: Piece, cuts: tuple[int, ...], like_flat: Tensor) -> Shard:
    like = (piece.like if piece.like.dim() else piece.like.view(1)).to(like_flat.dtype)
    return Shard(like, cuts, piece.in_flat(like_flat))


def _stored_shape(piece: Piece) -> torch.Size:
    """Never that of a scalar, so that it can be told from a step count."""
    return piece.like.shape or torch.Size([1])


def _piece(zero: Any, parameter: Any, group: int) -> Piece:
    flat, mapping = zero.single_partition_of_fp32_groups[group], fragment_of(parameter)
    like = torch.empty_like(parameter, device="meta")
    if mapping is None:
        return Piece(parameter, like, flat, 0, 0, 0)
    whole, local = mapping.lp_fragment_address, mapping.hp_fragment_address
    return Piece(parameter, like, flat, whole.start, local.start, local.numel)


def _stage_three_piece(zero: Any, parameter: Any, rank: int) -> Piece:
    sub_group, flat_start, padded_length = zero.grad_position[zero.get_param_id(parameter)]
    start = rank * padded_length
    length = max(0, min(padded_length, parameter.ds_numel - start))
    like = torch.empty(parameter.ds_shape, device="meta")
    return Piece(parameter, like, zero.fp32_partitioned_groups_flat[sub_group], start, flat_start, length)
