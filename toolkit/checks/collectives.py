"""The ranks of a run hold the same values, so a collective that the experiment adds counts them once for each rank."""

from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING

import torch.distributed as dist

from toolkit.core.own_code import OwnCode, is_toolkits
from toolkit.errors import ToolkitError
from toolkit.parallel.collectives import COPYING, Collective, answer_instead, before_collectives

if TYPE_CHECKING:
    from toolkit.checks.ranks import RankCheck


def guard_collectives(own: OwnCode, numbers: "RankCheck", shared_work: Callable[[], str | None]) -> None:
    """Refused on one rank too. `shared_work` names the call, if any, in which each rank is on its own."""

    def refuse(call: Collective) -> None:
        if not _is_a_backend(call.caller) and (shared_work() or not _ignores_the_rank_count(call)):
            raise ToolkitError(
                f"The experiment calls torch.distributed.{call.name}, so its result would depend on the number of "
                "ranks. Remove the call: learner.update and run.map give every rank the values of the whole "
                f"batch.{own.here()}"
            )

    def answer(if_alone: object, note: Callable[[FrameType], None], frame: FrameType) -> object | None:
        """A library such as torchmetrics must work as it does in one process, and not share out or add up."""
        module = frame.f_globals.get("__name__", "")
        if own.has_namespace(frame.f_globals):
            note(frame)
        elif not (_is_a_backend(module) or module.startswith("torch.")) or module.startswith("torch.utils.data"):
            return if_alone
        return None

    before_collectives(refuse)
    answer_instead("is_initialized", partial(answer, False, lambda frame: None))
    answer_instead("get_rank", partial(answer, 0, lambda frame: numbers.note_rank()))
    answer_instead("get_world_size", partial(answer, 1, numbers.note_count))


def _ignores_the_rank_count(call: Collective) -> bool:
    extremes = (dist.ReduceOp.MAX, dist.ReduceOp.MIN)
    operations = (each for each in call.arguments if isinstance(each, dist.ReduceOp.RedOpType))
    return call.name.startswith(COPYING) or (call.name == "all_reduce" and any(each in extremes for each in operations))


def _is_a_backend(module: str) -> bool:
    return is_toolkits(module) or module.startswith("deepspeed")
