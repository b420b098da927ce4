"""Parameters that are gathered and freed together, and what a rank holds of them at the moment."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from toolkit.core.checksum import checksum
from toolkit.core.tensors import address_of, as_bytes
from toolkit.parallel.fsdp.absent import make_absent, make_plain, stand_in_for
from toolkit.parallel.fsdp.casts import Casts
from toolkit.parallel.fsdp.flat import Flat
from toolkit.parallel.world import World
from toolkit.system.pytorch import others_in_memory_of

MakeFlats = Callable[[list[nn.Parameter], World], list[Flat]]


class Block:
    """Its memory is dropped and never resized, so a view that the experiment has taken stays valid."""

    def __init__(self, name: str, number: int, flats: list[Flat], world: World) -> None:
        self.name, self.number, self.flats, self._world = name, number, flats, world
        self.parameters = [each for flat in flats for each in flat.parameters]
        self.nbytes = sum(flat.values.nbytes for flat in flats) * world.size
        self.casts = Casts()
        # How many calls of its modules are under way.
        self.running = 0
        self.is_present = False
        # It holds an edit that the other ranks did not make, so it must stay.
        self.is_private = False
        # One for each flat, from the start of a gather until the block is freed.
        self.wholes: list[Tensor] = []
        self._arrivals: list[Callable[[], None]] = []
        self._stand_ins = [stand_in_for(like, world.device) for flat in flats for like in flat.likes]
        # Of the weights as the shards have them; None while edits are not looked for.
        self._checksum: int | None = None

    @torch.inference_mode(False)
    def start_gathering(self, keep: bool) -> Callable[[], None]:
        """All ranks must call it, also those that do not `keep` the result. Returns what waits for its end."""
        wholes = self.wholes if keep and self.wholes else [flat.new_whole() for flat in self.flats]
        pairs = zip(wholes, self.flats, strict=True)
        arrivals = [self._world.start_all_gather(whole, flat.values) for whole, flat in pairs]
        if keep:
            self.wholes, self._arrivals = wholes, arrivals
        return self._wait if keep else lambda: _wait_for(arrivals)

    @torch.inference_mode(False)
    def attach(self) -> None:
        """Give the parameters the gathered elements."""
        self._wait()
        for parameter, view in zip(self.parameters, self._views(), strict=True):
            make_plain(parameter, view)
        self.casts.refill()
        self.is_present = True

    @torch.inference_mode(False)
    def detach(self) -> None:
        self.is_present, self.is_private, self._checksum = False, False, None
        for parameter, stand_in in zip(self.parameters, self._stand_ins, strict=True):
            make_absent(parameter, stand_in)

    def free(self) -> None:
        self._wait()
        if self.is_present:
            self.casts.empty(self.parameters)
            self.detach()
        self.wholes = []

    def has_views(self) -> bool:
        """Whether anything but the model refers to the gathered elements, such as a `state_dict` or a graph."""
        if not self.is_present:
            return False
        # Outside an update, autograd saves a parameter itself. Python is one user, and its gradient's node another.
        if any(each._use_count() > 1 + each.requires_grad for each in self.parameters):  # type: ignore[attr-defined]
            return True
        own = [address_of(each) for each in self.parameters]
        return any(others_in_memory_of(whole) > own.count(address_of(whole)) for whole in self.wholes)

    def is_converted(self) -> bool:
        """Whether the experiment has moved a parameter to another device or dtype."""
        pairs = zip(self.parameters, self._stand_ins, strict=True) if self.is_present else ()
        return any((a.dtype, a.device, a.shape) != (b.dtype, b.device, b.shape) for a, b in pairs)

    def watch_for_edits(self) -> None:
        if self._checksum is None:
            self._checksum = checksum(self.parameters)

    def stop_watching(self) -> None:
        self._checksum = None

    def edit(self) -> int | None:
        """The weights' checksum, if they are no longer as the shards have them."""
        if self._checksum is None or (now := checksum(self.parameters)) == self._checksum:
            return None
        return now

    def own_part_differs(self) -> Tensor:
        """It reads far less than `edit` does, and the host does not wait for the answer."""
        found = self.wholes[0].new_zeros((), dtype=torch.uint8)
        for flat in self.flats:
            for parameter, shard in zip(flat.parameters, flat.shards, strict=True):
                if len(shard.values):
                    part = as_bytes(shard.part_of(parameter.detach(), self._world.rank))
                    found |= (part ^ as_bytes(shard.values).to(part.device)).max()
        return found

    def keep_edit(self, edit: int) -> None:
        for flat in self.flats:
            flat.keep_own_parts()
        self._checksum = edit

    def _views(self) -> Iterator[Tensor]:
        for flat, whole in zip(self.flats, self.wholes, strict=True):
            yield from flat.views_of(whole)

    def _wait(self) -> None:
        arrivals, self._arrivals = self._arrivals, []
        _wait_for(arrivals)


def flats_of(parameters: list[nn.Parameter], world: World) -> list[Flat]:
    """Frozen parameters lie apart, so that no room for their gradients is ever sent."""
    alike: dict[tuple[torch.dtype, bool], list[nn.Parameter]] = {}
    for each in parameters:
        alike.setdefault((each.dtype, each.requires_grad), []).append(each)
    return [Flat.cut_from(members, world) for members in alike.values()]


def _wait_for(arrivals: list[Callable[[], None]]) -> None:
    while arrivals:
        arrivals.pop()()
