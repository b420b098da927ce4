"""Judge a loss or a mapped function by running some of its items again, and put back what that changes.

The function *accumulates* if a second call changes something again.
"""

import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from toolkit.checks.clocks import Clocks
from toolkit.core.checksum import begin_checksum, read_checksums
from toolkit.core.context import Context
from toolkit.core.own_code import OwnCode, quote
from toolkit.core.update.micro_batches import copy_of
from toolkit.core.update.shared_metrics import metric_types
from toolkit.core.variables.contents import GENERATORS
from toolkit.core.variables.data_types import is_harmless_type
from toolkit.core.variables.digest import TIMES, digest
from toolkit.core.variables.lines import line_that_changes
from toolkit.core.variables.parts import CONTENTS, WHOLE
from toolkit.core.variables.snapshot import Change, Snapshot
from toolkit.core.work import MAP, UPDATE, Work
from toolkit.errors import ToolkitError, abbreviate
from toolkit.system.pytorch import PARAMETERS

# Of a rank's items, or of the ranks, at most so many take part.
_MOST_REPEATS = 8
# For a function and its items the words, and what to do in place of a side effect.
_WORDS = {
    UPDATE: (
        "The loss function",
        "micro-batch",
        "Have the loss return (loss, value), and change the variable in the loop, from learner.outputs.",
    ),
    MAP: ("run.map's function", "item", "Return the value, and use the list that run.map gives."),
}
_WHY = "Each rank runs it on its own share, so on several ranks the result would depend on their number."


@dataclass
class Seen:
    """What one rank saw of a piece of work."""

    snapshot: Snapshot | None = None
    changes: list[Change] = field(default_factory=list)
    # Of all that changed, with the buffers and the metrics.
    holders: list[Any] = field(default_factory=list)
    # Of the variables that call for a repeat, and of the weights that were edited.
    names: list[Any] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)
    is_timed: bool = False
    is_only_alerted: bool = False
    # A repeat would not find the items as they were. It can use copies of the first and the last micro-batch.
    edits_items: bool = False
    item_copies: dict[int, Any] = field(default_factory=dict)

    @property
    def is_stirred(self) -> bool:
        return bool(self.changes or self.names or self.is_only_alerted)

    def watch_items(self, work: Work, own: OwnCode) -> None:
        ends, digests = {*work.to_run[:1], *work.to_run[-1:]}, {}

        def before(index: int, item: Any) -> None:
            if index in ends:
                digests[index] = digest(item, own)
                try:
                    self.item_copies |= {index: copy_of(item)} if work.call == UPDATE else {}
                except (TypeError, RuntimeError):  # it holds something that cannot be copied
                    self.edits_items = True

        def after(index: int, item: Any) -> None:
            self.edits_items |= index in ends and digests[index] != digest(item, own)

        work.before_item.append(before)
        work.after_item.append(after)


