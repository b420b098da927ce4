"""A loss, or run.map's function, runs on whichever rank has the item. So it must leave nothing behind that counts.

The run watches what the function can reach. Where that changes, and now and then in any case, it runs some items
again and puts back what they change. The function *accumulates* if the second call changes something again.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from toolkit.checks.edited_weights import EditedWeights
from toolkit.checks.pulse import MOST_ALARMS, Pulse
from toolkit.checks.schedule import is_repeated, is_watched
from toolkit.core.context import Context
from toolkit.core.own_code import quote
from toolkit.core.update.shared_metrics import metric_types
from toolkit.core.variables.contents import GENERATORS
from toolkit.core.variables.data_types import is_harmless_type
from toolkit.core.variables.digest import TIMES, digest
from toolkit.core.variables.lines import line_that_changes
from toolkit.core.variables.parts import CONTENTS, WHOLE
from toolkit.core.variables.snapshot import Change, Snapshot
from toolkit.errors import ToolkitError
from toolkit.protocol.events import NeedsOneRank

# Of a rank's items, at most so many are run again.
_MOST_REPEATS = 8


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


@dataclass(frozen=True)
class Items:
    """The work that has just been done."""

    # Of all ranks. A single item is rank 0's on any number of ranks.
    count: int
    # For each of this rank's that can be run again, its result.
    results: dict[int, Any]
    again: Callable[[int], Any]
    # All ranks call it together, and it gives what runs the named rank's first item. None if that cannot be done.
    lend: Callable[[int], Callable[[], Any] | None]


def spread_over(indices: list[int]) -> list[int]:
    return sorted({*indices[:: len(indices) // _MOST_REPEATS + 1], *indices[-1:]})


class SideEffects:
    """Of one learner's losses, or of one line's maps. All ranks call `count_call`, `begin` and `end` each time."""

    def __init__(self, context: Context, work: Work) -> None:
        self._context, self._work, self._own = context, work, context.own_code
        self._calls = 0
        self.edits_items = False
        self.is_watched = self.is_due = self._is_alerted = self._is_settled = self._is_large = self._is_timed = False
        self._roots: dict[str, Any] = {}
        self._snapshot: Snapshot | None = None
        self._pulses: dict[object, Pulse] = {}
        self._alarms: Counter[Any] = Counter()
        self._changes: list[Change] = []
        self._pulse: Pulse | None = None
        self._weights = EditedWeights(context)
        self._readings = 0
        self._stirred: list[Any] = []

    @property
    def is_first(self) -> bool:
        return self._calls == 1

    def count_call(self) -> bool:
        """Before each piece of work. Returns whether it is watched closely."""
        context, self._calls = self._context, self._calls + 1
        self.is_watched = is_watched(self._calls) or context.is_last_step or self._is_alerted
        # Outside the loop a mapped function may well write each prediction to a file, so it is not repeated on spec.
        self.is_due = is_repeated(self._calls) and (self._work is LOSS or context.step is not None)
        return self.is_watched

    def begin(self, function: Callable[..., Any], partner: object = None) -> None:
        context, self._function = self._context, function
        self._roots, self._is_alerted = context.modules | {"self": function, "combine": partner}, False
        code = getattr(function, "__code__", type(function))
        self._snapshot = self._pulse = None
        if self.is_watched:
            self._snapshot = self._look(glance=self._is_large or not is_repeated(self._calls))
            self._is_large = self._is_large or self._snapshot.is_large
            context.buffers.adopt(self._snapshot, context.world)
            self._pulses.clear()
        elif context.is_exact and not self._is_settled:
            if code not in self._pulses:
                self._pulses[code] = Pulse(self._look(glance=True), self._closed_and_buffers(), self._alarms)
            self._pulse = self._pulses[code]
            self._pulse.begin()
        if context.is_exact:
            self._weights.begin(thoroughly=is_repeated(self._calls) and self._work is LOSS)
            self._readings = context.clocks.readings()

    def end(self) -> bool:
        """Whether this rank asks for a `check`, which all ranks must then make."""
        context, self._changes, self._stirred = self._context, [], []
        if not context.is_exact:
            return False
        self._is_timed = context.clocks.readings() != self._readings
        edits_weights = self._weights.end()
        if self._snapshot:
            changes = self._changes = self._telling(self._snapshot, self._snapshot.changes())
            context.leftovers.add(self._snapshot, changes)
            names = set(map(self._snapshot.spell, changes[:MOST_ALARMS]))
            self._alarms.update(_without_indices(names))
            self._stirred = [each for each in _without_indices(names) if self._alarms[each] <= MOST_ALARMS]
        elif self._pulse:
            self._stirred = self._pulse.end()
        if self._changes and not self._is_timed:
            context.rank_numbers.note_left_behind(each.new for each in self._changes)
        return not self._is_settled and (self.is_due or edits_weights or bool(self._stirred))

    def check(self, items: Items) -> None:
        world = self._context.world
        by_rank = world.gather("a look at side effects", (bool(self._changes or self._stirred), self._weights.names))
        is_stirred = any(stirred for stirred, _ in by_rank)
        self._is_alerted = is_stirred and not self.is_watched  # a closer look may tell more
        if is_stirred:
            self._context.rank_numbers.note_rank()
        if edited := sorted({name for _, names in by_rank for name in names}):
            finding = self._weights.finding(
                edited, self._work.function, [partial(items.again, each) for each in items.results]
            )
        elif is_stirred and items.count == 1 and self._work is LOSS:
            return
        else:
            finding = self._repeat(items, is_stirred)
        # Every rank must go the same way, and the first that has something to say speaks for all.
        findings = world.gather("the repeats of an item", finding)
        if not any(findings) and items.count > 1 and world.size > 1 and not self._context.keys.per_rank:
            findings = [self._compare_ranks(items, is_stirred)]
        if (finding := next(filter(None, findings), None)) and (items.count > 1 or edited):
            self._report(finding)

    def _repeat(self, items: Items, is_stirred: bool) -> str | None:
        if not items.results or (self._is_large and not is_stirred and self._calls > 1):
            return None
        settled = self._look(glance=False).keep_copies(each.holder for each in self._changes)
        without, indices = (
            TIMES if self._is_timed else (),
            spread_over(sorted(items.results)) if is_stirred else [min(items.results)],
        )

        def run_again() -> tuple[int, list[Change], dict[object, object]]:
            results = digest([items.again(index) for index in indices], self._own, without)
            changes = settled.changes()
            return results, changes, {each.slot: self._digest(each, each.new, without) for each in changes}

        results, changes, first = run_again()
        growing = [
            each
            for each in self._telling(settled, changes)
            if first[each.slot] != self._digest(each, each.old, without)
        ]
        if growing:  # the items may only have come in another order
            _, changes, second = run_again()
            growing = [each for each in growing if second.get(each.slot) != first[each.slot]]
        if lost := [each for each in settled.undo(changes) if each.side == CONTENTS]:
            raise ToolkitError(self._blame(settled, lost[0]))
        allowed = [each for each in growing if self._is_per_rank(settled.spell(each))]
        if growing := [each for each in growing if not any(each is other for other in allowed)]:
            return self._blame(settled, growing[0])
        if results == digest([items.results[index] for index in indices], self._own, without) or allowed:
            if self._work is MAP and self._snapshot:
                self._context.mapped_caches.add(self._snapshot, self._changes)
            return None
        # From the same state the same result must come, or nothing can repeat this run.
        repeated, changes, _ = run_again()
        settled.undo(changes)
        if repeated != results or not (is_stirred or changes):
            raise ToolkitError(
                f"{self._work.function} gave two results for one {self._work.item}, so the run could not be repeated. "
                f"Look for a clock, or a native object that remembers earlier calls.{self._first_line()}"
            )
        return self._blame_first_change()

    def _compare_ranks(self, items: Items, is_stirred: bool) -> str | None:
        """What one rank's items have left behind shows only in another rank's, so several ranks lend one."""
        context, own = self._context, self._own
        settled = self._look(glance=self._is_large and not is_stirred).keep_copies(
            each.holder for each in self._changes
        )
        readings, results = context.clocks.readings(), []
        for lender in spread_over(list(range(context.world.size))) if is_stirred else [0]:
            if result_here := items.lend(lender):
                results.append(result_here())
                settled.undo(settled.changes())
        is_timed = context.clocks.readings() != readings
        blame = self._blame_first_change() if self._changes or self._stirred else None
        mine = digest(results, own), digest(results, own, TIMES), is_timed, blame
        whole, untimed, timed, blames = zip(*context.world.gather("one item's results", mine), strict=True)
        if len(set(untimed if any(timed) else whole)) == 1:
            return None
        return next(filter(None, blames), None) or (
            f"{self._work.function} gives one {self._work.item} different results on different ranks, so the run "
            "would depend on their number. Look for a value that it uses, and which depends on run.rank, or on "
            f"something that only rank 0 does.{own.here()}"
        )

    def _report(self, finding: str) -> None:
        context, self._is_settled = self._context, True
        if context.world.size == 1:
            context.events.send(NeedsOneRank(finding))
        elif not context.job.format.refuses_side_effects:
            context.rank_numbers.doubt(finding)
        else:
            raise ToolkitError(finding)

    def _blame_first_change(self) -> str:
        if self._snapshot and self._changes:
            return self._blame(self._snapshot, self._changes[0])
        name = next((f"'{each}'" for each in self._stirred if isinstance(each, str)), "what it can reach")
        return f"{self._work.function} changes {name}. {_WHY} {self._work.remedy}{self._first_line()}"

    def _blame(self, snapshot: Snapshot, change: Change) -> str:
        name = snapshot.spell(change)
        is_generator = isinstance(change.holder, GENERATORS)
        remedy = "Draw from the global generators, which the run seeds." if is_generator else self._work.remedy
        return (
            f"{self._work.function} changes '{name}'. {_WHY} {remedy} If one rank's share will do, as for printing, "
            f"pass per_rank=[{name.partition('[')[0]}].{line_that_changes(snapshot, change) or self._first_line()}"
        )

    def _is_per_rank(self, name: str) -> bool:
        path = ".".join(re.findall(r"\w+", name))
        return any(f".{each}." in f".{path}." for each in self._context.keys.per_rank)

    def _first_line(self) -> str:
        code = getattr(self._function, "__code__", None)
        return quote(code.co_filename, code.co_firstlineno) if code else self._own.here()

    def _digest(self, change: Change, value: Any, without: tuple[type, ...]) -> object:
        return value if change.side == CONTENTS else digest(value, self._own, without)

    def _look(self, glance: bool) -> Snapshot:
        return Snapshot(self._own, self._roots, self._context.model_tensors(), glance)

    def _closed_and_buffers(self) -> dict[int, Any]:
        return self._context.model_tensors() | {id(each): each for each in self._context.buffers.current()}

    def _telling(self, snapshot: Snapshot, changes: list[Change]) -> list[Change]:
        """Buffers and torchmetrics are looked after elsewhere, and ZeRO gives a module another table of parameters."""
        buffers, metrics = self._context.buffers, metric_types()
        adopted = set(map(id, buffers.current()))
        return [
            each
            for each in changes
            if not (isinstance(each.holder, nn.Module) and each.key in ("training", "_parameters"))
            and not (id(each.holder) in adopted or buffers.has_slot(each.holder, each.key))
            and (each.key is WHOLE or not is_harmless_type(type(each.new)))
            and not (metrics and any(isinstance(place.holder, metrics) for place in snapshot.way_to(each)))
        ]


_WHY = "Each rank runs it on its own share, so on several ranks the result would depend on their number."


def _without_indices(names: set[str]) -> set[str]:
    return {re.sub(r"\[.*", "", each) for each in names}
