"""Make the kernels of `torch.compile` follow from the call at hand, and never from what a process met before it.

Left alone, torch compiles for the first shape, then once for all others with the second as its example, and after
eight tries not at all. Which shapes come first depends on the number of ranks, and on where a run was resumed.
"""

import logging
import sys
from collections import Counter
from functools import cache
from pathlib import Path
from types import CodeType

from toolkit.record.provenance.source_files import TOOLKIT
from toolkit.system.dynamo import steer_compilation

_TRACING = {
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": False,
    "specialize_float": True,
    "recompile_limit": sys.maxsize,
    "accumulated_recompile_limit": sys.maxsize,
}
_INDUCTOR = {
    # No kernel is chosen by timing it.
    "deterministic": True,
    # Otherwise the address of the first example decides how all later inputs are read.
    "assume_aligned_inputs": True,
    # A CUDA graph overwrites its outputs, and an update keeps those of each micro-batch.
    "triton.cudagraphs": False,
}
_MANY_COMPILATIONS = 32
_compilations: Counter[CodeType] = Counter()


@cache
def make_compilation_repeatable() -> None:
    """The settings are imposed on each compilation, since the arguments of `torch.compile` override global ones."""
    steer_compilation(_admit, _TRACING, _INDUCTOR)


def _admit(code: CodeType) -> bool:
    path = Path(code.co_filename)
    if path.is_relative_to(TOOLKIT) and not path.is_relative_to(TOOLKIT / "experiments"):  # a hook within the model
        return False
    _compilations[code] += 1
    if _compilations[code] == _MANY_COMPILATIONS:
        logging.getLogger("toolkit").warning(
            f"torch.compile has compiled {code.co_name} ({code.co_filename}:{code.co_firstlineno}) "
            f"{_MANY_COMPILATIONS} times. To keep the run's guarantee, it compiles anew for each shape and each Python "
            "number. Pad the inputs to a few shapes, and pass a number that changes as a tensor."
        )
    return True
