"""torch's switches for results that repeat."""

import random

import numpy as np
import torch

from toolkit.arithmetic.compiling import make_compilation_repeatable
from toolkit.arithmetic.kernels import make_repeatable, start_vector_maths
from toolkit.config.validate import whole
from toolkit.record.provenance.libraries import is_users


def seed_everything(seed: int) -> None:
    """For code with its own loop: seed Python, numpy and torch, and choose deterministic kernels.

    Call it first, before CUDA starts. Results then repeat at the same rank and worker count.
    """
    whole(0, 2**32 - 1).check("seed", seed)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    _choose_kernels(kernels=True, tf32=False, cudnn_benchmark=False)


def set_switches(kernels: bool, tf32: bool, cudnn_benchmark: bool) -> None:
    """For a rank, whose bits must not depend on which part of the run it has computed."""
    _choose_kernels(kernels, tf32, cudnn_benchmark)
    if kernels:
        make_compilation_repeatable()


def _choose_kernels(kernels: bool, tf32: bool, cudnn_benchmark: bool) -> None:
    torch.use_deterministic_algorithms(kernels)
    # That switch also fills each new tensor with NaN, which costs a pass over memory and changes no sound result.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.deterministic = kernels
    torch.backends.cudnn.benchmark = cudnn_benchmark
    # The older TF32 switches: once the newer `fp32_precision` is set, code that reads these raises.
    torch.backends.cuda.matmul.allow_tf32 = tf32
    torch.backends.cudnn.allow_tf32 = tf32
    start_vector_maths()
    if kernels:
        make_repeatable(is_users)
