"""`run.keep`: values that the weights depend on, such as a tokenizer, and that therefore go wherever the weights go."""

import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from toolkit.config.secrets.hiding import reveal
from toolkit.core.context import Context
from toolkit.errors import ToolkitError
from toolkit.record.checkpoints import KEPT_VALUES


class KeptValues:
    def __init__(self, context: Context) -> None:
        self._context = context
        # Rank 0's. As JSON, so that the experiment cannot change what later checkpoints get.
        self.texts: dict[str, str] = {}
        # For each name, how many loops had begun when it was first asked for.
        self._loops: dict[str, int] = {}

    def keep(self, name: str, make: Callable[[], Any], inherit: bool) -> Any:
        context, text = self._context, None
        if not isinstance(name, str) or not callable(make):
            raise ToolkitError('run.keep takes a name and a function, as in run.keep("words", lambda: sorted(words)).')
        if self._loops.setdefault(name, context.loops_begun) != context.loops_begun:
            raise ToolkitError(f"run.keep has kept '{name}' for an earlier loop. Give each loop's value its own name.")
        with context.apart("run.keep"), context.events.patient():
            if context.world.rank == 0:
                if name not in self.texts:
                    context.streams.seed("keep", name)
                    self.texts[name] = self._find_or_make(name, make, inherit)
                text = self.texts[name]
            return json.loads(context.world.gather("run.keep", text)[0] or "")

    def _find_or_make(self, name: str, make: Callable[[], Any], inherit: bool) -> str:
        job = self._context.job
        if name not in self._stored or not (job.checkpoint or inherit):
            return as_json(f"run.keep cannot store '{name}'", make())
        if job.branches or not job.checkpoint:
            self._context.notify(f"'{name}' comes with the parent's weights, and is not made anew.")
        return reveal(self._stored[name].encode()).decode()

    @cached_property
    def _stored(self) -> dict[str, str]:
        """Those of the checkpoint that this start takes its weights from."""
        checkpoint = self._context.job.checkpoint or self._context.job.initial_weights
        path = Path(checkpoint or "", f"{KEPT_VALUES}.json")
        return dict(json.loads(path.read_bytes())) if checkpoint and path.exists() else {}


def as_json(refusal: str, value: Any, default: Callable[[Any], Any] | None = None) -> str:
    try:
        return json.dumps(value, default=default)
    except (TypeError, ValueError) as error:
        raise ToolkitError(f"{refusal}: {error}. Return text, numbers, and lists or dicts of these.") from None
