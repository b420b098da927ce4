"""Declare a private interface, with the feature that needs it and a probe that `toolkit doctor` runs.

    @interface("torch", "Tensor._base", "backend=fsdp")
    def _bases() -> bool:  # the probe
        return base_of((whole := torch.ones(2))[:1]) is whole

    @_bases.required
    def base_of(tensor): ...

If a run can do without the interface, its declaration says how in `otherwise`. Its function then catches `CHANGED`,
calls `do_without`, and goes the public way.
"""

import logging
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from typing import Any, ParamSpec, TypeVar

from toolkit.errors import ToolkitError

PYTHON, LINUX = "Python", "Linux"
# What a call raises once its name is gone, or takes other arguments.
CHANGED = (AttributeError, ImportError, TypeError)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass
class Interface:
    library: str
    name: str
    feature: str
    # What a run does without it. If empty, the feature is refused.
    otherwise: str
    probe: Callable[[], bool]
    _failure: str | None = None

    def fault(self) -> str | None:
        """Runs the probe, and says what went wrong, if anything."""
        try:
            passed = self.probe()
        except Exception as error:
            return self._failure or _reason(error)
        return self._failure or (None if passed else "it behaves differently")

    @cached_property
    def works(self) -> bool:
        """For an interface that could change without an error. Its probe must be quick, and leave no trace."""
        if fault := self.fault():
            self.do_without(fault)
        return not fault

    def require(self) -> None:
        """As `works`, for one that the feature cannot do without."""
        if fault := self.fault():
            raise self.refusal(fault)

    def required(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @wraps(function)
        def explained(*arguments: Any, **options: Any) -> _Result:
            try:
                return function(*arguments, **options)
            except CHANGED as error:
                raise self.refusal(error) from error

        return explained

    def refusal(self, cause: Exception | str) -> ToolkitError:
        self._failure = _reason(cause)
        return ToolkitError(self.describe(self._failure))

    def do_without(self, cause: Exception | str) -> None:
        if self._failure is None:
            self._failure = _reason(cause)
            logging.getLogger("toolkit").warning(self.describe(self._failure))

    def describe(self, fault: str) -> str:
        remedy = (
            "Use a recent kernel, and in a container allow the call"
            if self.library == LINUX
            else f"Upgrade toolkit, or go back to a version of {self.library} with which `toolkit doctor` passes"
        )
        return (
            f"toolkit uses {self.name} for {self.feature}, and in {self.library} {_version(self.library)} that does "
            f"not work ({fault}). {f'{self.otherwise} ' if self.otherwise else ''}{remedy}."
        )


def interface(library: str, name: str, feature: str, otherwise: str = "") -> Callable[[Callable[[], bool]], Interface]:
    """Decorates the probe, which uses the interface and returns whether the result is right."""
    return partial(Interface, library, name, feature, otherwise)


def _reason(cause: Exception | str) -> str:
    return str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__


def _version(library: str) -> str:
    from importlib.metadata import version  # slow to import

    return {PYTHON: sys.version.split()[0], LINUX: os.uname().release}.get(library) or version(library)
