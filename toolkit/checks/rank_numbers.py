"""What an experiment does with its rank and the number of ranks. Neither may reach the result."""

import os
import sys
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

from toolkit.checks.clocks import Clocks
from toolkit.core.own_code import OwnCode, quote
from toolkit.errors import ToolkitError
from toolkit.protocol.events import Doubt, Events
from toolkit.record.timings import measures_the_machine

_VARIABLES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "RANK", "LOCAL_RANK")


class RankNumbers:
    def __init__(self, own: OwnCode, clocks: Clocks, events: Events) -> None:
        self._own, self._clocks, self._events = own, clocks, events
        self._doubted: set[str] = set()
        self._may_differ = False
        self._left_behind: set[float] = set()
        # Since the last comparison: each value that was logged, whether it can be a timing, and where.
        self._logged: dict[str, tuple[object, bool, str]] = {}
        self._compared = self._logged

    def watch_environment(self) -> None:
        numbers = self

        class Environment(type(os.environ)):  # type: ignore[misc]
            # Where `dict(os.environ)` is making a copy, which is no question.
            _copier: object = None

            def keys(self) -> Any:
                self._copier = _position_of(sys._getframe(1))
                return super().keys()

            def __getitem__(self, key: str) -> Any:
                if key in _VARIABLES and _position_of(sys._getframe(1)) != self._copier:
                    numbers._note_variable(key, sys._getframe(1))
                return super().__getitem__(key)

        os.environ.__class__ = Environment

    def note_count(self, frame: FrameType) -> None:
        """`frame` asks for the number of ranks. One run cannot see what comes of that."""
        if self._own.has_namespace(frame.f_globals):
            self.doubt(f"The experiment reads the number of ranks.{quote(frame.f_code.co_filename, frame.f_lineno)}")

    def doubt(self, text: str) -> None:
        if text not in self._doubted:
            self._doubted.add(text)
            self._events.send(Doubt(text))

    def note_rank(self) -> None:
        """It may be sharing out work by itself, and logging rank 0's share."""
        self._may_differ = True

    def note_left_behind(self, values: Iterable[Any]) -> None:
        """By a loss or a mapped function that read no clock, on this rank's items."""
        self._may_differ = True
        self._left_behind = {each for each in values if isinstance(each, int | float)} or self._left_behind

    def note_logged(self, given: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        for name, value in values.items() if self._may_differ else ():
            if isinstance(value, int | float) and not measures_the_machine(name):
                is_plain = isinstance(given[name], int | float) and value not in self._left_behind
                self._logged[name] = value, is_plain and self._clocks.were_read, self._own.here()

    def take_logged(self) -> dict[str, object]:
        """Those that must be equal on all ranks."""
        self._compared, self._logged = self._logged, {}
        return {name: value for name, (value, may_be_a_timing, _) in self._compared.items() if not may_be_a_timing}

    def refuse_unequal(self, by_rank: list[dict[str, object]]) -> None:
        for name, value in by_rank[0].items():
            if name in self._compared and any(each.get(name, value) != value for each in by_rank):
                raise ToolkitError(
                    f"The ranks logged different values of '{name}', and the record would hold only rank 0's share. "
                    "Log what learner.update and run.map return: they share out the work, and give every rank all "
                    f"results.{self._compared[name][2]}"
                )

    def _note_variable(self, name: str, frame: FrameType) -> None:
        while (
            frame.f_back and frame.f_code.co_name in ("get", "getenv") and not self._own.has_namespace(frame.f_globals)
        ):
            frame = frame.f_back
        if name.endswith("SIZE"):
            self.note_count(frame)
        elif self._own.has_namespace(frame.f_globals):
            self.note_rank()


def _position_of(frame: FrameType) -> object:
    return frame.f_code, frame.f_lasti
