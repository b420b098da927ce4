"""The one list of timings: which functions read a clock or a gauge, and which logged names measure the machine."""

import re
from functools import cache

# Functions of `time` that give seconds. Each has a twin for nanoseconds.
CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
NANOSECOND_CLOCKS = tuple(f"{name}_ns" for name in CLOCKS)
# Functions of `time` that read the clock unless they are given a moment: as seconds, and as a struct_time.
DATES_FROM_SECONDS = ("localtime", "gmtime", "ctime")
DATES_AS_TEXT = ("strftime", "asctime")
# Methods of `datetime.datetime` that read the clock themselves. `today` asks `time.time`.
DATETIME_CLOCKS = ("now", "utcnow")
CLOCK_READERS = frozenset((*CLOCKS, *NANOSECOND_CLOCKS, *DATES_FROM_SECONDS, *DATES_AS_TEXT, *DATETIME_CLOCKS, "today"))
# By module, the functions that give a plain number which depends on the machine.
GAUGES = {
    "time": (*CLOCKS, *NANOSECOND_CLOCKS),
    "timeit": ("default_timer",),
    "resource": ("getrusage",),
    "torch.cuda": (
        "memory_allocated",
        "max_memory_allocated",
        "memory_reserved",
        "max_memory_reserved",
        "memory_stats",
    ),
}

_MEASURE = (
    r"time|times|timing|timestamp|elapsed|duration|runtime|walltime|wallclock|eta|throughput|fps|sps"
    r"|sec|secs|second|seconds|ms|millis|milliseconds|minutes|hours|per s|it s"
    r"|memory|mem|rss|vram|world size|nproc|num ranks|workers|hostname|pid"
)
# What may stand beside a measure. Any other word, as in `time_error` or `survival_time`, may make it a result.
_QUALIFIER = (
    r"per|s|in|num|total|mean|avg|max|peak|wall|clock|remaining|used|allocated|reserved|[kmg]i?b|bytes"
    r"|(?:step|iter|iteration|it|epoch|sample|token|image|ray|frame|example|update)s?|batch|batches"
    r"|train|training|val|eval|test|data|load|loading|forward|backward|optimizer|gpu|cpu|cuda|perf|sys|system|result"
)
_MACHINE = re.compile(rf"(?:(?:{_QUALIFIER}) )*(?:{_MEASURE})(?: (?:{_MEASURE}|{_QUALIFIER}))*")


@cache
def measures_the_machine(name: str) -> bool:
    return _MACHINE.fullmatch(" ".join(re.findall(r"[^\W\d_]+", name.lower()))) is not None
