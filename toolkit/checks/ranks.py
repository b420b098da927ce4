"""The ranks must agree: on the weights, the data, their random numbers and all that they log."""

import os
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch

from toolkit.checks.clocks import Clocks
from toolkit.checks.collectives import guard_collectives
from toolkit.checks.repeats import differing_weights
from toolkit.core.checkpoint.state import RunState
from toolkit.core.context import Context
from toolkit.core.data.indexed import IndexedLoader
from toolkit.core.loop import Loop
from toolkit.core.own_code import quote
from toolkit.core.plugins import Hook, Plugin
from toolkit.core.tensors import value_digest
from toolkit.core.work import Work
from toolkit.errors import ToolkitError, abbreviate
from toolkit.protocol.events import Doubt
from toolkit.record.metrics import Row
from toolkit.record.timings import measures_the_machine
from toolkit.system.cpython import caller

_VARIABLES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "RANK", "LOCAL_RANK")


class RankCheck(Plugin):
    def __init__(self, context: Context, state: RunState, clocks: Clocks) -> None:
        self._context, self._state, self._clocks, self._own = context, state, clocks, context.own_code
        self._doubted: set[str] = set()
        # Whether there is a reason to compare what is logged, and the numbers that a loss has left on this rank.
        self._may_differ = False
        self._left_behind: set[float] = set()
        # Since the last comparison: each value that was logged, whether it can be a timing, and where.
        self._logged: dict[str, tuple[object, bool, str]] = {}
        if context.is_exact:
            self._watch_environment()
            guard_collectives(self._own, self, lambda: context.apart_in)

    def loop_began(self, loop: Loop) -> None:
        moment, loaders = "the start of run.steps", self._state.loaders
        data = [each.state_dict() for each in loaders if isinstance(each, IndexedLoader)]
        if any(other != data for other in self._context.world.gather(moment, data)):
            raise ToolkitError(
                "The ranks' data sets differ. Look for one that depends on run.rank or on the clock, or "
                "for a random draw that only rank 0 makes before it."
            )
        self._compare(moment, self._context.world.gather(moment, self._account(self._state.fingerprint())))

    def next_loop_began(self, loop: Loop) -> None:
        self.loop_began(loop)

    def working(self, work: Work) -> Hook:
        context, batch = self._context, getattr(work, "batch", None)
        if context.world.size == 1:
            return
        is_compared = work.is_watched and context.is_exact and isinstance(batch, list)
        digest = value_digest([len(batch), batch[0], batch[-1]]) if is_compared and batch else None
        positions, digests = zip(*(yield context.streams.position(), digest), strict=True)
        # No harm is done while the other ranks have drawn nothing in this step.
        strays = set(positions) - {positions[0]}
        if strays and context.step and strays != {context.streams.position_after_seeding("step", context.step)}:
            raise ToolkitError(
                f"The ranks drew different random numbers in step {context.step}, before {work.call}, so the result "
                "would depend on their number. Make the same draws on all ranks, or give rank 0's own a generator."
            )
        if any(each != digest for each in digests):
            raise ToolkitError(
                "The ranks gave learner.update different lists of micro-batches, so the result would depend on their "
                f"number. Give every rank the whole list, and the run shares it out.{self._own.here()}"
            )

    def step_ended(self, row: Row, left_early: bool) -> Hook:
        self._compare(f"the end of step {row['step']}", (yield self._account(row.get("fingerprint"))))

    def finished(self, result: object) -> None:
        parts = result if isinstance(result, dict) else {"": result}
        returned = {f"result.{name}".rstrip("."): each for name, each in parts.items()}
        self.logged(returned, returned)
        self._compare(
            "the evaluation's end", self._context.world.gather("the evaluation's end", (None, self._to_compare()))
        )

    def asked(self, name: str, frame: FrameType) -> None:
        if self._context.is_exact:
            self.note_rank() if name == "rank" else self.note_count(frame)

    def _account(self, fingerprint: str | None) -> tuple[str | None, dict[str, object]]:
        _refuse_changed_switches(self._context)
        return fingerprint, self._to_compare()

    def _compare(self, moment: str, by_rank: list[tuple[str | None, dict[str, object]]]) -> None:
        logged, self._logged = self._logged, {}
        if len({fingerprint for fingerprint, _ in by_rank}) > 1:
            names = differing_weights(self._context)
            raise ToolkitError(
                f"The ranks' weights differ at {moment}{f' ({abbreviate(names, 3)})' if names else ''}. Look for "
                "weights that depend on run.rank, that only rank 0 sets, or that a forward pass changes."
            )
        for name, value in () if self._context.keys.per_rank else by_rank[0][1].items():
            if name in logged and any(values.get(name, value) != value for _, values in by_rank):
                raise ToolkitError(
                    f"The ranks logged different values of '{name}', and the record would hold only rank 0's share. "
                    "Log what learner.update and run.map return: they share out the work, and give every rank all "
                    f"results.{logged[name][2]}"
                )

    def _to_compare(self) -> dict[str, object]:
        return {name: value for name, (value, may_be_a_timing, _) in self._logged.items() if not may_be_a_timing}

    def _watch_environment(self) -> None:
        numbers = self

        class Environment(type(os.environ)):  # type: ignore[misc]
            # Where `dict(os.environ)` is making a copy, which is no question.
            _copier: object = None

            def keys(self) -> Any:
                self._copier = _position_of(caller())
                return super().keys()

            def __getitem__(self, key: str) -> Any:
                if key in _VARIABLES and _position_of(caller()) != self._copier:
                    numbers._note_variable(key, caller())
                return super().__getitem__(key)

        os.environ.__class__ = Environment

    def note_count(self, frame: FrameType) -> None:
        """`frame` asks for the number of ranks. One run cannot see what comes of that."""
        if self._own.has_namespace(frame.f_globals):
            self.doubt(f"The experiment reads the number of ranks.{quote(frame.f_code.co_filename, frame.f_lineno)}")

    def doubt(self, text: str) -> None:
        if text not in self._doubted:
            self._doubted.add(text)
            self._context.events.send(Doubt(text))

    def note_rank(self) -> None:
        """It may be sharing out work by itself, and logging rank 0's share."""
        self._may_differ = True

    def note_left_behind(self, values: Iterable[Any]) -> None:
        """By a loss or a mapped function that read no clock, on this rank's items."""
        self._may_differ = True
        self._left_behind = {each for each in values if isinstance(each, int | float)} or self._left_behind

    def logged(self, given: dict[str, Any], values: Row) -> None:
        for name, value in values.items() if self._may_differ else ():
            if isinstance(value, int | float) and not measures_the_machine(name):
                is_plain = isinstance(given[name], int | float) and value not in self._left_behind
                self._logged[name] = value, is_plain and self._clocks.were_read, self._own.here()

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


