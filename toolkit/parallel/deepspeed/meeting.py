"""A rank that waits in a collective of DeepSpeed's or the experiment's sends no weights to one that needs them."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from toolkit.core.context import Context
from toolkit.core.own_code import is_toolkits

_COLLECTIVES = ("all_", "barrier", "monitored_barrier", "broadcast", "gather", "reduce", "scatter")


def meet_before_collectives(context: Context) -> None:
    """From now on, ranks serve each other until all have come to such a collective."""

    def must_meet(arguments: list[Any]) -> bool:
        sharder = context.sharder
        if sharder is None or sharder.lent:  # in the engine, only another learner's weights can be asked for
            return sharder is not None and len(sharder.lent) < len(sharder.blocks)
        return all(each.size() == context.world.size for each in arguments if isinstance(each, dist.ProcessGroup))

    def after_meeting(collective: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(collective)
        def call(*arguments: Any, **options: Any) -> Any:
            is_ours = is_toolkits(caller := sys._getframe(1).f_globals.get("__name__")) and __package__ not in caller
            if not is_ours and must_meet([*arguments, *options.values()]):
                context.world.meet()
            return collective(*arguments, **options)

        return call

    for name, collective in vars(dist).copy().items():
        if name.startswith(_COLLECTIVES) and type(collective) is type(after_meeting):
            setattr(dist, name, after_meeting(collective))
