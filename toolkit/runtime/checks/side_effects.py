"""A loss, or run.map's function, runs on whichever rank has the item. So it must leave nothing behind that counts."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor, nn

from toolkit.errors import ToolkitError
from toolkit.runtime.context import Context
from toolkit.runtime.own_code import OwnCode, quote
from toolkit.runtime.tensors import value_digest
from toolkit.runtime.variables.contents import GENERATORS
from toolkit.runtime.variables.flows import CLOCKS
from toolkit.runtime.variables.parts import ABSENT
from toolkit.runtime.variables.uses import Uses
from toolkit.runtime.variables.watch import CONTENTS, Change, Watch


@dataclass(frozen=True)
class Work:
    """The words for a function, its items, and what to do in place of a side effect."""

    function: str
    item: str
    remedy: str


LOSS = Work(
    "The loss function",
    "micro-batch",
    "Return the value in the loss's dict or from run.map, and change the variable in the loop.",
)
MAP = Work("run.map's function", "item", "Return the value, and use the list that run.map gives.")


class SideEffects:
    """Make it before the work, and call `check` after it. All ranks must do both."""

    def __init__(self, context: Context, work: Work, function: Callable[..., Any], partner: object = None) -> None:
        self._context, self._work, self._function = context, work, function
        self._roots = context.modules | {"self": function, "combine": partner}
        self._watch = self._look()
        context.buffers.adopt(self._watch.modules(), context.world)

    def check(self, again: Callable[[int], Any], results: dict[int, Any], is_shared: bool, always: bool) -> None:
        """`results` has this rank's first and last, by index, and `again(index)` must give the same.

        Work that is not shared has one item, and rank 0 does it on any number of ranks.
        """
        changes = self._telling(self._watch.changes())
        uses = Uses(self._watch)
        suspects = [each for each in changes if not uses.is_only_printed(each.name(self._watch.own))]
        if not (always or suspects) or not results or (changes and not is_shared):
            return
        if not changes:  # the last is repeated only to see what it does to them
            results = {min(results): results[min(results)]}
        settled, repeats, varying = self._look(), {}, set[str]()
        # What a repeat changes is put back, so that a count kept for printing is right.
        with settled.undoing(self._telling) as later, _noting_calls(self._watch.own) as calls:
            for index in sorted(results):
                repeats[index] = again(index)
                varying |= _differing(self._telling(settled.changes()) if changes else [])
        if calls.read_a_clock:
            suspects = [each for each in suspects if not _may_be_a_timing(each)]
        growing = _differing(later)
        if _digest(repeats, calls.read_a_clock) != _digest(dict(sorted(results.items())), calls.read_a_clock):
            self._stop(next((each for each in changes if each.spelling in growing), next(iter(changes), None)), uses)
        for change in suspects:
            if change.spelling in growing or self._is_read_later(change, uses, calls, change.spelling in varying):
                self._stop(change, uses)
        if self._work is MAP:  # an evaluation with other data must not find them filled
            self._context.caches.add(suspects)

    def compare_ranks(self, result_here: Callable[[], Any]) -> None:
        """All ranks work on one and the same item."""
        with self._look().undoing(self._telling), _noting_calls(self._watch.own) as calls:
            result = result_here()
        gather = self._context.world.gather
        is_timed = any(gather("the clocks that an item read", calls.read_a_clock))
        mine = _digest(result, is_timed)
        if any(each != mine for each in gather("one item's result on all ranks", mine)):
            raise ToolkitError(
                f"{self._work.function} gives one {self._work.item} different results on different ranks, so the run "
                "would depend on their number. Look for a value that it uses, and which depends on run.rank, on an "
                f"unseeded generator, or on something that only rank 0 does.{self._watch.own.here()}"
            )

    def _look(self) -> Watch:
        return Watch(self._context.own_code, self._context.model_tensors(), glance=True).add(self._roots)

    def _telling(self, changes: Iterator[Change]) -> list[Change]:
        """Buffers have a check of their own, and ZeRO gives a module another table of parameters."""
        buffers = self._context.buffers
        adopted = set(map(id, buffers.current()))
        changes = (each for each in changes if each.key not in ("training", "_parameters"))
        return [
            each
            for each in changes
            if id(each.holder.thing) not in adopted and not buffers.has_slot(each.holder.thing, each.key)
        ]

    def _is_read_later(self, change: Change, uses: Uses, calls: "Calls", varies: bool) -> bool:
        """The last item's value is left there, or a table of this rank's items. Each rank has other items."""
        frames, holder, name = self._watch.own.frames(), change.holder, change.name(self._watch.own)
        owner = holder.parent.thing if holder.parent and holder.step == "_buffers" else holder.thing
        is_constant = change.key is not CONTENTS and isinstance(change.new, str | bool | None)
        is_in_place = change.key is CONTENTS and holder.items is None
        is_features = not (is_in_place or _is_number(change.new))
        # A layer keeps its attention or its table for a picture, which the loop draws after a forward pass of its own.
        is_kept_by_layer = isinstance(owner, nn.Module) and is_features
        if not frames or is_constant or is_kept_by_layer or isinstance(holder.thing, GENERATORS):
            return False
        is_table = is_in_place or (change.old is ABSENT and isinstance(owner, dict))
        running = {frame.f_code.co_name for frame in frames}
        if not is_features and (varies or is_table) and uses.is_read_outside(name, calls.functions | running):
            return True
        return uses.is_read_after(name, frames[0], only_in_its_loop=is_features and isinstance(change.key, str))

    def _stop(self, cause: Change | None, uses: Uses) -> None:
        work = self._work
        if cause is None:
            code = getattr(self._function, "__code__", None)
            raise ToolkitError(
                f"{work.function} gave two results for one {work.item}, so the run could not be repeated. Look for a "
                "generator without a seed, a clock, or an object that remembers earlier calls. Draw from the global "
                "Python, numpy and torch generators, which the run seeds."
                + (quote(code.co_filename, code.co_firstlineno) if code else self._watch.own.here())
            )
        is_generator = isinstance(cause.holder.thing, GENERATORS)
        remedy = "Draw from the global generators, which the run seeds." if is_generator else work.remedy
        raise ToolkitError(
            f"{work.function} changes '{cause.spelling}'. Each rank runs it on its own share, so the result would "
            f"depend on the number of ranks. {remedy}{uses.line_that_changes(cause.name(self._watch.own))}"
        )


def _differing(changes: list[Change]) -> set[str]:
    return {each.spelling for each in changes if value_digest(each.old) != value_digest(each.new)}


def _digest(result: Any, read_a_clock: bool) -> object:
    """Once a clock has been read, any plain float may be a timing."""
    return value_digest(_without_floats(result) if read_a_clock else result)


def _without_floats(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return [_without_floats(part) for part in (value.values() if isinstance(value, dict) else value)]
    return None if type(value) is float else value


def _may_be_a_timing(change: Change) -> bool:
    values = change.new if change.holder.items is not None else [change.new]
    return change.new is not ABSENT and all(type(value) is float for value in values)


def _is_number(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_is_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


@dataclass
class Calls:
    """What the experiment's own code did in a stretch."""

    functions: set[str]
    read_a_clock: bool = False


@contextmanager
def _noting_calls(own: OwnCode) -> Iterator[Calls]:
    calls = Calls(set())

    def note(frame: FrameType, event: str, function: Any) -> None:
        if event == "call" and own.has_namespace(frame.f_globals):
            calls.functions.add(frame.f_code.co_name)
        elif event == "c_call" and function.__name__.removesuffix("_ns") in CLOCKS:
            calls.read_a_clock |= own.has_namespace(frame.f_globals)

    if sys.getprofile() is not None:  # a profiler, which could not be put back
        yield calls
        return
    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)