class Repeats:
    def __init__(self, context: Context, clocks: Clocks, work: Work, seen: Seen, is_large: bool, edits: bool) -> None:
        self._context, self._own, self._world = context, context.own_code, context.world
        self._clocks, self._work, self._seen, self._is_large = clocks, work, seen, is_large
        self._function, self._item, self._remedy = _WORDS[work.call]
        self._without = TIMES if seen.is_timed else ()
        # Those that can be run again.
        self._items = seen.item_copies if edits else {each: work.item(each) for each in _spread_over(work.to_run)}

    def judge(self, is_stirred: bool, edited_weights: list[str]) -> str | None:
        """All ranks call it with what any has seen, and all get the same finding."""
        work, is_shared = self._work, self._work.count > 1  # a single item is rank 0's on any number of ranks
        if edited_weights:
            return self._judge_edits(edited_weights)
        if is_stirred and not is_shared and work.call == UPDATE:
            return None
        findings = self._world.gather("the repeats of an item", self._repeat(is_stirred))
        if not any(findings) and is_shared and self._world.size > 1 and not self._context.keys.per_rank:
            return self._compare_ranks(is_stirred)
        return next(filter(None, findings), None) if is_shared else None

    def _repeat(self, is_stirred: bool) -> str | None:
        if not self._items or (self._is_large and not is_stirred and self._work.calls > 1):
            return None
        settled, indices = self._settle(glance=False), sorted(self._items)[: None if is_stirred else 1]
        results, changes, first = self._run_again(settled, indices)
        growing = [
            each
            for each in telling(self._context, settled, changes)
            if first[each.slot] != self._digest(each, each.old)
        ]
        if growing:  # the items may only have come in another order
            _, changes, second = self._run_again(settled, indices)
            growing = [each for each in growing if second.get(each.slot) != first[each.slot]]
        if lost := [each for each in settled.undo(changes) if each.side == CONTENTS]:
            raise ToolkitError(self._blame(settled, lost[0]))
        if not growing and self._works_by_side_effects(indices):
            return self._blame_first_change()
        if growing:
            return next((self._blame(settled, each) for each in growing if not self._is_per_rank(settled, each)), None)
        if results == digest(self._work.results(indices), self._own, self._without):
            if self._work.call == MAP and self._seen.snapshot:
                self._context.mapped_caches.add(self._seen.snapshot, self._seen.changes)
            return None
        # From the same state the same result must come, or nothing can repeat this run.
        repeated, changes, _ = self._run_again(settled, indices)
        settled.undo(changes)
        if repeated != results or not (is_stirred or changes):
            raise ToolkitError(
                f"{self._function} gave two results for one {self._item}, so the run could not be repeated. "
                "Look for a clock, or a native object that remembers earlier calls. To find a line that draws by "
                f"chance, use toolkit verify --locate on this run.{self._first_line()}"
            )
        if is_stirred:
            return self._blame_first_change()
        # The first call's metrics are gone, so a rare chance cannot be told from a use of their totals.
        return (
            f"{self._function} gave another result for one {self._item} when it was run again. If it computes with the "
            f"total of a torchmetrics metric that it updates, pass that total in from the loop. {_WHY} If not, it "
            f"draws by chance, and toolkit verify --locate on this run finds the line.{self._first_line()}"
        )

    def _works_by_side_effects(self, indices: list[int]) -> bool:
        """A mapped function that returns nothing is not keeping a cache, but filling a table with its share."""
        return bool(self._seen.changes) and all(each is None for each in self._work.results(indices))

    def _run_again(self, settled: Snapshot, indices: list[int]) -> tuple[int, list[Change], dict[object, object]]:
        """A digest of the results, what has changed since `settled`, and a digest of each new value."""
        results = [self._work.run_again(index, self._items[index]) for index in indices]
        changes = settled.changes()
        values: dict[object, object] = {each.slot: self._digest(each, each.new) for each in changes}
        return digest(results, self._own, self._without), changes, values

    def _compare_ranks(self, is_stirred: bool) -> str | None:
        """What one rank's items have left behind shows only in another rank's, so several ranks lend one."""
        settled, own = self._settle(glance=self._is_large and not is_stirred), self._own
        readings, results = self._clocks.readings(), []
        for lender in _spread_over(list(range(self._world.size))) if is_stirred else [0]:
            for index, item in (
                self._world.from_rank(lender, [(each, self._items[each]) for each in sorted(self._items)[:1]]) or []
            ):
                results.append(self._work.run_again(index, item))
                settled.undo(settled.changes())
        blame = self._blame_first_change() if self._seen.is_stirred else None
        mine = digest(results, own), digest(results, own, TIMES), self._clocks.readings() != readings, blame
        whole, untimed, timed, blames = zip(*self._world.gather("one item's results", mine), strict=True)
        if len(set(untimed if any(timed) else whole)) == 1:
            return None
        return next(filter(None, blames), None) or (
            f"{self._function} gives one {self._item} different results on different ranks, so the run would depend "
            "on their number. Look for a value that it uses, and which depends on run.rank, or on something that "
            f"only rank 0 does.{own.here()}"
        )

    def _judge_edits(self, names: list[str]) -> str | None:
        """An edit that is the same for any samples and does nothing the second time, such as a clamp, is harmless.

        One rank cannot try that, since a repeat that edits again would spoil a run that may go on.
        """
        if self._world.size > 1:
            weights = list(map(weights_by_name(self._context).__getitem__, names))
            edited = checksums_of(weights)
            for index in sorted(self._items)[:1]:
                self._work.run_again(index, self._items[index])
            by_rank = self._world.gather("the weights that were edited", (edited, checksums_of(weights)))
            if all(each == (edited, edited) for each in by_rank):
                return None
        return (
            f"{self._function} edits the weight {abbreviate(map(repr, names), 3)} in place, as a layer with max_norm "
            f"does. {_WHY} Edit the weight in the loop, after the update.{self._own.here()}"
        )

    def _settle(self, glance: bool) -> Snapshot:
        context = self._context
        snapshot = Snapshot(self._own, context.modules | self._work.functions, context.model_tensors(), glance)
        return snapshot.keep_copies(self._seen.holders if self._is_large else None)

    def _digest(self, change: Change, value: Any) -> object:
        return value if change.side == CONTENTS else digest(value, self._own, self._without)

    def _is_per_rank(self, snapshot: Snapshot, change: Change) -> bool:
        path = ".".join(re.findall(r"\w+", snapshot.spell(change)))
        return any(f".{each}." in f".{path}." for each in self._context.keys.per_rank)

    def _blame_first_change(self) -> str | None:
        snapshot = self._seen.snapshot
        if snapshot and self._seen.changes:
            others = (each for each in self._seen.changes if not self._is_per_rank(snapshot, each))
            return next((self._blame(snapshot, each) for each in others), None)
        name = next((f"'{each}'" for each in self._seen.names if isinstance(each, str)), "what it can reach")
        return f"{self._function} changes {name}. {_WHY} {self._remedy}{self._first_line()}"

    def _blame(self, snapshot: Snapshot, change: Change) -> str:
        name = snapshot.spell(change)
        is_generator = isinstance(change.holder, GENERATORS)
        remedy = "Draw from the global generators, which the run seeds." if is_generator else self._remedy
        return (
            f"{self._function} changes '{name}'. {_WHY} {remedy} If one rank's share will do, as for printing, "
            f"pass per_rank=[{name.partition('[')[0]}].{line_that_changes(snapshot, change) or self._first_line()}"
        )

    def _first_line(self) -> str:
        code = getattr(inspect.unwrap(self._work.function), "__code__", None)
        return quote(code.co_filename, code.co_firstlineno) if code else self._own.here()


