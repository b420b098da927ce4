"""Two short lists: the native values that a checkpoint can rebuild, and the objects that it leaves out."""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import nn

from toolkit.core.own_code import is_toolkits

Function = TypeVar("Function", bound=Callable[..., Any])

# For each package, its classes that are only data, and the functions that their pickling names to rebuild them.
# A checkpoint calls nothing else. A class of that package counts if one of its bases is listed.
_DATA = {
    "_io": "BytesIO|StringIO",
    "array": "array|_array_reconstructor",
    "builtins": "bytearray|complex|range|slice",
    "datetime": "date|time|timedelta|timezone",
    "dateutil": "tzinfo",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "numpy": r"dtype|Generator|BitGenerator|RandomState|SeedSequence|__\w+_ctor|__pyx_unpickle_\w+",
    "pandas": (
        "NDFrame|Index|ExtensionArray|ExtensionDtype|BaseBlockManager|Block|BlockPlacement|BaseOffset|Timestamp"
        r"|Timedelta|Period|Interval|NaTType|NAType|_new_\w*Index|\w*unpickle\w*"
    ),
    "pathlib": "PurePath",
    "PIL": "Image",
    "pyarrow": r"Array|ChunkedArray|Table|Schema|Field|DataType|Buffer|_re(store|construct)_\w+|py_buffer"
    "|type_for_alias|chunked_array|schema|field|list_|large_list|struct|timestamp|dictionary",
    "pytz": "tzinfo|_p|_UTC|FixedOffset",
    "random": "Random",
    "re": "Pattern|_compile",
    "torch": "device|Size|Generator",
    "uuid": "UUID",
    "zoneinfo": "ZoneInfo",
}
# No result depends on the objects of these packages: displays, logs and trackers, handles, and the run's own parts.
_HARMLESS = (
    *("tqdm", "rich", "IPython", "ipywidgets", "matplotlib", "logging", "loguru", "structlog", "absl.logging"),
    *("wandb", "mlflow", "comet_ml", "neptune", "clearml", "aim", "tensorboard", "tensorboardX"),
    *("torch.utils.tensorboard", "torch.profiler", "torch.autograd.profiler", "cProfile", "psutil"),
    *("_io", "io", "gzip", "_csv", "csv", "tempfile", "contextlib", "weakref", "_weakrefset"),
    *("_thread", "threading", "multiprocessing", "concurrent", "asyncio", "subprocess"),
    *("socket", "ssl", "requests", "urllib3", "httpx", "botocore", "fsspec"),
    *("torch._dynamo", "torch._inductor", "torch.distributed", "torch.cuda.streams", "torch.utils.hooks"),
    "deepspeed",
)
# These hold state, although their packages are harmless.
_STATEFUL = ("multiprocessing.sharedctypes.", "weakref.WeakKeyDictionary", "_csv.reader", "csv.DictReader")


def cache(function: Function) -> Function:
    """For functions of a class, which mypy takes for unhashable."""
    return cast(Function, functools.cache(function))


@cache
def is_data_type(kind: type) -> bool:
    names = _DATA.get(_module_of(kind).partition(".")[0])
    return names is not None and any(re.fullmatch(names, base.__name__) for base in kind.__mro__)


def rebuilds_data(function: Any) -> bool:
    if isinstance(function, type):
        return is_data_type(function)
    names = _DATA.get(_module_of(function).partition(".")[0])
    return names is not None and re.fullmatch(names, getattr(function, "__name__", "")) is not None


def holds_data_types(module: str) -> bool:
    return module.partition(".")[0] in _DATA


@cache
def is_harmless_module(module: str) -> bool:
    return is_toolkits(module) or f"{module}.".startswith(tuple(f"{each}." for each in _HARMLESS))


@cache
def is_harmless_type(kind: type) -> bool:
    """An error is only ever reported. A compiled model is a model."""
    is_a_model = issubclass(kind, nn.Module) and not _module_of(kind).startswith(("deepspeed", "toolkit"))
    if is_data_type(kind) or is_a_model or f"{_module_of(kind)}.{kind.__name__}".startswith(_STATEFUL):
        return False
    return issubclass(kind, BaseException) or is_harmless_module(_module_of(kind))


def _module_of(thing: Any) -> str:
    module = getattr(thing, "__module__", None)
    return module if isinstance(module, str) else ""
