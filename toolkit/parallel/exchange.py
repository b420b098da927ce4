"""Finish the gradient's sum with the other ranks, bucket by bucket, while the last backward pass still runs.

Buckets only decide when a gradient is sent. Each element is summed in the same tree, whichever bucket it is in.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor, nn

from toolkit.parallel.buckets import Bucket, Gradients, dense, group
from toolkit.parallel.stats import DeviceStats, Stats, open_envelopes
from toolkit.parallel.transports import make_transport
from toolkit.parallel.tree import Node
from toolkit.parallel.world import World

# DDP's default: large enough for a link's full speed, and small enough to leave early.
BUCKET_BYTES = 25 * 2**20
_ENVELOPE_BYTES = 1024


@dataclass(frozen=True)
class Pass:
    """What a rank tells the others of its backward passes."""

    untouched: set[int]
    # A gradient grew after its bucket had left, as a shared layer's does under reentrant checkpointing.
    sent_too_early: bool
    # The order in which the gradients were complete. Rank 0 sends it once.
    order: list[int]


class Exchange:
    def __init__(self, parameters: list[nn.Parameter], nodes: list[list[Node]], world: World, bucket_bytes: int):
        self._parameters, self._nodes, self._world, self._bucket_bytes = parameters, nodes, world, bucket_bytes
        self._buckets: list[Bucket] = []
        self._groups = group(parameters, reversed(range(len(parameters))), bucket_bytes)
        self._is_ordered = False
        self._capacity = _ENVELOPE_BYTES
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

    def finish(
        self,
        report: DeviceStats,
        prepare: Callable[[list[Tensor]], None],
        measure: Callable[[Gradients], Sequence[Tensor]],
    ) -> tuple[Gradients, list[Stats], list[float]]:
        """The totals after `prepare`, every rank's report, and what `measure` makes of the totals.

        Which totals exist is known only from the reports. So that one read serves for both, they are measured as if
        the other ranks had touched what they touched last time, and again if that was wrong.
        """
        untouched = {place for place, each in enumerate(self._parameters) if not self._rows or each.grad is None}
        untouched = {each for each in untouched if all(term[each] is None for terms in self._rows for term in terms)}
        order = [] if self._is_ordered or self._world.rank else list(self._arrivals)
        report = replace(report, facts=(Pass(untouched, self._sent_too_early, order), report.facts))
        guess, totals = self.untouched & untouched, self._totals()
        envelopes = self._send_the_rest(report)
        prepare(totals)
        readings, measured = open_envelopes(envelopes, measure(_without(totals, guess)))
        if isinstance(readings, int):
            self._capacity = 2 ** (2 * readings).bit_length()
            readings = self._world.gather("an update's metrics", report.read()[0])
        passes: list[Pass] = [each.facts[0] for each in readings]
        self.untouched = set.intersection(*(each.untouched for each in passes))
        if is_outdated := any(each.sent_too_early for each in passes):
            self._sent = 0
            self._send_the_rest(report)
            prepare(totals)
        if is_outdated or self.untouched != guess:
            measured = [float(each) for each in measure(_without(totals, self.untouched))]
        if order := passes[0].order:
            unused = sorted(set(range(len(self._parameters))).difference(order))
            self._groups, self._is_ordered = group(self._parameters, order + unused, self._bucket_bytes), True
        self._rows = []
        return _without(totals, self.untouched), [replace(each, facts=each.facts[1]) for each in readings], measured

    def _make_buckets(self) -> None:
        self._buckets = []  # so that the old ones' memory goes first
        self._transport = transport = make_transport(self._world, self._nodes)
        self._buckets = [Bucket(self._parameters, each, self._world.size, transport.allocate) for each in self._groups]

    def _arrive(self, awaited: list[int], number: int, place: int, _: Tensor) -> None:
        """Buckets leave in their order, on which the ranks agree, whatever order the gradients come in."""
        self._arrivals[place] = self._arrivals.pop(place, 0) + 1
        self._sent_too_early |= number < self._sent
        awaited[number] -= self._arrivals[place] <= self._expected[place]
        # The last one waits for the report.
        while self._expected and self._sent < len(self._buckets) - 1 and not awaited[self._sent]:
            self._transport.start(self._pack_next())

    def _send_the_rest(self, report: DeviceStats) -> Tensor:
        while self._sent < len(self._buckets) - 1:
            self._transport.start(self._pack_next())
        return self._transport.finish(self._pack_next(), report.sealed(self._capacity))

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