def telling(context: Context, snapshot: Snapshot, changes: list[Change]) -> list[Change]:
    """Buffers and torchmetrics are looked after elsewhere, and ZeRO gives a module another table of parameters."""
    buffers, metrics = context.buffers, metric_types()
    adopted = set(map(id, buffers.current()))
    return [
        each
        for each in changes
        if not (isinstance(each.holder, nn.Module) and each.key in ("training", PARAMETERS))
        and not (id(each.holder) in adopted or buffers.has_slot(each.holder, each.key))
        and (each.key is WHOLE or not is_harmless_type(type(each.new)))
        and not (metrics and any(isinstance(place.holder, metrics) for place in snapshot.way_to(each)))
    ]


def weights_by_name(context: Context) -> dict[str, nn.Parameter]:
    """Sharded weights have a check of their own."""
    modules = {} if context.sharder else context.modules
    return {name: each for key, module in modules.items() for name, each in module.named_parameters(key)}


def checksums_of(weights: Iterable[nn.Parameter]) -> list[int]:
    return read_checksums([begin_checksum([([each], 0)]) for each in weights])


def differing_weights(context: Context) -> list[str]:
    """Between the ranks, all of which must call it."""
    weights = weights_by_name(context)
    own = dict(zip(weights, checksums_of(weights.values()), strict=True))
    by_rank = context.world.gather("the weights that differ", own)
    return [name for name in by_rank[0] if any(each.get(name) != by_rank[0][name] for each in by_rank)]


def _spread_over(indices: list[int]) -> list[int]:
    return sorted({*indices[:: len(indices) // _MOST_REPEATS + 1], *indices[-1:]})
