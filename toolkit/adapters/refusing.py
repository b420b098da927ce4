"""What an adapter cannot honour is refused by name, and all of it in one message."""

from collections.abc import Callable, Container
from types import FunctionType
from typing import Any

from omegaconf import OmegaConf

from toolkit import Run, ToolkitError


def refuse(adapter: str, objections: list[str]) -> None:
    if objections:
        raise ToolkitError("\n  ".join([f"{adapter} cannot honour this:", *objections]))


def overridden(thing: Any, base: type, is_known: Callable[[type], bool] = lambda _: False) -> set[str]:
    """The methods of `base` that `thing` or one of its classes replaces. A class that `is_known` does not count."""
    own = [vars(kind) for kind in type(thing).__mro__ if kind not in base.__mro__ and not is_known(kind)]
    names = {name for each in (*own, vars(thing)) for name in each if not name.startswith("__")}
    return {name for name in names if isinstance(getattr(base, name, None), FunctionType)}


def unknown_hooks(thing: Any, hooks: set[str], allowed: Container[str]) -> list[str]:
    return [
        f"{type(thing).__name__}.{name} would never be called. Remove it."
        for name in sorted(hooks)
        if name not in allowed
    ]


def unless_configured(run: Run, wish: str, wanted: dict[str, str]) -> list[str]:
    """For what the run's config decides, since its record and its commands go by that."""
    if all(OmegaConf.select(run.config, key) == value for key, value in wanted.items()):
        return []
    return [f"{wish} needs {' '.join(f'{key}={value}' for key, value in wanted.items())} in the run's config."]


def unless_best_by(run: Run, wish: str, metric: str, mode: str) -> list[str]:
    """A replay saves only what it needs, so it may have other keys than the run."""
    wanted = {"checkpoint.best_metric": metric, "checkpoint.best_mode": mode}
    return [] if run.repeating else unless_configured(run, wish, wanted)
