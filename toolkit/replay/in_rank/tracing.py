"""For `verify --locate`: write down each operation's output, and each reading of a clock or of entropy."""

import json
import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from toolkit.core.own_code import is_toolkits
from toolkit.core.tensors import tensor_digest, tensors_in
from toolkit.protocol.job import Job
from toolkit.record.provenance.libraries import is_installed
from toolkit.record.timings import CLOCK_READERS
from toolkit.replay.trace import trace_path
from toolkit.system.pytorch import running_backward_node, watching_operations


def own_path(job: Job, filename: str) -> str | None:
    """The path in the project of a file of the experiment's own code; None for a library's."""
    path, roots = Path(filename), sorted(map(Path, [*job.source_copies, *job.source_copies.values()]), reverse=True)
    root = next(filter(path.is_relative_to, roots), None)
    if root is None or is_installed(filename, str(root)):
        return None
    return str(path.relative_to(root))


class Tracer:
    def __init__(self, job: Job, rank: int) -> None:
        self.phase: str | None = None
        self._file = trace_path(Path(job.log_dir), rank).open("w", buffering=1)
        self._own_path = cache(partial(own_path, job))
        self._reported: set[str] = set()

    @contextmanager
    def installed(self) -> Iterator[None]:
        # Otherwise whatever was in a new tensor's memory would count as a difference.
        torch.utils.deterministic.fill_uninitialized_memory = True  # type: ignore[attr-defined]
        os.register_at_fork(after_in_child=partial(self.switch, None))  # a child's lines would land among ours
        with watching_operations(self._note_operation):
            self.switch("the set-up")
            yield

    def switch(self, phase: str | None) -> None:
        """None pauses the trace."""
        self.phase = phase
        sys.setprofile(self._watch_call if phase else None)

    def _note_operation(self, func: Any, args: Any, result: Any, caller: FrameType) -> None:
        # A collective's output is not there yet when it returns, nor that of `set_` when deepcopy gives it new memory.
        is_unwritten = "empty" in func.__name__ or func.__name__.startswith("set_.")
        if self.phase and func.namespace == "aten" and not is_unwritten:
            outputs = tensors_in(args[0] if result is None and args else result)
            digests = [tensor_digest(each) for each in outputs if each.layout == torch.strided and not each.is_meta]
            node = running_backward_node()
            shared = is_toolkits(caller.f_globals.get("__name__"))
            name = f"{func} (the backward pass of {node})" if node else str(func)
            self._write(self._own_frame(caller), operation=name, outputs=digests, phase=self.phase, shared=shared)

    def _watch_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call":
            return
        name = function.__name__
        if frame.f_back and frame.f_code.co_name == "__call__" and is_toolkits(frame.f_globals.get("__name__")):
            frame = frame.f_back  # the checks wrap the clocks
        if name == "urandom":
            suspect, own = "makes a generator or draws without a seed", self._own_frame(frame)
        elif name in CLOCK_READERS and self._own_path(frame.f_code.co_filename):
            suspect, own = "reads the clock", frame
        else:
            return
        if own and (place := f"{own.f_code.co_filename}:{own.f_lineno}") not in self._reported:
            self._reported.add(place)
            self._write(own, suspect=suspect)

    def _own_frame(self, frame: FrameType | None) -> FrameType | None:
        """The innermost frame of the experiment's own code. What a library does while it is imported has none."""
        while frame and not self._own_path(frame.f_code.co_filename):
            frame = None if "importlib" in frame.f_code.co_filename else frame.f_back
        return frame

    def _write(self, frame: FrameType | None, **entry: Any) -> None:
        place, code = "outside the experiment's code", ""
        if frame:
            place = f"{self._own_path(frame.f_code.co_filename)}:{frame.f_lineno}"
            code = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        self._file.write(json.dumps({**entry, "place": place, "code": code}) + "\n")
