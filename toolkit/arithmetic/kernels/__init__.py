"""Repeatable stand-ins for the kernels that torch refuses in deterministic mode.

`toolkit run` loads this folder into interpreters that may lack toolkit, so it imports only torch and its own files.
"""

from functools import cache

import torch

from .catalogue import refused_on_cpus, refused_on_cuda, unchecked_on_cuda
from .dispatch import install, replace
from .refusals import IsUsers, explain_uncaught_refusals


def make_repeatable(is_users: IsUsers) -> None:
    """What deterministic mode leaves undone. Call it in the thread that will run the backward passes."""
    # Autograd orders its work by a counter that each thread keeps. A GPU's own thread would build the graph of a
    # second derivative, and the order of the gradient's sums would depend on how much each thread had done before.
    torch.autograd.set_multithreading_enabled(False)
    _install_once(is_users)


def start_vector_maths() -> None:
    """Make the first call of MKL's vector functions, such as `exp` and `sqrt`, from one thread.

    They share one variable for the kind of processor, which the first call sets in two steps. A thread that reads it
    between them takes a wrong kernel, with errors of thousands of ulp.
    """
    if torch.get_num_threads() > 1:
        torch.ones(1, dtype=torch.float32, device="cpu").sqrt()


@cache
def _install_once(is_users: IsUsers) -> None:
    explain_uncaught_refusals(is_users)
    install("CPU", refused_on_cpus())
    if torch.backends.cuda.is_built():
        install("CUDA", refused_on_cuda())
        replace("CUDA", unchecked_on_cuda())
