"""Tell a loop that was left by `break` or `return` from one that an exception tore down."""

import dis
import inspect
from types import FrameType


def is_leaving_in_order(frame: FrameType | None) -> bool:
    """`frame` is the caller of a generator that is being closed, which gets the same GeneratorExit either way.

    `break` and `return` drop the loop's iterator with an instruction that cannot raise. Generators in between,
    such as tqdm's, are being closed too.
    """
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")
