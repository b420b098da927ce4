"""A loss, or run.map's function, runs on whichever rank has the item. So it must leave nothing behind that counts.

This file watches what the function can reach: closely in some calls, and by a cheap look in all others. Where that
changes, and now and then in any case, `repeats.py` judges it.
"""

import operator
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import chain, compress, islice
from types import CellType, FrameType, MappingProxyType, MethodType
from typing import Any

from torch import Tensor

from toolkit.checks.clocks import Clocks
from toolkit.checks.ranks import RankCheck
from toolkit.checks.repeats import Repeats, Seen, checksums_of, telling, weights_by_name
from toolkit.core.context import Context
from toolkit.core.plugins import Hook, Plugin
from toolkit.core.variables.caches import Slots
from toolkit.core.variables.parts import NAMES, attributes_of, variable_behind
from toolkit.core.variables.snapshot import Snapshot
from toolkit.core.work import UPDATE, Work
from toolkit.errors import ToolkitError
from toolkit.protocol.events import NeedsOneRank
from toolkit.system.pytorch import edit_counter

_MOST_PROBES = 2_000
_NUMBERS = (int, float, bool, type(None), Tensor)
# A slot calls in no more checks once it has passed this many.
_MOST_ALARMS = 6
_A_WEIGHT = object()
_EMPTY = CellType()

# What is looked at, as its holder's id and a name; and how, as a function followed by its arguments.
_Probe = tuple[tuple[int, Any], tuple[Any, ...]]


class _Site:
    """What is known of one learner's losses, or of one line's maps."""

    def __init__(self) -> None:
        self.pulses: dict[object, _Pulse] = {}
        self.alarms: Counter[Any] = Counter()
        # The next call is watched closely; it has been reported; a full look takes long; it edits its items.
        self.is_alerted = self.is_settled = self.is_large = self.edits_items = False


class SideEffectCheck(Plugin):
    def __init__(self, context: Context, clocks: Clocks, ranks: RankCheck, leftovers: Slots) -> None:
        self._context, self._clocks, self._ranks, self._leftovers = context, clocks, ranks, leftovers
        self._sites: defaultdict[str, _Site] = defaultdict(_Site)

    def working(self, work: Work) -> Hook:
        site = self._sites[work.site]
        if site.is_settled:
            return
        yield None
        # Outside the loop a mapped function may well write each prediction to a file, so it is not repeated on spec.
        is_due = work.is_repeated and (work.call == UPDATE or self._context.step is not None)
        is_watched = work.is_watched or site.is_alerted
        finish_look = self._look_closely(work, site) if is_watched else self._take_pulse(work, site)
        yield None
        seen = finish_look()
        asks = is_due or bool(seen and (seen.names or seen.weights))
        by_rank = yield asks, seen is not None and seen.is_stirred, seen.weights if seen else []
        site.is_alerted = not is_watched and any(stirred or weights for _, stirred, weights in by_rank)
        if any(stirred for _, stirred, _ in by_rank):
            self._ranks.note_rank()
        if any(asks for asks, _, _ in by_rank):
            repeats = Repeats(self._context, self._clocks, work, seen or Seen(), site.is_large, site.edits_items)
            edited = sorted({name for _, _, weights in by_rank for name in weights})
            if finding := repeats.judge(any(stirred for _, stirred, _ in by_rank), edited):
                site.is_settled = True
                self._report(finding)

    def _look_closely(self, work: Work, site: _Site) -> Callable[[], Seen | None]:
        context, is_thorough = self._context, work.is_repeated or site.is_alerted
        site.pulses.clear()
        snapshot = work.reach
        if site.is_alerted or (work.is_repeated and not site.is_large):
            snapshot = Snapshot(context.own_code, context.modules | work.functions, context.model_tensors())
            site.is_large = snapshot.is_large
        weights = weights_by_name(context) if is_thorough and work.call == UPDATE else {}
        seen, checksums = Seen(snapshot), checksums_of(weights.values())
        if is_thorough or site.edits_items:
            seen.watch_items(work, context.own_code)
        readings = self._clocks.readings()

        def finish() -> Seen:
            seen.is_timed = self._clocks.readings() != readings
            seen.changes = telling(context, snapshot, changes := snapshot.changes())
            seen.holders = [each.holder for each in changes]
            now = zip(weights, checksums, checksums_of(weights.values()), strict=True)
            seen.weights = [name for name, old, new in now if old != new]
            site.edits_items |= seen.edits_items
            names = {re.sub(r"\[.*", "", snapshot.spell(each)) for each in seen.changes[:_MOST_ALARMS]}
            site.alarms.update(names)
            seen.names = [each for each in names if site.alarms[each] <= _MOST_ALARMS]
            self._leftovers.add(snapshot, seen.changes)
            if seen.changes and not seen.is_timed:
                self._ranks.note_left_behind(each.new for each in seen.changes)
            return seen

        return finish

    def _take_pulse(self, work: Work, site: _Site) -> Callable[[], Seen | None]:
        function = work.function
        if (code := getattr(function, "__code__", type(function))) not in site.pulses:
            site.pulses[code] = _Pulse(self._context, work.reach, site.alarms)
        pulse, readings = site.pulses[code], self._clocks.count
        before = pulse.read()

        def finish() -> Seen | None:
            if not (names := pulse.changed_since(before)):
                return None
            if _A_WEIGHT in names or site.is_large:  # a repeat could not be undone, so the next call is looked at
                return Seen(is_only_alerted=True)
            return Seen(names=names, is_timed=self._clocks.readings() != readings)

        return finish

    def _report(self, finding: str) -> None:
        context = self._context
        if context.world.size == 1:
            context.events.send(NeedsOneRank(finding))
        elif not context.job.format.refuses_side_effects:
            self._ranks.doubt(finding)
        else:
            raise ToolkitError(finding)


