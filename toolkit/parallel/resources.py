"""All that a backend may use of the run around it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import nn

from toolkit.core.own_code import OwnCode
from toolkit.core.seeds import RandomStreams
from toolkit.core.update.precision import Precision
from toolkit.parallel.world import World
from toolkit.protocol.events import Events
from toolkit.protocol.job import Job


@dataclass(frozen=True)
class Resources:
    job: Job
    world: World
    events: Events
    precision: Precision
    streams: RandomStreams
    own_code: OwnCode
    # The learners' models and the tracked modules, also those that are yet to come.
    modules: Mapping[str, nn.Module]
    # Whether an optimizer's parameters are put in the model's order, as they are from format 3 on.
    sorts_groups: bool
    # Refuses the named call where each rank is on its own.
    require_all_ranks: Callable[[str], None]
    # The first loader's batch and micro-batch size, once there is one.
    batch_sizes: Callable[[], tuple[int, int] | None]
    # Whether a learner's nth update in this process is one for the checks that cost time.
    is_checked: Callable[[int], bool]
