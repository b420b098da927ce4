"""The table of portable kernels, and the way around them.

A kernel is plain torch code, which is portable because each operation that it calls is. The few that need torch's own
kernels, where those are known to be exact, are marked `@natively`.
"""

import threading
import traceback
from collections.abc import Callable
from enum import Enum, auto
from functools import wraps
from typing import Any, NamedTuple, NoReturn, ParamSpec, TypeVar

from toolkit.arithmetic.kernels.refusals import users_line
from toolkit.errors import ToolkitError
from toolkit.record.provenance.libraries import is_users
from toolkit.system.cpython import caller

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Takes(Enum):
    # float32 and float64. Calls on whole numbers go to torch's kernel, which is exact.
    FLOATS = auto()
    # Also 16-bit floats, which it gets as float32.
    HALVES = auto()
    # Also whole numbers, which it gets in the default dtype.
    NUMBERS = auto()
    # Whatever comes.
    ANYTHING = auto()
    # It makes a tensor from plain numbers, and gets the output first, for its dtype and device.
    OUTPUT = auto()
    # It stands above autograd, which follows its calls. For what torch itself puts together in one way for each device.
    GRAPH = auto()


class Kernel(NamedTuple):
    # As a stand-in. It may return NotImplemented where torch's own kernel is portable.
    function: Callable[..., Any]
    takes: Takes


# By a name such as `normal.Tensor_float`, `max.default`, `normal_` or `add`. The last also serves `add_` and every
# overload of both.
KERNELS: dict[str, Kernel] = {}


def kernel(names: str, takes: Takes = Takes.FLOATS) -> Callable[[_Function], _Function]:
    def enter(function: _Function) -> _Function:
        KERNELS.update(dict.fromkeys(names.split(), Kernel(function, takes)))
        return function

    return enter


class _Thread(threading.local):
    is_native = False


this_thread = _Thread()


def natively(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Within `function`, every operation is torch's own."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> _Result:
        before, this_thread.is_native = this_thread.is_native, True
        try:
            return function(*args, **kwargs)
        finally:
            this_thread.is_native = before

    return call


def refuse(what: str, remedy: str = "Use another operation") -> NoReturn:
    place = users_line(list(traceback.walk_stack(caller(0)))[::-1], is_users)
    raise ToolkitError(
        f"{what} has no portable form, so its bits would depend on the processor. {remedy}, or set "
        f"arithmetic=native.{place}"
    )