class _Pulse:
    """A look that is cheap enough for every call: at plain values, at lengths, and at the versions of tensors."""

    def __init__(self, context: Context, reach: Snapshot, alarms: Counter[Any]) -> None:
        closed = context.model_tensors() | {id(each): each for each in context.buffers.current()}
        self._alarms, self._probes = alarms, dict(islice(_probes_in(reach, closed), _MOST_PROBES))
        for weight in weights_by_name(context).values():
            self._probes[id(weight), _A_WEIGHT] = operator.call, edit_counter(weight)
        self._drop_the_tested()

    def read(self) -> list[Any]:
        return list(chain.from_iterable(map(read, *columns) for read, columns in self._columns))

    def changed_since(self, before: list[Any]) -> list[Any]:
        """The names of the slots, with None for a length or a tensor's elements."""
        now = self.read()
        suspects = compress(zip(self._probes, before, now, strict=True), map(operator.is_not, before, now))
        moved = [slot for slot, old, new in suspects if not (type(old) is type(new) is int and old == new)]
        if moved:
            self._alarms.update(moved)
            self._drop_the_tested()
        return [name for _, name in moved]

    def _drop_the_tested(self) -> None:
        """The rest are grouped by their function, since one `map` is quicker than a call for each probe."""
        groups: defaultdict[Any, dict[Any, tuple[Any, ...]]] = defaultdict(dict)
        for slot, probe in self._probes.items():
            if self._alarms[slot] < _MOST_ALARMS:
                groups[probe[0]][slot] = probe
        self._probes = {slot: probe for group in groups.values() for slot, probe in group.items()}
        self._columns = [(read, list(zip(*group.values(), strict=True))[1:]) for read, group in groups.items()]


def _probes_in(snapshot: Snapshot, closed: dict[int, Any]) -> Iterator[_Probe]:
    for table in snapshot.tables:
        keys, values = iter(table.rows.keys), iter(table.rows.values)
        for thing, length in zip(table.things, table.rows.lengths, strict=True):
            if table.side != NAMES and isinstance(thing, list | dict | set | deque):
                yield (id(thing), None), (len, thing)
            pairs = zip(islice(keys, length) if table.is_keyed else range(length), islice(values, length), strict=True)
            for key, value in list(pairs):
                if isinstance(value, _NUMBERS) and id(value) not in closed and key != "training":
                    yield from _probe_of(thing, table.side, key)
    for tensor in snapshot.of_type(Tensor):
        if id(tensor) not in closed and not tensor.is_inference():
            yield (id(tensor), None), (operator.call, edit_counter(tensor, weakly=True))  # an earlier step's may go


def _probe_of(thing: Any, side: str, key: Any) -> Iterator[_Probe]:
    holder, name = variable_behind(thing, key) if side == NAMES else (thing, key)
    if type(holder) is CellType:
        yield (id(holder), key), (_contents_of, holder)
    elif isinstance(holder, dict) and (side != NAMES or holder is not thing):
        yield (id(holder), key), (dict.get, holder, key)
    elif type(holder) is list:
        yield (id(holder), key), (_item_of, holder, key)
    elif isinstance(holder, type):
        yield (id(holder), key), (MappingProxyType.get, vars(holder), name)
    elif side == NAMES and type(holder) not in (FrameType, MethodType):
        names = attributes_of(holder)
        read = (dict.get, names, name) if names is attributes_of(holder) else (getattr, holder, name, None)
        yield (id(holder), key), read


def _contents_of(cell: CellType) -> Any:
    return cell.cell_contents if cell != _EMPTY else None


def _item_of(items: list[Any], place: int) -> Any:
    return items[place] if place < len(items) else None