def _refuse_changed_switches(context: Context) -> None:
    switches = context.keys.determinism
    for setting, override in _switches_turned_back(switches.kernels, switches.tf32, switches.cudnn_benchmark).items():
        raise ToolkitError(
            f"The experiment set {setting}, which would void the run's guarantee. Remove that, or choose "
            f"speed openly with {override}."
        )
    if torch.get_num_threads() != context.keys.threads:
        raise ToolkitError(
            f"The experiment set torch's thread count to {torch.get_num_threads()}, but results depend on it. "
            f"Remove that, and set threads={torch.get_num_threads()} in the config."
        )


def _switches_turned_back(kernels: bool, tf32: bool, cudnn_benchmark: bool) -> dict[str, str]:
    """What has been set to be less deterministic than the arguments say, each with the override that allows it."""
    precisions = (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision)  # type: ignore[attr-defined]
    is_strict = (
        torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
    )
    turned = {}
    if kernels and not is_strict:
        turned["torch.use_deterministic_algorithms to False or warn_only"] = "determinism.kernels=false"
    if kernels and torch.autograd.is_multithreading_enabled():
        turned["torch.autograd.set_multithreading_enabled(True)"] = "determinism.kernels=false"
    if not cudnn_benchmark and torch.backends.cudnn.benchmark:
        turned["torch.backends.cudnn.benchmark = True"] = "determinism.cudnn_benchmark=true"
    if not tf32 and "tf32" in precisions:
        turned["TF32 on"] = "determinism.tf32=true"
    return turned
