"""The variables that the loop has changed since the set-up. A checkpoint holds them, beside what was registered."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import islice, zip_longest
from types import FrameType, GeneratorType
from typing import Any

from torch import Tensor, nn

from toolkit.config.secrets.hiding import Secrets, reveal
from toolkit.core.context import Context
from toolkit.core.data.loader import Batch
from toolkit.core.tensors import address_of, lies_within
from toolkit.core.variables import format_2
from toolkit.core.variables.contents import contents_of, is_dense, is_iterator
from toolkit.core.variables.data_types import is_harmless_module
from toolkit.core.variables.decoding import Decoder
from toolkit.core.variables.digest import digest
from toolkit.core.variables.encoding import Encoder, is_handle
from toolkit.core.variables.entries import Entry, entry_of, has_advanced
from toolkit.core.variables.first_use import FirstUse
from toolkit.core.variables.lines import line_that_changes
from toolkit.core.variables.parts import (
    ABSENT,
    ATOMS,
    CONTENTS,
    NAMES,
    SCOPES,
    WHOLE,
    children_of,
    kind_of,
    put,
)
from toolkit.core.variables.snapshot import Change, Snapshot
from toolkit.core.variables.weights import Either, Layout, Weights, empty, layout_of
from toolkit.errors import ToolkitError, abbreviate
from toolkit.protocol.job import TRAIN
from toolkit.system.bytecode import needed_variables, variables_set_in_loop
from toolkit.system.cpython import advance_enumerate, held_by, objects_of_type
from toolkit.system.pytorch import FORWARD_HOOKS

# With more changes, each goes by the name of the variable that it lies in.
_MOST_SPELLED = 200
_COUNTING_WRAPPERS = (enumerate, zip, islice, zip_longest)
# A loop that reads a new file in each step is not loading on first use.
_MOST_FIRST_USES = 16
_DEEPSPEEDS = ("ds_", "_ds_", "applied_pre_backward", "pre_bwd_fn", "post_bwd_fn")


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


@dataclass(frozen=True)
class Carried:
    """One rank's variables. The graph's roots are a name and an entry for each change."""

    graph: dict[str, Any] = field(default_factory=dict)
    # What changed and could not be saved, each with the type that stood in the way.
    unsaved: dict[str, str] = field(default_factory=dict)
    first_uses: list[dict[str, Any]] = field(default_factory=list)
    # Those that the loop has made. The graph refers to them by name, and their models' files have the values.
    weights: dict[str, Layout] = field(default_factory=dict)
    # Then its tensors do not tell which of them belong on a GPU.
    ran_on_cpu: bool = False


class Variables:
    """Made as the loop begins, before a checkpoint is restored."""

    def __init__(self, context: Context, registered: Registered) -> None:
        self._context, self._own, self._registered = context, context.own_code, registered
        frames = self._own.frames()
        self._loops = {frame: frame.f_lasti for frame in frames}
        running = {f"{frame.f_code.co_qualname}()": frame for frame in reversed(frames)}
        self._roots = registered.state | running | self._own.modules() | registered.data
        self._hide = Secrets.named_by(context.job.config).hide_in_bytes
        self._named: set[str] = set()
        self._first_uses: list[FirstUse] = []
        self._weights = Weights(context.modules)
        is_watched = context.world.rank == 0 or context.keys.per_rank
        self.snapshot = Snapshot(self._own, self._roots if is_watched else {}, registered.saved_objects)

    @cached_property
    def _wrappers(self) -> list[Any]:
        """Those around `run.steps`, such as an `enumerate`. No variable holds them, and each counts from the start."""
        held = ((each, held_by(each)) for each in objects_of_type(*_COUNTING_WRAPPERS))
        return [each for each, parts in held if any(_drives_the_loop(part) for part in parts)]

    def hold_an_iterator(self) -> bool:
        """Then a `break` may leave the loop's own iterator open."""
        return any(is_iterator(type(group[0])) for group in self.snapshot.groups)

    def check(self) -> None:
        """Stop now for an iterator, and not only at the first checkpoint."""
        for change in self.changes(quickly=True):
            self._refuse_iterator(change, change.holder if change.side == CONTENTS else change.new)

    def kept_by_the_loop(self) -> dict[str, Any]:
        """The variables that a step may set and a later step may read, whether or not one has."""
        found: dict[str, Any] = {}
        for frame, offset in self._loops.items():
            kept = needed_variables(frame.f_code, offset, in_loop=True) & variables_set_in_loop(frame.f_code, offset)
            values = children_of(frame, self._own)
            found |= {name: values.get(name) for name in sorted(kept)}
        return found

    def note_first_use(self, paths: list[str]) -> None:
        """At the end of a step in which the loop itself read these files for the first time."""
        if len(self._first_uses) < _MOST_FIRST_USES and (data := self._digests_of_data(self.changes(quickly=True))):
            self._first_uses.append(FirstUse.of(paths, data, self._context.job.config))

    def capture(self) -> tuple[Carried, dict[str, Tensor]]:
        others = [type(each).__name__ for each in self._wrappers if not _counts_steps(each)]
        unsaved = {"the for line": others[0]} if others else {}
        changes = self._without_handles(self.changes(quickly=False))
        changes += [Change(each, CONTENTS, WHOLE, None, None) for each in self._weights.departed()]
        new = self._weights.new(self.snapshot)
        while True:
            spell = self.snapshot.spell if len(changes) <= _MOST_SPELLED else self._variable_of
            roots: list[Any] = [each for change in changes for each in (spell(change), self._entry(change).stored())]
            encoder = Encoder(roots, self.snapshot, self._loops, self._hide, new)
            if not encoder.refused:
                break
            for place, cause in encoder.refused.items():
                self._refuse_iterator(changes[place // 2], cause)
                unsaved[roots[place - 1]] = type(cause).__name__
            changes = [change for number, change in enumerate(changes) if 2 * number + 1 not in encoder.refused]
        if news := {name: kind for name, kind in unsaved.items() if name not in self._named}:
            self._named |= news.keys()
            self._context.notify(
                f"The loop changes {_describe(news)}, which no checkpoint can hold. So this run can be resumed only "
                "with --allow-changes. Make such an object before the loop, or anew in each step, or give it a "
                "state_dict and pass it to run.track."
            )
        graph, tensors = encoder.finish()
        now = self._digests_of_data(changes) if self._first_uses else {}
        for use in self._first_uses:
            use.variables = dict(use.variables.items() & now.items())
        self._first_uses = [each for each in self._first_uses if each.variables]
        layouts = {name: layout_of(each) for name, each in new.items()}
        ran_on_cpu = self._context.world.device.type == "cpu"
        return Carried(graph, unsaved, list(map(vars, self._first_uses)), layouts, ran_on_cpu), tensors

    def find(
        self, stored: Carried | list[Any], tensors: dict[str, Tensor], may_differ: bool
    ) -> Callable[[int], list[str]]:
        """Find each variable's place while all is as the set-up left it, which `may_differ` from the earlier one.

        Returns what puts the values there, and gives their names.
        """
        context, job = self._context, self._context.job
        weights = [each for module in context.modules.values() for each in module.parameters()]
        found, lost = [], []
        for name, entry in self._read(stored, tensors):
            if entry is ABSENT or type(entry.holder).__name__ != entry.kind:
                lost.append(name)
            # The checkpoint has the weights themselves. Sharding may have cut the saved view off from them.
            elif entry.side == CONTENTS and _is_a_view_of_any(entry.holder, weights):
                continue
            elif not ((entry.is_cache and job.has_other_inputs) or (may_differ and self._is_outdated(name, entry))):
                found.append((name, entry))
        if isinstance(stored, Carried):
            if stored.ran_on_cpu and context.world.device.type != "cpu":
                found = [(name, self._placed_as_set_up(entry)) for name, entry in found]
            self._first_uses = [FirstUse(**each) for each in stored.first_uses]
            objections = (each.objection(job.config) for each in self._first_uses if job.has_other_inputs)
            if objection := next(filter(None, objections), None):
                if not job.allow_changes:
                    raise ToolkitError(objection)
                context.notify(objection)
        if context.world.rank == 0:
            if lost and not may_differ:
                context.accept_change(
                    f"the set-up no longer makes {abbreviate(dict.fromkeys(lost))}, which the checkpoint holds"
                )
            if isinstance(stored, Carried) and stored.unsaved:
                is_resume = job.mode == TRAIN and not job.replay
                (context.accept_change if is_resume else context.notify)(
                    f"the loop changed {_describe(stored.unsaved)}, which the checkpoint could not hold"
                )

        def put_back(step: int) -> list[str]:
            for _, entry in found:
                put(entry.holder, entry.side, entry.key, entry.value)
            for wrapper in filter(_counts_steps, self._wrappers):
                advance_enumerate(wrapper, step)
            return [name for name, _ in found]

        return put_back

    def _digests_of_data(self, changes: list[Change]) -> dict[str, int]:
        filled = [each for each in changes if not isinstance(each.new, int | float | None)][:_MOST_SPELLED]
        return {self.snapshot.spell(each): self.digest(each, ()) for each in filled}

    def digest(self, change: Change, without: tuple[type, ...]) -> int:
        is_in_place = change.side == CONTENTS and not has_advanced(change)
        value = contents_of(change.holder) if is_in_place else change.new
        # A step's fingerprint covers new weights, and their gradients do not come through a resume.
        known = Either(self.snapshot, {id(each) for own in self._context.follow_weights().values() for each in own})
        return digest(value, self._own, without, known, anywhere=self._context.keys.is_portable)

    def _read(self, stored: Carried | list[Any], tensors: dict[str, Tensor]) -> Iterator[tuple[str, Any]]:
        device, layouts = self._context.world.device, stored.weights if isinstance(stored, Carried) else {}
        new = {name: nn.Parameter(empty(each, device), requires_grad=False) for name, each in layouts.items()}
        children: dict[int, dict[Any, Any]] = {id(None): self._roots | new}

        def child_of(holder: Any, step: Any) -> Any:
            if id(holder) not in children:
                children[id(holder)] = children_of(holder, self._own)
            if (child := children[id(holder)][step]) is None:
                raise LookupError(step)
            return child

        if isinstance(stored, list):
            entries = format_2.read_entries(stored, tensors, child_of, device)
            return zip((each["name"] for each in stored), entries, strict=True)
        roots = Decoder(stored.graph, tensors, child_of, device, reveal).roots()
        entries = [each if each is ABSENT else Entry.from_stored(*each) for each in roots[1::2]]
        return zip(roots[::2], entries, strict=True)

    def _is_outdated(self, name: str, entry: Entry) -> bool:
        if entry.side == CONTENTS:
            saved = entry.was or getattr(entry.value, "shape", None)
            return saved is not None and str(tuple(entry.holder.shape)) != str(saved if entry.was else tuple(saved))
        if entry.was is None:
            return False
        if (now := repr(self._set_up_value(entry))) != entry.was:
            self._context.notify(f"'{name}' starts again from its new setting, {now}.")
        return now != entry.was

    def _placed_as_set_up(self, entry: Entry) -> Entry:
        """A tensor goes to the device of the one that it replaces."""
        if entry.side == CONTENTS or type(entry.value) is not Tensor:
            return entry
        if not isinstance(first := self._set_up_value(entry), Tensor) or first.is_cpu:
            return entry
        return entry._replace(value=entry.value.detach().to(first.device).requires_grad_(entry.value.requires_grad))

    def _set_up_value(self, entry: Entry) -> Any:
        kind = kind_of(type(entry.holder), self._own)
        view: Any = kind.names if entry.side == NAMES else kind.items
        return view(entry.holder).get(entry.key)

    def changes(self, quickly: bool) -> list[Change]:
        saved_now, snapshot = self._registered.saved_now(), self.snapshot

        weights = cache(
            lambda: {address_of(each) for each in self._context.model_tensors().values() if _is_plain(each)}
        )

        def counts(change: Change) -> bool:
            holder = change.holder
            if type(holder) is FrameType:
                return change.key in needed_variables(holder.f_code, self._loops[holder])
            if change.side == CONTENTS and _is_plain(holder) and address_of(holder) in weights():
                return False  # a view of what the checkpoint holds anyway
            is_saved = (id(holder), change.key) in self._registered.saved_slots or (
                id(change.new) in saved_now and type(change.new) not in ATOMS
            )
            return not (is_saved or self._is_the_backends(change) or self._context.caches.can_fill_in(snapshot, change))

        return list(filter(counts, snapshot.changes(quickly)))

    def _is_the_backends(self, change: Change) -> bool:
        """A backend adds attributes and hooks to a model as it trains, and does so again in the next process."""
        if change.old is not ABSENT or change.key is WHOLE:
            return False
        if isinstance(change.holder, nn.Module):
            return self._context.keys.backend == "deepspeed" and change.key.startswith(_DEEPSPEEDS)
        hook = getattr(change.new, "func", change.new)
        is_hook = callable(change.new) and self.snapshot.place_of(change.holder).key in FORWARD_HOOKS
        return is_hook and is_harmless_module(getattr(hook, "__module__", None) or "")

    def _without_handles(self, changes: list[Change]) -> list[Change]:
        """A file or a tracker stays as the set-up made it. So does a switch beside it, which says that it is open."""
        handles = [each for each in changes if is_handle(each.new) and each.new not in self.snapshot]
        # A batch is most likely replaced by the next step's, unless that step reads it. If not, the seam tells.
        handles += [each for each in changes if isinstance(each.new, Batch) and not self._is_read_by_the_loop(each)]
        opened = {id(each.holder) for each in handles if each.old is None and isinstance(each.new, io.IOBase)}
        left_out = set(map(id, handles))
        return [
            each
            for each in changes
            if id(each) not in left_out and not (type(each.new) is bool and id(each.holder) in opened)
        ]

    def _is_read_by_the_loop(self, change: Change) -> bool:
        frame = change.holder
        return type(frame) is FrameType and change.key in needed_variables(frame.f_code, self._loops[frame], True)

    def _entry(self, change: Change) -> Entry:
        caches = self._context.caches, self._context.mapped_caches
        return entry_of(change)._replace(is_cache=any(each.has(self.snapshot, change) for each in caches))

    def _variable_of(self, change: Change) -> str:
        return str(self.snapshot.way_to(change)[0].key)

    def _refuse_iterator(self, change: Change, thing: Any) -> None:
        """One in a library's object is only named, since it may just count for that library."""
        if not (kind_of(type(thing), self._own).is_iterator or has_advanced(change)):
            return
        owner = next(each.holder for each in reversed(self.snapshot.way_to(change)) if each.side == NAMES)
        if owner is None or isinstance(owner, SCOPES) or self._own.has_definition(owner):
            raise ToolkitError(
                f"The loop advances '{self.snapshot.spell(change)}', and no checkpoint can hold an iterator, so a "
                "resume would give another result. Draw its items from run.loader, or work them out from the step."
                + line_that_changes(self.snapshot, change)
            )


def _describe(unsaved: dict[str, str]) -> str:
    return abbreviate(f"'{name}' ({kind})" for name, kind in unsaved.items())


def _is_a_view_of_any(tensor: Any, weights: list[nn.Parameter]) -> bool:
    """A weight itself is saved as a variable only if it has left its model."""
    return not any(tensor is each for each in weights) and any(lies_within(tensor, each) for each in weights)


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and is_dense(tensor)


def _drives_the_loop(iterator: Any) -> bool:
    """The loop's own generator is running, and so is any around it, such as a progress bar's."""
    if type(iterator) in _COUNTING_WRAPPERS:
        return any(map(_drives_the_loop, held_by(iterator)))
    return type(iterator) is GeneratorType and iterator.gi_running


def _counts_steps(wrapper: Any) -> bool:
    """An `enumerate` of the steps or their progress bar. A generator of the experiment's may yield at any pace."""
    frames: list[Any] = [each.gi_frame for each in held_by(wrapper) if type(each) is GeneratorType]
    return type(wrapper) is enumerate and any(is_harmless_module(each.f_globals["__name__"]) for each in frames)
