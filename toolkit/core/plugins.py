"""The points at which checks and replays plug into a run. The core trains to the same bits without any."""

from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from toolkit.record.metrics import Row

if TYPE_CHECKING:
    from toolkit.core.data.loader import Loader
    from toolkit.core.loop import Loop
    from toolkit.core.work import Work

# A hook may be a generator. `by_rank = yield value` gives it every rank's value, without a collective of its own.
Hook = Generator[Any, list[Any], None]


class Plugin:
    """Override the points that you need. Each is reached on every rank. Raise a `ToolkitError` to stop the run."""

    # If false, `step_ended`, `working` and `loading` are called only where `is_watched` holds, and in the last step.
    sees_every_call = True

    def set_up_ended(self) -> None:
        """As `run.steps` begins, before a checkpoint is restored. The loops that a resume skips count as set-up."""

    def loop_began(self, loop: "Loop") -> None:
        """After the restore, so `loop.step` is the checkpoint's."""

    def next_loop_began(self, loop: "Loop") -> None:
        """In place of both, for each later `run.steps` loop that this process trains in."""

    def step_began(self, step: int) -> None:
        """After the generators are seeded."""

    def loading(self, loader: "Loader", loaded: list[Any]) -> Hook | None:
        """Before `next(loader)`. After a `yield`, which exchanges nothing, `loaded` has this rank's micro-batches."""

    def working(self, work: "Work") -> Hook | None:
        """Around an update or a map. It may end after any `yield`.

        by_rank = yield mine  # the ranks line up; now `work.to_run` is known, and no item has run
        yield  # this rank's items run, and nothing is exchanged
        by_rank = yield mine  # all ranks have run theirs; `work.run_again` still works
        """

    def logged(self, given: dict[str, Any], values: Row) -> None:
        """By `run.log`, as the experiment gave them and as they are stored."""

    def broadcasting(self, step: int, call: str, text: str) -> str | None:
        """On rank 0, with the JSON that `run.broadcast` is to send. What this returns is sent in its place."""

    def step_ended(self, row: Row, left_early: bool) -> Hook | None:
        """Before the row is written. It may `yield` once."""

    def saving(self) -> None:
        """Before a checkpoint is captured."""

    def stopping(self) -> bool:
        """The run was asked to stop, and has saved. True lets it take further steps, of which it keeps nothing."""
        return False

    def loop_ended(self) -> None:
        """Also one that a resume skips. The other ranks may be elsewhere, if an exception has ended it."""

    def leaving_weights(self) -> None:
        """After a loop: before a module of it is replaced, and as the next loop begins."""

    def finished(self, result: object) -> None:
        """The experiment has returned, and its last checkpoint is on the disk."""

    def asked(self, name: str, frame: FrameType) -> None:
        """`frame` reads `run.rank` or `run.world_size`."""

    def named_data(self, path: Path) -> None:
        """By `run.record_data`, or by importing code that the record has no copy of."""


def is_watched(count: int) -> bool:
    """Whether the `count`th call in this process gets a closer look. Most slips show at once, so that becomes rare."""
    return count <= 24 or count % 100 == 0


def is_repeated(count: int) -> bool:
    """Whether some of its work may be done again and compared, even if no change was seen. It is watched too."""
    return count in (1, 16) or count % 500 == 0


class Hooks:
    """Those of one point that are under way."""

    def __init__(self, started: dict[int, Hook | None]) -> None:
        self._running = {number: each for number, each in started.items() if each is not None}
        # What they have yielded, for the next collective to take along.
        self.values: dict[int, Any] = {}
        self.resume(None)

    def resume(self, by_rank: Sequence[dict[int, Any]] | None) -> None:
        self.values = {}
        for number, hook in list(self._running.items()):
            try:
                values: Any = None if by_rank is None else [each.get(number) for each in by_rank]
                self.values[number] = hook.send(values)
            except StopIteration:
                del self._running[number]


class Plugins:
    def __init__(self) -> None:
        self._at: dict[str, dict[int, Plugin]] = {name: {} for name in vars(Plugin)}

    def add(self, plugins: Iterable[Plugin]) -> None:
        """All ranks add the same, in the same order. One that never yields may come last on some alone."""
        for plugin in plugins:
            for name, listening in self._at.items():
                if getattr(type(plugin), name, None) is not getattr(Plugin, name, None):
                    listening[len(listening)] = plugin

    def tell(self, point: str, *arguments: Any) -> list[Any]:
        return [getattr(each, point)(*arguments) for each in self._at[point].values()]

    def start(self, point: str, is_watched: bool, *arguments: Any) -> Hooks:
        listening = self._at[point].items()
        return Hooks(
            {key: getattr(each, point)(*arguments) for key, each in listening if is_watched or each.sees_every_call}
        )
