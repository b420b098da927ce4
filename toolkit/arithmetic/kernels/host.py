"""The last resort for a rare operation: the CPU's kernel, which repeats."""

import logging
from functools import cache
from typing import Any

from torch import Tensor

from .dispatch import StandIn, operation


def on_the_host(name: str) -> StandIn:
    def stand_in(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        _say_the_cost(name.partition(".")[0])
        copies = [each.cpu() if isinstance(each, Tensor) else each for each in (first, *args)]
        return operation(name)(*copies, **kwargs).to(first.device)

    return stand_in


@cache
def _say_the_cost(name: str) -> None:
    logging.getLogger("toolkit").warning(
        f"This use of {name} has no GPU kernel that repeats, so it runs on the CPU. Each call waits for the GPU and "
        "copies its tensors there and back. A sum, a mean, a maximum or a minimum by scatter_reduce stays on the GPU."
    )
