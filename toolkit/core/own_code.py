"""Tell the experiment's own code from the libraries that it uses."""

import linecache
import os
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import FrameType, ModuleType, TracebackType
from typing import Any

from toolkit.config.keys import split_entry
from toolkit.protocol.job import RANK_MODULE
from toolkit.record.provenance.libraries import is_users
from toolkit.system.cpython import caller

# The built-in experiments count as the user's code, and the adapters as a library's, whose objects a run saves.
_EXPERIMENTS = "toolkit.experiments"
_ON_PUBLIC_NAMES = (_EXPERIMENTS, "toolkit.adapters", "toolkit.lightning", "toolkit.transformers")


class OwnCode:
    def __init__(self, entry: str) -> None:
        # The entry's package is the user's even where it is installed.
        self._package = split_entry(entry)[1].partition(".")[0]
        self._project = os.getcwd()  # noqa: PTH109 (a rank starts in the project)

    def has_namespace(self, names: Mapping[str, Any]) -> bool:
        """`names` are a module's globals."""
        name, file = names.get("__name__"), names.get("__file__")
        return isinstance(name, str) and isinstance(file, str) and _is_own(name, file, self._package, self._project)

    def has_definition(self, thing: Any) -> bool:
        """That of a class, a function, or an object's class."""
        return self.has_namespace(getattr(sys.modules.get(getattr(thing, "__module__", "")), "__dict__", {}))

    def modules(self) -> dict[str, ModuleType]:
        loaded = [(name, each) for name, each in sys.modules.copy().items() if type(each) is ModuleType]
        return {name: module for name, module in loaded if self.has_namespace(vars(module))}

    def frames(self) -> list[FrameType]:
        """The experiment's functions that are running, from the innermost."""
        found = []
        frame: FrameType | None = caller()
        while frame and frame.f_globals.get("__name__") != RANK_MODULE:
            if self.has_namespace(frame.f_globals):
                found.append(frame)
            frame = frame.f_back
        return found

    def here(self) -> str:
        """The line that the experiment is running, to end a message with."""
        return "".join(quote(frame.f_code.co_filename, frame.f_lineno) for frame in self.frames()[:1])


def is_toolkits(module: object) -> bool:
    """Whether this names one of toolkit's own modules. Those on its public names are treated as anyone else's."""
    return isinstance(module, str) and module.startswith("toolkit.") and not module.startswith(_ON_PUBLIC_NAMES)


def from_the_experiment(frames: TracebackType | None) -> TracebackType | None:
    """The frames that led to the experiment are of no use to its author."""
    while frames and frames.tb_next:
        module = frames.tb_frame.f_globals.get("__name__", "")
        if not (is_toolkits(module) or module.startswith(("importlib", "contextlib"))):
            break
        frames = frames.tb_next
    return frames


def quote(file: str, line: int) -> str:
    return f"\n  {Path(file).name}:{line}: {linecache.getline(file, line).strip()}"


@cache
def _is_own(name: str, file: str, package: str, project: str) -> bool:
    top = name.partition(".")[0]
    if top == "toolkit":
        return name.startswith(_EXPERIMENTS)
    # What torch.compile writes lies in a temporary folder, under a name of torch's.
    return top == package or (top != "torch" and is_users(file, project))
