"""Send gradients to the other ranks, bucket by bucket, while the last backward pass still runs.

A bucket lays gradients end to end, with a row for each subtree that a rank has summed. Buckets only decide when a
gradient is sent. Each element is summed in the same tree, whichever bucket it is in.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from toolkit.core.tensors import round_up
from toolkit.parallel.stats import DeviceStats, Stats, read_gathered
from toolkit.parallel.transports import Transport
from toolkit.parallel.world import World
from toolkit.system.pytorch import add_each, copy_each

# For each parameter its gradient, or None where no micro-batch touched it.
Gradients = list[Tensor | None]
# What is done with the finished gradients: one edits them in place, and the other makes numbers for the host to read.
Prepare = Callable[[list[Tensor]], None]
Measure = Callable[[Gradients], Sequence[Tensor]]
# Makes a rank's rows, given their width and dtype.
Allocate = Callable[[int, torch.dtype], Tensor]
# Each gradient starts at a multiple of this many elements, as a tensor of its own would: kernels see no difference.
_ALIGNMENT = 32
_LARGE = 2**14
# DDP's default: large enough for a link's full speed, and small enough to leave early.
BUCKET_BYTES = 25 * 2**20
_STATS_BYTES = 1024


class Bucket:
    """For the parameters at `places`, which have one dtype. The total lands in the first row."""

    def __init__(self, parameters: list[nn.Parameter], places: list[int], ranks: int, allocate: Allocate) -> None:
        self.places, members = places, [parameters[place] for place in places]
        starts = list(itertools.accumulate((round_up(each.numel(), _ALIGNMENT) for each in members), initial=0))
        self.rows = allocate(round_up(starts[-1] + 1, _ALIGNMENT * ranks), members[0].dtype)
        strides = [torch.empty_like(each, device="meta").stride() for each in members]
        self._views = [
            [
                row.as_strided(member.shape, stride, row.storage_offset() + start)
                for member, stride, start in zip(members, strides, starts, strict=False)
            ]
            for row in self.rows
        ]
        self.totals = self._views[0]

    def pack(self, row: int, terms: list[Gradients]) -> None:
        """Add up `terms` from the right, and leave them as they are. Each has an entry for each of `places`."""
        by_place = [[each for each in reversed(column) if each is not None] for column in zip(*terms, strict=True)]
        if not all(by_place):
            # Adding -0.0 changes no bit of any number, just as a skipped addition does. +0.0 would.
            self.rows[row].fill_(complex(-0.0, -0.0) if self.rows.is_complex() else -0.0)
        views = self._views[row]
        if self.rows.is_cpu:  # a kernel costs little here, and a pass over memory costs much
            for view, own in zip(views, by_place, strict=True):
                if len(own) > 1 and view.numel() >= _LARGE:
                    own[:2] = [torch.add(own[0], own[1], out=view)]
        for depth in range(max(map(len, by_place))):
            pairs = [(view, own[depth]) for view, own in zip(views, by_place, strict=True) if len(own) > depth]
            if pairs := [pair for pair in pairs if pair[0] is not pair[1]]:
                targets, sources = map(list, zip(*pairs, strict=True))
                (add_each if depth else copy_each)(targets, sources)


@dataclass(frozen=True)
class Passes:
    """What a rank tells the others of its backward passes."""

    untouched: set[int]
    # A gradient grew after its bucket had left, as a shared layer's does under reentrant checkpointing.
    sent_too_early: bool
    # The order in which the gradients were complete. Rank 0 sends it once.
    order: list[int]


class Exchange:
    """A transport serves for one set of buckets, and the buckets are laid out again after the first update."""

    def __init__(
        self, parameters: list[nn.Parameter], world: World, make_transport: Callable[[], Transport], bucket_bytes: int
    ):
        self._parameters, self._world, self._bucket_bytes = parameters, world, bucket_bytes
        self._make_transport = make_transport
        self._buckets: list[Bucket] = []
        self._groups = group(parameters, reversed(range(len(parameters))), bucket_bytes)
        self._is_ordered = False
        self._capacity = _STATS_BYTES
        # For each row, the terms of its sum.
        self._rows: list[list[Gradients]] = []
        # How often each place's gradient has grown within one pass: at the most so far, and in this one.
        self._expected: Counter[int] = Counter()
        self._arrivals: Counter[int] = Counter()
        self._sent, self._sent_too_early = 0, False
        # The places that no rank touched in the last update.
        self.untouched: set[int] = set()

    @contextmanager
    def last_pass(self, rows: list[list[Gradients]]) -> Iterator[None]:
        """Each of `rows` has the terms of a subtree's sum. The last row's last term is what this pass will make."""
        if self._groups != [bucket.places for bucket in self._buckets]:
            self._make_buckets()
        self._rows, self._arrivals, self._sent, self._sent_too_early = rows, Counter(), 0, False
        awaited = [sum(self._expected[place] for place in bucket.places) for bucket in self._buckets]
        hooks = [
            self._parameters[place].register_post_accumulate_grad_hook(partial(self._arrive, awaited, number, place))
            for number, bucket in enumerate(self._buckets if len(self._buckets) > 1 else [])
            for place in bucket.places
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        self._expected |= self._arrivals
        # An exchange of another kind may come before `finish`, so all ranks must have come equally far.
        self._start_all_but_the_last()

    def finish(
        self, stats: DeviceStats, prepare: Prepare, measure: Measure
    ) -> tuple[Gradients, list[Stats], list[float]]:
        """The totals after `prepare`, every rank's stats, and what `measure` makes of the totals.

        Which totals exist is known only from the stats. So that one read serves for both, they are measured as if
        the other ranks had touched what they touched last time, and again if that was wrong.
        """
        untouched = {place for place, each in enumerate(self._parameters) if not self._rows or each.grad is None}
        untouched = {each for each in untouched if all(term[each] is None for terms in self._rows for term in terms)}
        order = [] if self._is_ordered or self._world.rank else list(self._arrivals)
        stats = replace(stats, facts=(Passes(untouched, self._sent_too_early, order), stats.facts))
        guess, totals = self.untouched & untouched, self._totals()
        gathered = self._send_the_last(stats)
        prepare(totals)
        by_rank, measured = read_gathered(gathered, measure(_without(totals, guess)))
        if isinstance(by_rank, int):
            self._capacity = 2 ** (2 * by_rank).bit_length()
            by_rank = self._world.gather("an update's metrics", stats.read()[0])
        passes: list[Passes] = [each.facts[0] for each in by_rank]
        self.untouched = set.intersection(*(each.untouched for each in passes))
        if is_outdated := any(each.sent_too_early for each in passes):
            self._sent = 0
            self._start_all_but_the_last()
            self._send_the_last(stats)
            prepare(totals)
        if is_outdated or self.untouched != guess:
            measured = [float(each) for each in measure(_without(totals, self.untouched))]
        if order := passes[0].order:
            unused = sorted(set(range(len(self._parameters))).difference(order))
            self._groups, self._is_ordered = group(self._parameters, order + unused, self._bucket_bytes), True
        self._rows = []
        return _without(totals, self.untouched), [replace(each, facts=each.facts[1]) for each in by_rank], measured

    def _make_buckets(self) -> None:
        self._buckets = []  # so that the old ones' memory goes first
        self._transport = transport = self._make_transport()
        self._buckets = [Bucket(self._parameters, each, self._world.size, transport.allocate) for each in self._groups]

    def _arrive(self, awaited: list[int], number: int, place: int, _: Tensor) -> None:
        """Buckets leave in their order, on which the ranks agree, whatever order the gradients come in."""
        self._arrivals[place] = self._arrivals.pop(place, 0) + 1
        self._sent_too_early |= number < self._sent
        awaited[number] -= self._arrivals[place] <= self._expected[place]
        # The last one waits for the stats.
        while self._expected and self._sent < len(self._buckets) - 1 and not awaited[self._sent]:
            self._transport.start(self._pack_next())

    def _start_all_but_the_last(self) -> None:
        while self._sent < len(self._buckets) - 1:
            self._transport.start(self._pack_next())

    def _send_the_last(self, stats: DeviceStats) -> Tensor:
        return self._transport.finish(self._pack_next(), stats.as_bytes(self._capacity))

    def _pack_next(self) -> Tensor:
        bucket, self._sent = self._buckets[self._sent], self._sent + 1
        for row, terms in enumerate(self._rows):
            own = [[term[place] for place in bucket.places] for term in terms]
            if row == len(self._rows) - 1:
                own.append([dense(self._parameters[place].grad) for place in bucket.places])
            bucket.pack(row, own)
        return bucket.rows

    def _totals(self) -> list[Tensor]:
        by_place = {
            place: total for each in self._buckets for place, total in zip(each.places, each.totals, strict=True)
        }
        return [by_place[place] for place in range(len(self._parameters))]


def _without(totals: list[Tensor], untouched: set[int]) -> Gradients:
    return [None if place in untouched else total for place, total in enumerate(totals)]


def group(parameters: list[nn.Parameter], order: Iterable[int], least_bytes: int) -> list[list[int]]:
    """Each bucket's places. The buckets fill up one after another if gradients come in `order`."""
    full: list[list[int]] = []
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for place in order:
        parameter = parameters[place]
        places, size = filling.pop(parameter.dtype, ([], 0))
        places.append(place)
        if (size := size + parameter.nbytes) >= least_bytes:
            full.append(places)
        else:
            filling[parameter.dtype] = places, size
    return full + [places for places, _ in filling.values()]


def dense(gradient: Tensor | None) -> Tensor | None:
    return gradient.to_dense() if gradient is not None and gradient.is_sparse else gradient
