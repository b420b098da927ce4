"""How ranks ask each other for sharded weights.

Ranks need not use the same blocks at the same time: micro-batches may take different branches, `generate` may run
longer on one rank, and rank 0 may use the model alone. So they go through exchanges, of one message from each rank.

1. A rank that needs something sends a `Request`. One that waits in `gather` sends its value, as it always does.
2. If any message is a request, every rank works out the same `Grant`, and takes part in the collectives for it.
3. Those that wait in `gather` then send their values again, until an exchange holds no request.

Before any other collective the ranks `meet`, since one that waits in it would send no weights.
"""

from functools import reduce
from operator import and_
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from toolkit.core.tensors import Layout
from toolkit.parallel.world import SHORT_MESSAGE, World

if TYPE_CHECKING:
    from toolkit.parallel.fsdp.sharder import Sharder


class Request(NamedTuple):
    """Blocks by their numbers."""

    needed: int | None = None
    # It is fetched in the background, since it will probably be needed next.
    ahead: int | None = None
    gradient_of: int | None = None
    # A block that the experiment has edited on this rank, and its new checksum.
    edit: tuple[int, int] | None = None
    # This rank is in `settle`, or waits for the others' gradients. One that only reads may be behind, and edit later.
    edits_no_more: bool = False
    # A bit for each block whose gradient this rank has finished.
    finished: int = 0


class Grant(NamedTuple):
    """What all ranks do after an exchange."""

    # The numbers of the blocks to gather: one that is needed, and one that is fetched ahead.
    blocks: list[int]
    gradient_of: int | None
    # A bit for each block whose gradient every rank has finished.
    finished: int


def grant(requests: list[Request]) -> Grant:
    """Of several needs the earliest is met, which brings the ranks into step. A backward pass begins at the end."""
    first = max if any(each.finished for each in requests) else min
    needed = first((each.needed for each in requests if each.needed is not None), default=None)
    ahead = first((each.ahead for each in requests if each.needed == needed and each.ahead is not None), default=None)
    return Grant(
        blocks=[each for each in dict.fromkeys((needed, ahead)) if each is not None],
        gradient_of=min((each.gradient_of for each in requests if each.gradient_of is not None), default=None),
        finished=reduce(and_, (each.finished for each in requests)),
    )


class ShardedWorld(World):
    """The world of a backend that shards weights. Only here can a `gather` move any."""

    # It answers the requests, from the first sharded model on.
    sharder: "Sharder | None" = None

    def ask(self, request: Request) -> list[Request | None]:
        """Every rank's request, and None for those that wait in `gather`. The caller must then serve them."""
        return _requests(*self._exchange(self.encode((None, request))))

    def meet(self) -> None:
        """Serve the other ranks until all have come here."""
        if self.sharder:
            self.gather("a collective", None)

    def broadcast(self, tensors: list[Tensor], layouts: list[Layout]) -> list[Tensor]:
        if layouts:
            self.meet()
        return super().broadcast(tensors, layouts)

    def _gather_pairs(self, purpose: str, value: object) -> tuple[Any, Any]:
        if self.sharder is None:
            return super()._gather_pairs(purpose, value)
        message = self.encode((purpose, value))
        # It is sent again after each request, so a long one waits its turn.
        held_back = self.encode((purpose, ...)) if len(message) > SHORT_MESSAGE else message
        purposes, values = self._exchange(held_back)
        while None in purposes:
            self.sharder.serve(_requests(purposes, values))
            purposes, values = self._exchange(held_back)
        return self._exchange(message) if any(each is ... for each in values) else (purposes, values)


def sharder_of(world: World) -> "Sharder":
    """For a backend whose model has been sharded."""
    assert isinstance(world, ShardedWorld)
    assert world.sharder is not None
    return world.sharder


def _requests(purposes: tuple[str | None, ...], values: tuple[Any, ...]) -> list[Request | None]:
    """A request is a message without a purpose."""
    return [value if purpose is None else None for purpose, value in zip(purposes, values, strict=True)]
