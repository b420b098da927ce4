"""The one wrapper of `torch.distributed`, which has no hook of its own that runs before a collective.

A listener is told of each collective that toolkit does not make itself. Until there is one, nothing is wrapped.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Any

import torch.distributed as dist

from toolkit.core.own_code import is_toolkits
from toolkit.system.cpython import caller

# How the names of torch's functions begin.
COPYING = ("barrier", "monitored_barrier", "broadcast")
COMBINING = ("all_reduce", "all_gather", "all_to_all", "reduce", "gather", "scatter")
POINT_TO_POINT = ("send", "recv", "isend", "irecv")


@dataclass(frozen=True)
class Collective:
    name: str
    # By position or by keyword.
    arguments: list[Any]
    # The module on whose behalf torch is working.
    caller: str

    def involves_all(self, ranks: int) -> bool:
        groups = (each for each in self.arguments if isinstance(each, dist.ProcessGroup))
        return not self.name.startswith(POINT_TO_POINT) and all(each.size() == ranks for each in groups)


_listeners: list[Callable[[Collective], None]] = []


def before_collectives(listener: Callable[[Collective], None]) -> None:
    """Listeners are called in the order in which they came. One may raise, and so refuse the call."""
    if not _listeners:
        for name, function in vars(dist).copy().items():
            if name.startswith(COPYING + COMBINING + POINT_TO_POINT) and type(function) is FunctionType:
                setattr(dist, name, _announced(name, function))
    _listeners.append(listener)


def answer_instead(name: str, answer: Callable[[FrameType], object | None]) -> None:
    """For a question such as `get_rank`. `answer` gets the frame that asks, and returns None to let torch answer."""
    question = getattr(dist, name)

    @functools.wraps(question)
    def ask(*arguments: Any, **options: Any) -> Any:
        found = answer(caller())
        return question(*arguments, **options) if found is None else found

    setattr(dist, name, ask)


def _announced(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if not is_toolkits(module := _on_behalf_of(caller())):
            for listener in _listeners:
                listener(Collective(name, [*arguments, *options.values()], module))
        return function(*arguments, **options)

    return call


def _on_behalf_of(frame: FrameType) -> str:
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", __name__)):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", ""))
