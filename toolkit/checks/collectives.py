"""The ranks of a run hold the same values, so a collective that the experiment adds counts them once for each rank."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch.distributed as dist

from toolkit.checks.rank_numbers import RankNumbers
from toolkit.core.own_code import OwnCode, is_toolkits
from toolkit.errors import ToolkitError

_COMBINING = ("all_reduce", "all_gather", "all_to_all", "reduce", "gather", "scatter", "send", "recv", "isend", "irecv")
_COPYING = ("barrier", "monitored_barrier", "broadcast")


def guard_collectives(
    own: OwnCode, numbers: RankNumbers, shared_work: Callable[[], str | None], meet: Callable[[], None]
) -> None:
    """Refused on one rank too. `shared_work` names the call, if any, in which each rank is on its own."""

    def guarded(name: str, collective: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(collective)
        def call(*arguments: Any, **options: Any) -> Any:
            is_ours = _is_a_backend(_caller(sys._getframe(1)))
            if not is_ours and (shared_work() or not _ignores_the_rank_count(name, [*arguments, *options.values()])):
                raise ToolkitError(
                    f"The experiment calls torch.distributed.{name}, so its result would depend on the number of "
                    "ranks. Remove the call: learner.update and run.map give every rank the values of the whole "
                    f"batch.{own.here()}"
                )
            if not is_ours:
                meet()
            return collective(*arguments, **options)

        return call

    def answering(question: Callable[..., Any], if_alone: object, note: Callable[[FrameType], None]) -> Any:
        """A library such as torchmetrics must work as it does in one process, and not share out or add up."""

        @functools.wraps(question)
        def ask(*arguments: Any, **options: Any) -> Any:
            frame = sys._getframe(1)
            module = frame.f_globals.get("__name__", "")
            if own.has_namespace(frame.f_globals):
                note(frame)
            elif not (_is_a_backend(module) or module.startswith("torch.")) or module.startswith("torch.utils.data"):
                return if_alone
            return question(*arguments, **options)

        return ask

    for name, collective in vars(dist).copy().items():
        if name.startswith(_COMBINING + _COPYING) and type(collective) is type(guarded):
            setattr(dist, name, guarded(name, collective))
    dist.is_initialized = answering(dist.is_initialized, False, lambda frame: None)
    dist.get_rank = answering(dist.get_rank, 0, lambda frame: numbers.note_rank())
    dist.get_world_size = answering(dist.get_world_size, 1, numbers.note_count)


def _ignores_the_rank_count(name: str, arguments: list[Any]) -> bool:
    extremes = (dist.ReduceOp.MAX, dist.ReduceOp.MIN)
    operations = (each for each in arguments if isinstance(each, dist.ReduceOp.RedOpType))
    return name.startswith(_COPYING) or (name == "all_reduce" and any(each in extremes for each in operations))


def _is_a_backend(module: str) -> bool:
    return is_toolkits(module) or module.startswith("deepspeed")


def _caller(frame: FrameType) -> str:
    """The module on whose behalf torch is working."""
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", __name__)):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", ""))
