"""Make the kernels of `torch.compile` follow from the call at hand, and never from what a process met before it.

Left alone, torch compiles for the first shape, then once for all others with the second as its example, and after
eight tries not at all. Which shapes come first depends on the number of ranks, and on where a run was resumed.
"""

import logging
import sys
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch._dynamo import config, convert_frame
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables import builder

from toolkit.record.provenance.source_files import TOOLKIT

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
    _wrap(convert_frame, "_compile", _compile)
    _wrap(builder, "tensor_always_has_static_shape", _has_static_shape)
    _wrap(torch._TorchCompileInductorWrapper, "apply_options", _apply_options)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    usual = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(usual, *args, **kwargs))


def _compile(usual: Callable[..., Any], code: CodeType, *args: Any, **kwargs: Any) -> Any:
    path = Path(code.co_filename)
    if path.is_relative_to(TOOLKIT) and not path.is_relative_to(TOOLKIT / "experiments"):  # a hook within the model
        return ConvertFrameReturn()
    _compilations[code] += 1
    if _compilations[code] == _MANY_COMPILATIONS:
        logging.getLogger("toolkit").warning(
            f"torch.compile has compiled {code.co_name} ({code.co_filename}:{code.co_firstlineno}) "
            f"{_MANY_COMPILATIONS} times. To keep the run's guarantee, it compiles anew for each shape and each Python "
            "number. Pad the inputs to a few shapes, and pass a number that changes as a tensor."
        )
    with config.patch(_TRACING):
        return usual(code, *args, **kwargs)


def _has_static_shape(usual: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Also overrules `mark_dynamic`. An unbacked size may vary, since its kernels are made without an example."""
    is_static, reason = usual(tensor, *args, **kwargs)
    may_vary = getattr(tensor, "_dynamo_unbacked_indices", None) or getattr(tensor, "is_nested", False)
    return is_static or not may_vary, reason


def _apply_options(usual: Callable[..., Any], compiler: Any, options: dict[str, Any] | None) -> None:
    usual(compiler, (options or {}) | _INDUCTOR)
