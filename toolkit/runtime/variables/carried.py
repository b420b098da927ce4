"""The variables that the loop has changed since the set-up. A checkpoint holds them, beside what was registered."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset

from toolkit.errors import ToolkitError, abbreviate
from toolkit.runtime.context import Context
from toolkit.runtime.data.loader import Loader
from toolkit.runtime.tensors import SCALARS, lies_within
from toolkit.runtime.variables.caches import MOST_BYTES_OF_A_DATA_SET
from toolkit.runtime.variables.contents import bytes_of, contents_of, is_iterator, set_contents
from toolkit.runtime.variables.encoding import CannotCarry, Decoder, Encoder, path_of
from toolkit.runtime.variables.frames import needed_variables
from toolkit.runtime.variables.parts import ABSENT, HOOKS, SEQUENCES, parts_of, put
from toolkit.runtime.variables.uses import Uses
from toolkit.runtime.variables.watch import CONTENTS, Change, Watch, steps_into

_CLOCKS = {clock: clock() for clock in (time.time, time.monotonic, time.perf_counter, time.time_ns)}


@dataclass(frozen=True)
class Registered:
    """What the run was given, by name, and the objects and slots in it that a checkpoint holds anyway, by id."""

    state: dict[str, Any]
    # For each loader, its data set and its collate function.
    data: dict[str, dict[str, Any]]
    saved_objects: dict[int, Any]
    saved_slots: set[tuple[int, Any]]
    # What the tracked objects' `state_dict` would give now.
    saved_now: Callable[[], dict[int, Any]]


class Variables:
    """Made as the loop begins, before a checkpoint is restored. Rank 0's values are the ones carried."""

    def __init__(self, context: Context, registered: Registered) -> None:
        self._context, self._own, self._registered = context, context.own_code, registered
        frames = self._own.frames()
        self._loops = {frame: frame.f_lasti for frame in frames}
        running = {f"{frame.f_code.co_qualname}()": frame for frame in reversed(frames)}
        self._roots = registered.state | running | self._own.modules() | registered.data
        self._data_sets = {id(sources["dataset"]) for sources in registered.data.values()}
        self._watch = Watch(self._own)
        if context.world.rank == 0:
            data = Watch(self._own, registered.saved_objects, glance=True)
            data.add({name: sources["dataset"] for name, sources in registered.data.items()}, largest_array=0)
            large = {key for key, seen in data.seen.items() if bytes_of(seen.thing) > MOST_BYTES_OF_A_DATA_SET}
            self._watch = Watch(self._own, large | registered.saved_objects.keys()).add(self._roots)

    def hold_an_iterator(self) -> bool:
        """Then a `break` may leave the loop's own iterator open."""
        return any(is_iterator(seen.thing) and not isinstance(seen.thing, Loader) for seen in self._watch.seen.values())

    def check(self) -> None:
        """Stop now for what the next checkpoint could not hold."""
        self._encode(self._changes(in_arrays=False))

    def capture(self) -> tuple[list[Any], dict[str, Tensor]]:
        return self._encode(self._changes(in_arrays=True))

    def find(self, entries: list[Any], tensors: dict[str, Tensor], set_up_may_differ: bool) -> Callable[[], None]:
        """Find each variable's place while all is as the set-up left it. Returns what puts the values there."""
        context = self._context
        inside = cache(lambda path: dict(steps_into(self._content_of(at(path)))))

        def at(path: Any) -> Any:
            return inside(tuple(path[:-1]))[path[-1]] if len(path) > 1 else self._roots[path[0]]

        decoder, found, lost = Decoder(at, tensors, context.world.device), [], []
        weights = [each for module in context.modules.values() for each in module.parameters()]
        for entry in entries:
            try:
                key = decoder.decode(entry["key"]) if "key" in entry else CONTENTS
                value = decoder.decode(entry["value"]) if "value" in entry else ABSENT
                if type(holder := at(entry["holder"])).__name__ != entry["kind"]:
                    raise LookupError  # such as a list on rank 0, and None on the others
            except LookupError:
                lost.append(entry["name"])
                continue
            # The checkpoint has the weights themselves. Sharding may have cut the saved view off from them.
            is_a_weight = key is CONTENTS and any(lies_within(holder, each) for each in weights)
            if not (is_a_weight or (set_up_may_differ and self._is_outdated(entry, holder, key, value))):
                found.append((holder, key, value))
        if lost and context.world.rank == 0 and not set_up_may_differ:
            context.accept_change(f"the set-up no longer makes {abbreviate(lost)}, which the checkpoint holds")

        def put_back() -> None:
            for holder, key, value in found:
                set_contents(holder, value) if key is CONTENTS else put(holder, key, value)

        return put_back

    def _is_outdated(self, entry: dict[str, Any], holder: Any, key: Any, value: Any) -> bool:
        if key is CONTENTS:
            return hasattr(holder, "shape") and holder.shape != value.shape
        now = repr((parts_of(holder, self._own) or {}).get(key)) if "was" in entry else None
        if now == entry.get("was"):
            return False
        self._context.notify(f"'{entry['name']}' starts again from its new setting, {now}.")
        return True

    def _content_of(self, thing: Any) -> Any:
        return list(thing) if isinstance(thing, SEQUENCES) else parts_of(thing, self._own)

    def _changes(self, in_arrays: bool) -> Iterator[Change]:
        saved_now, uses = self._registered.saved_now(), Uses(self._watch)
        for change in self._watch.changes(in_arrays):
            if change in self._context.caches:
                continue
            holder = change.holder.thing
            is_temporary = type(holder) is FrameType and change.key not in self._needed(holder)
            is_saved = (id(holder), change.key) in self._registered.saved_slots or (
                id(change.new) in saved_now and type(holder) is not FrameType and not isinstance(change.new, SCALARS)
            )
            if not (is_temporary or is_saved or self._is_bookkeeping(change, uses) or _is_a_timer(change)):
                yield change

    def _is_bookkeeping(self, change: Change, uses: Uses) -> bool:
        """A library such as DeepSpeed adds attributes and hooks to a model, and does so again in the next process."""
        if change.holder.step in HOOKS and change.old is ABSENT:
            return not self._own.has_definition(getattr(change.new, "func", change.new))
        is_added = change.old is ABSENT and isinstance(change.holder.thing, nn.Module)
        return change.key == "__class__" or (is_added and not uses.mentions(f".{change.key}"))

    def _needed(self, frame: FrameType, in_loop: bool = False) -> frozenset[str]:
        return needed_variables(frame.f_code, self._loops[frame], in_loop)

    def _encode(self, changes: Iterator[Change]) -> tuple[list[Any], dict[str, Tensor]]:
        encoder, entries, lacking = Encoder(self._watch, self._own, self._loops), [], set()
        in_data_sets: dict[int, list[Change]] = {}
        for change in changes:
            if (data_set := self._data_set_of(change)) and not is_iterator(change.holder.thing):
                in_data_sets.setdefault(data_set, []).append(change)
                continue
            try:
                with encoder.all_or_nothing(most_bytes=float("inf")):
                    entries.append((change, self._entry(change, encoder)))
            except CannotCarry as error:
                holder = change.holder.thing
                is_replaced = type(holder) is FrameType and change.old is not ABSENT
                if error.matters or (is_replaced and change.key in self._needed(holder, in_loop=True)):
                    self._refuse(change, error.kind)
                if change.old is None or change.old is ABSENT:
                    lacking.add(id(change.holder))
        for together in in_data_sets.values():  # a shard's number is of no use without its open file
            with contextlib.suppress(CannotCarry), encoder.all_or_nothing(MOST_BYTES_OF_A_DATA_SET):
                entries += [(change, self._entry(change, encoder)) for change in together]
        # A switch beside a file that the loop opened says that it is open, which after a resume it is not.
        kept = [entry for change, entry in entries if not (type(change.new) is bool and id(change.holder) in lacking)]
        return kept, encoder.tensors

    def _data_set_of(self, change: Change) -> int | None:
        things = (seen.thing for seen in change.holder.lineage())
        return next((id(each) for each in things if id(each) in self._data_sets or isinstance(each, Dataset)), None)

    def _entry(self, change: Change, encoder: Encoder) -> dict[str, Any]:
        holder, path = change.holder.thing, path_of(change.holder)
        if change.key is CONTENTS and is_iterator(holder):
            raise CannotCarry(holder, matters=True)
        entry: dict[str, Any] = {"holder": path, "kind": type(holder).__name__, "name": change.spelling}
        if change.key is not CONTENTS:
            entry["key"] = encoder.encode(change.key, whole=True)
            entry |= {"was": repr(change.old)} if type(change.old) in (int, float) else {}
        value = contents_of(holder) if change.key is CONTENTS else change.new
        if change.key is CONTENTS and isinstance(holder, Tensor):
            entry["value"] = encoder.encode_contents(value)
        elif value is not ABSENT:
            entry["value"] = encoder.encode(value, whole=not change.is_own(self._own))
        return entry

    def _refuse(self, change: Change, kind: str) -> None:
        holder, name, uses = change.holder.thing, change.name(self._own), Uses(self._watch)
        if type(holder) is FrameType and change.old is ABSENT:
            # Without it, a resume fails aloud. That is worth a stop only if the next step would need it.
            is_harmless = change.key not in self._needed(holder, in_loop=True)
        else:
            is_harmless = not (self._own.has_definition(change.new) or change.is_own(self._own))
        if is_harmless or uses.is_only_printed(name):
            return
        remedy = (
            "Draw its items from run.loader, or work them out from the step."
            if is_iterator(holder) or is_iterator(change.new)
            else "Make it before the loop, or anew in each step."
        )
        raise ToolkitError(
            f"The loop changes '{change.spelling}', and no checkpoint can hold its {kind}, so a resume would give "
            f"another result. {remedy}{uses.line_that_changes(name)}"
        )


def _is_a_timer(change: Change) -> bool:
    """Both values are readings of one clock in this process. Such a reading means nothing to the next."""
    if change.key is CONTENTS or (type(change.old), type(change.new)) not in ((int, int), (float, float)):
        return False
    return any(first <= change.old <= change.new <= clock() for clock, first in _CLOCKS.items())
