"""What the parts of a run share within one rank."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from operator import is_not
from typing import Any

from torch import nn

from toolkit.config.guarantee import EXACT, guarantee_of
from toolkit.core.hazards.own_seed import OwnSeed
from toolkit.core.hazards.unseeded import Unseeded
from toolkit.core.own_code import OwnCode
from toolkit.core.plugins import Plugins, is_watched
from toolkit.core.seeds import RandomStreams
from toolkit.core.update.buffers import Buffers
from toolkit.core.update.precision import Precision
from toolkit.core.variables.caches import Caches, Slots
from toolkit.errors import ToolkitError
from toolkit.parallel.disks import Disks
from toolkit.parallel.fsdp.requests import ShardedWorld
from toolkit.parallel.fsdp.sharder import Sharder
from toolkit.parallel.resources import Resources
from toolkit.parallel.world import World
from toolkit.protocol.events import Events
from toolkit.protocol.job import Job
from toolkit.system.pytorch import buffer_table, tables_of_parts


class Context:
    def __init__(self, job: Job, world: World, events: Events) -> None:
        self.job, self.world, self.events = job, world, events
        self.keys, self.disks = job.keys, Disks(job, world, events)
        self.removes_hazards = job.format.removes_hazards
        self.streams = RandomStreams(self.keys.seed, world.device, fills_first_word=self.removes_hazards)
        self.precision = Precision(self.keys.precision, world.device)
        self.buffers = Buffers()
        # The learners' models and the tracked modules.
        self.modules: dict[str, nn.Module] = {}
        # Their parameters by the same names, the tables in which they keep those and their layers, and what those held.
        self._weights: dict[str, list[nn.Parameter]] = {}
        self._tables: list[dict[str, Any]] = []
        self._parts: list[Any] = []
        self.own_code = OwnCode(self.keys.entry)
        self.unseeded = Unseeded(self.streams, self.own_code, world.size)
        self.own_seed = OwnSeed(self.streams, self.own_code)
        self.config: Any = None
        # What data sets fill in while they are loaded, and what mapped functions were seen to keep.
        self.caches, self.mapped_caches = Caches(self.own_code), Slots()
        self.plugins = Plugins()
        # The variables that `per_rank` names are exempt, and all else is checked.
        self.is_exact = guarantee_of(replace(self.keys, per_rank=[])) == EXACT
        # The first loader's batch and micro-batch size.
        self.batch_sizes: tuple[int, int] | None = None
        # Within the loop, the current step.
        self.step: int | None = None
        self.is_last_step = False
        self.loops_begun = 0
        # How often each learner has updated and each line has mapped, in this process.
        self.calls: Counter[str] = Counter()
        # The call, if any, in which each rank is on its own.
        self.apart_in: str | None = None

    @property
    def sharder(self) -> Sharder | None:
        """From the first sharded model on."""
        return self.world.sharder if isinstance(self.world, ShardedWorld) else None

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

    def follow_weights(self) -> dict[str, list[nn.Parameter]]:
        """Each module's parameters. They are listed anew if a parameter or a layer has come or gone."""
        parts = list(chain.from_iterable(map(dict.values, self._tables)))
        if len(parts) != len(self._parts) or any(map(is_not, parts, self._parts)):
            self.list_weights()
        return self._weights

    def list_weights(self) -> None:
        self._weights = {name: list(each.parameters()) for name, each in self.modules.items()}
        self._tables = [table for each in self.modules.values() for table in tables_of_parts(each)]
        self._parts = list(chain.from_iterable(map(dict.values, self._tables)))
        self.buffers.watch(self.modules)

    def model_tensors(self) -> dict[int, Any]:
        """The weights and persistent buffers of `modules`, by id."""
        weights = (each for module in self.modules.values() for each in module.parameters())
        buffers = (buffer_table(slot.module)[slot.key] for slot in self.buffers.slots if slot.is_registered)
        return {id(each): each for each in (*weights, *buffers)}

    def require_all_ranks(self, call: str, unless_in: str | None = None) -> None:
        """Refused on one rank too, so that what works there also works on eight."""
        if self.apart_in not in (None, unless_in):
            raise ToolkitError(
                f"{call} needs all ranks together, so it cannot be called inside {self.apart_in}. Hand on what it "
                f"needs, and call it afterwards.{self.own_code.here()}"
            )

    def take_own_seed(self, call: str) -> None:
        """The seeds that the set-up has given so far enter the streams, and no later one will."""
        if notice := self.own_seed.close():
            self.notify(notice)
        if self.apart_in is None:  # or else the ranks cannot meet, and run.steps does it
            self.own_seed.enter_streams(self.world, call)

    @contextmanager
    def apart(self, call: str) -> Iterator[None]:
        """A stretch in which each rank does work of its own, and which leaves the random generators untouched."""
        self.require_all_ranks(call)
        self.apart_in = call
        try:
            with self.streams.aside():
                yield
        finally:
            self.apart_in = None
        self.events.alive()

    def reading_weights(self, checked: bool = False) -> AbstractContextManager[None]:
        """A stretch in which ranks run the models on items of their own. If `checked`, an edit of a weight stops it."""
        return self.sharder.working(checked) if self.sharder else nullcontext()

    def notify(self, text: str) -> None:
        if self.world.rank == 0:
            self.events.notice(text)

    def accept_change(self, change: str) -> None:
        """Something differs from the run that is being resumed: refuse, unless the user asked to go on."""
        if not self.job.allow_changes:
            message = f"Resuming would void the run's guarantee ({change}). Undo that, or resume with --allow-changes."
            if self.job.moved:
                message += (
                    f" The run has moved ({'; '.join(self.job.moved)}), and what numpy or Python computes may come "
                    "out otherwise here: arithmetic=portable covers torch's operations only."
                )
            raise ToolkitError(message)
        if self.world.rank == 0:
            self.events.change(change)
