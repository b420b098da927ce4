"""What the parts of a run share within one rank."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from toolkit.checks.clocks import Clocks
from toolkit.checks.collectives import guard_collectives
from toolkit.checks.inputs.loop_reads import LoopReads
from toolkit.checks.rank_numbers import RankNumbers
from toolkit.checks.schedule import is_watched
from toolkit.config.guarantee import EXACT, guarantee_of
from toolkit.core.hazards.own_seed import OwnSeed
from toolkit.core.hazards.unseeded import Unseeded
from toolkit.core.own_code import OwnCode
from toolkit.core.seeds import RandomStreams
from toolkit.core.update.buffers import Buffers, layouts_digest
from toolkit.core.update.precision import Precision
from toolkit.core.variables.caches import Caches, Slots
from toolkit.errors import ToolkitError
from toolkit.parallel.fsdp.requests import sharder_of
from toolkit.parallel.fsdp.sharder import Sharder
from toolkit.parallel.resources import Resources
from toolkit.parallel.world import World
from toolkit.protocol.events import Events
from toolkit.protocol.job import Job
from toolkit.replay.in_rank.tracing import Tracer

T = TypeVar("T")


class Context:
    def __init__(self, job: Job, world: World, events: Events) -> None:
        self.job, self.world, self.events = job, world, events
        self.keys = job.keys
        self.removes_hazards = job.format.removes_hazards
        self.streams = RandomStreams(self.keys.seed, world.device, fills_first_word=self.removes_hazards)
        self.precision = Precision(self.keys.precision, world.device)
        self.buffers = Buffers()
        # The learners' models and the tracked modules.
        self.modules: dict[str, nn.Module] = {}
        self.own_code = OwnCode(self.keys.entry)
        self.unseeded = Unseeded(self.streams, self.own_code, world.size)
        self.own_seed = OwnSeed(self.streams, self.own_code)
        self.config: Any = None
        self.loop_reads: LoopReads | None = None
        self.caches = Caches(self.own_code)
        # What losses and mapped functions leave behind, and of that what a mapped function can fill in again.
        self.leftovers, self.mapped_caches = Slots(), Slots()
        is_synthetic = job.replay is not None and job.replay.clock_origin is not None
        self.clocks = Clocks(self.own_code, lambda: self.step is not None, is_synthetic)
        self.rank_numbers = RankNumbers(self.own_code, self.clocks, events)
        # The variables that `per_rank` names are exempt, and all else is checked.
        self.is_exact = guarantee_of(replace(self.keys, per_rank=[])) == EXACT
        # The first loader's batch and micro-batch size.
        self.batch_sizes: tuple[int, int] | None = None
        self.tracer = Tracer(job, world.rank) if job.replay and job.replay.traced else None
        # Within the loop, the current step.
        self.step: int | None = None
        self.is_last_step = False
        self.after_update: Callable[[], None] = lambda: None
        self._apart: str | None = None
        if self.is_exact:
            self.rank_numbers.watch_environment()
            guard_collectives(self.own_code, self.rank_numbers, lambda: self._apart)

    @property
    def sharder(self) -> Sharder | None:
        """From the first sharded model on."""
        return sharder_of(self.world)

    def resources(self) -> Resources:
        return Resources(
            self.job,
            self.world,
            self.events,
            self.precision,
            self.streams,
            self.own_code,
            self.modules,
            sorts_groups=self.removes_hazards,
            require_all_ranks=self.require_all_ranks,
            batch_sizes=lambda: self.batch_sizes,
            is_checked=lambda count: is_watched(count) or self.is_last_step,
        )

    def model_tensors(self) -> dict[int, Any]:
        """The weights and persistent buffers of `modules`, by id."""
        weights = (each for module in self.modules.values() for each in module.parameters())
        buffers = (slot.module._buffers[slot.key] for slot in self.buffers.slots if slot.is_registered)
        return {id(each): each for each in (*weights, *buffers)}

    def require_all_ranks(self, call: str, unless_in: str | None = None) -> None:
        """Refused on one rank too, so that what works there also works on eight."""
        if self._apart not in (None, unless_in):
            raise ToolkitError(f"{call} needs all ranks together, so it cannot be called inside {self._apart}.")

    def take_own_seed(self, call: str) -> None:
        """The seeds that the set-up has given so far enter the streams, and no later one will."""
        self.own_seed.close()
        if self._apart is None:  # or else the ranks cannot meet, and run.steps does it
            self.own_seed.enter_streams(self.world, call)

    @contextmanager
    def apart(self, call: str) -> Iterator[None]:
        """A stretch in which each rank does work of its own, and which leaves the random generators untouched."""
        self.require_all_ranks(call)
        self._apart, reads = call, self.loop_reads if self.step and call != "run.main_first" else None
        if reads:
            reads.catch_up()
        try:
            with self.streams.aside():
                yield
        finally:
            self._apart = None
            if reads:
                reads.skip()
        self.events.alive()

    def reading_weights(self, checked: bool = False) -> AbstractContextManager[None]:
        """A stretch in which ranks run the models on items of their own. If `checked`, an edit of a weight stops it."""
        return self.sharder.working(checked) if self.sharder else nullcontext()

    def line_up(self, call: str, message: T) -> list[T]:
        """Before shared work: the loop may have drawn numbers, or run a model, on rank 0 alone.

        Returns every rank's `message`. The host does not wait for the device.
        """
        self.require_all_ranks(call)
        self.buffers.refresh()
        if self.world.size == 1:
            return [message]
        buffers = self.buffers.current()
        own = (self.streams.position(), self.unseeded.made(), layouts_digest(buffers), message)
        positions, made, layouts, messages = map(list, zip(*self.world.gather(call, own), strict=True))
        self.unseeded.follow_rank_zero(made)
        # Sent on spec, as DDP does, since comparing them would be such a wait.
        buffers = self.buffers.of_rank_zero(buffers, layouts, self.world)
        if self.world.rank:
            self.buffers.set(buffers)
        # No harm is done while the other ranks have drawn nothing in this step.
        strays = set(positions) - {positions[0]}
        if strays and self.step and strays != {self.streams.position_after_seeding("step", self.step)}:
            raise ToolkitError(
                f"The ranks drew different random numbers in step {self.step}, before {call}, so the result "
                "would depend on their number. Make the same draws on all ranks, or give rank 0's own a generator."
            )
        return messages

    def notify(self, text: str) -> None:
        if self.world.rank == 0:
            self.events.notice(text)

    def accept_change(self, change: str) -> None:
        """Something differs from the run that is being resumed: refuse, unless the user asked to go on."""
        if not self.job.allow_changes:
            raise ToolkitError(
                f"Resuming would void the run's guarantee ({change}). Undo that, or resume with --allow-changes."
            )
        if self.world.rank == 0:
            self.events.change(change)
