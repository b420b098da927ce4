"""Notice when the experiment reads a clock or a gauge of memory. Its plain numbers may then be measurements."""

import datetime
import sys
from collections.abc import Callable
from functools import cache, update_wrapper
from importlib import import_module
from typing import Any

import torch

from toolkit.core.own_code import OwnCode
from toolkit.core.variables.data_types import is_harmless_module
from toolkit.record.timings import DATETIME_CLOCKS, GAUGES
from toolkit.system.cpython import caller, set_on_native_type


class Clocks:
    """Make it before the experiment is imported. A library's readings count once the loop has begun."""

    def __init__(self, own: OwnCode, is_in_loop: Callable[[], bool], is_synthetic: bool) -> None:
        self._own, self._is_in_loop, self._is_synthetic = own, is_in_loop, is_synthetic
        self.count = 0
        for path, names in GAUGES.items():
            module = import_module(path)
            for name in names:
                setattr(module, name, _Noted(getattr(module, name), self._note))
        for name in DATETIME_CLOCKS:
            set_on_native_type(datetime.datetime, name, _NotedMethod(vars(datetime.datetime)[name], self._note))
        torch.cuda.Event.elapsed_time = _NotedMethod(torch.cuda.Event.elapsed_time, self._note)  # type: ignore[assignment]

    @property
    def were_read(self) -> bool:
        return self.readings() > 0

    def readings(self) -> int:
        """A count that grows. A replay's synthetic clock cannot be watched, so it counts as being read all the time."""
        self.count += self._is_synthetic
        return self.count

    def _note(self, caller: dict[str, Any]) -> None:
        if self._own.has_namespace(caller) or (_may_keep_timings(caller.get("__name__")) and self._is_in_loop()):
            self.count += 1


class _Noted:
    """No function, since a class that keeps a clock as an attribute would bind one."""

    def __init__(self, read: Any, note: Callable[[dict[str, Any]], None]) -> None:
        self._read, self._note = read, note
        update_wrapper(self, read, updated=())

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self._note(caller().f_globals)
        return self._read(*arguments, **options)

    def __reduce__(self) -> str:
        return str(self._read.__name__)


class _NotedMethod:
    def __init__(self, method: Any, note: Callable[[dict[str, Any]], None]) -> None:
        self._method, self._note = method, note

    def __get__(self, instance: Any, owner: type) -> Any:
        self._note(caller().f_globals)
        return self._method.__get__(instance, owner)


@cache
def _may_keep_timings(module: object) -> bool:
    """As gymnasium's wrappers do. Python, torch and the harmless packages read clocks only for themselves."""
    package = str(module).partition(".")[0]
    return not (
        package in sys.stdlib_module_names or package in ("toolkit", "torch") or is_harmless_module(str(module))
    )
