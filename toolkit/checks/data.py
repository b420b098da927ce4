"""A micro-batch must be the same whenever and wherever it is loaded, and draw as many random numbers."""

from contextlib import nullcontext
from typing import Any, NoReturn

from toolkit.core.context import Context
from toolkit.core.data.indexed import IndexedLoader, Request
from toolkit.core.data.loader import Loader
from toolkit.core.data.stream import StreamLoader
from toolkit.core.plugins import Hook, Plugin, is_repeated
from toolkit.core.tensors import value_digest
from toolkit.core.variables.lines import line_that_changes
from toolkit.core.variables.snapshot import Snapshot
from toolkit.errors import ToolkitError


class DataCheck(Plugin):
    sees_every_call = False

    def __init__(self, context: Context) -> None:
        self._context = context

    def loading(self, loader: Loader, loaded: list[Any]) -> Hook:
        is_due = is_repeated(loader.loads) or self._context.is_last_step
        if isinstance(loader, StreamLoader) and is_due:
            loader.on_next_samples = self._compare_streams
        elif isinstance(loader, IndexedLoader) and self._context.is_exact and (is_due or loader.workers):
            yield None
            self._load_again(loader, loaded, is_due)

    def _compare_streams(self, samples: list[Any]) -> None:
        digests = value_digest(samples)
        if any(other != digests for other in self._context.world.gather("a stream's batch", digests)):
            raise ToolkitError(
                "The stream gave the ranks different samples, so the result would depend on their number. "
                "Do not split it by rank, or seed it from the clock: the loader shares it out."
            )

    def _load_again(self, loader: IndexedLoader, loaded: list[Any], is_due: bool) -> None:
        caches, before, own = self._context.caches, loader.look(), loader.own_requests()
        # Under workers these are this process's first loads, so only they show what the data set fills in.
        with caches.filled_in(loader.sources()) if loader.workers and loader.loads == 1 else nullcontext():
            where = self._where_it_differs(loader, own[-1], loaded[-1], is_due) if own else None
            where = where or self._among_ranks(loader, loader.requests[0])
        if where:
            self._refuse(before, where)
        caches.add(before, changes := before.changes())
        if loader.workers:  # the next workers must not inherit a connection or a native handle
            before.undo(changes)
            loader.keep_workers()

    def _where_it_differs(self, loader: IndexedLoader, request: Request, loaded: Any, is_due: bool) -> str | None:
        expected, streams = value_digest(loaded), self._context.streams
        if loader.workers and expected != value_digest(loader.load_here(request)):
            return "in a worker and in its rank"
        if not is_due:
            return None
        drawn_to = streams.position()
        # With other draws in between, so that an augmentation which edits its sample leaves a trace.
        loader.load_here(request, "another time")
        if (expected, drawn_to) != (value_digest(loader.load_here(request)), streams.position()):
            return "when it was loaded again, or has cached a random one"
        return None

    def _among_ranks(self, loader: IndexedLoader, request: Request) -> str | None:
        if loader.loads > 1 or self._context.world.size == 1:
            return None
        own = value_digest(loader.load_here(request))
        by_rank = self._context.world.gather("a loader's first batch", own)
        return "on different ranks" if any(each != own for each in by_rank) else None

    def _refuse(self, before: Snapshot, where: str) -> NoReturn:
        cause = next(iter(before.changes()), None)
        line = (line_that_changes(before, cause) if cause else "") or self._context.own_code.here()
        raise ToolkitError(
            f"The data set gave different samples for one micro-batch {where}"
            + (f", and loading changes '{before.spell(cause)}'" if cause else "")
            + ". The result would depend on the numbers of ranks and workers. A sample must follow from its index "
            "and the global generators, which the run seeds, and loading it must change nothing."
            + ("" if cause else " To find a line that draws by chance, use toolkit verify --locate on this run.")
            + line
        )
