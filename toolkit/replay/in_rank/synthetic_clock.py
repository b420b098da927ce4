"""A clock that moves by one tick at each reading, with which a replay tells timings from results.

Only the experiment's own code gets it, through its imports: libraries wait and time out by the real one.
"""

import builtins
import datetime
import threading
import time
import timeit
from collections.abc import Callable
from types import ModuleType
from typing import Any

from toolkit.protocol.job import Job
from toolkit.record.timings import CLOCKS, DATES_FROM_SECONDS, NANOSECOND_CLOCKS
from toolkit.replay.in_rank.tracing import own_path

# Far longer than most real intervals, and a binary fraction, so that differences are exact from any origin.
_TICK = 16.25


def show_synthetic_clock(job: Job, origin: float) -> None:
    # Each thread counts its own readings, since their order among threads is left to chance.
    readings, usual_import = threading.local(), builtins.__import__

    def read(*_: Any) -> float:
        readings.count = getattr(readings, "count", 0) + 1
        return float(origin + _TICK * readings.count)

    stand_ins = _stand_ins(read)

    def importing(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if name in stand_ins and not level and own_path(job, str((globals or {}).get("__file__"))):
            return stand_ins[name]
        return usual_import(name, globals, locals, fromlist, level)

    builtins.__import__ = importing


def _stand_ins(read: Callable[..., float]) -> dict[str, ModuleType]:
    def read_ns(*_: Any) -> int:
        return round(read() * 1000) * 10**6

    class SyntheticDatetime(datetime.datetime):
        @classmethod
        def now(cls, tz: Any = None) -> Any:
            return datetime.datetime.fromtimestamp(read(), tz)

        @classmethod
        def utcnow(cls) -> Any:
            return cls.now(datetime.UTC).replace(tzinfo=None)

        today = now

    def of_now(convert: Callable[[float], Any]) -> Callable[..., Any]:
        return lambda seconds=None: convert(read() if seconds is None else seconds)

    for_time: dict[str, Any] = dict.fromkeys(CLOCKS, read) | dict.fromkeys(NANOSECOND_CLOCKS, read_ns)
    for_time |= {name: of_now(getattr(time, name)) for name in DATES_FROM_SECONDS}
    for_time["strftime"] = lambda form, moment=None: time.strftime(form, moment or time.localtime(read()))
    for_time["asctime"] = lambda moment=None: time.asctime(moment or time.localtime(read()))
    return {
        "time": _copy(time, for_time),
        "timeit": _copy(timeit, {"default_timer": read}),
        "datetime": _copy(datetime, {"datetime": SyntheticDatetime}),
    }


def _copy(module: ModuleType, replaced: dict[str, Any]) -> ModuleType:
    copy = ModuleType(module.__name__)
    vars(copy).update(vars(module) | replaced)
    return copy
