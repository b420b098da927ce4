"""torch's switches for results that repeat."""

import os
import random

import numpy as np
import torch

from toolkit.config.validate import whole


def seed_everything(seed: int) -> None:
    """For code with its own loop: seed Python, numpy and torch, and choose deterministic kernels.

    Call it first, before CUDA starts. Results then repeat at the same rank and worker count.
    """
    whole(0, 2**32 - 1).check("seed", seed)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    use_deterministic_kernels()


def use_deterministic_kernels() -> None:
    torch.use_deterministic_algorithms(True)
    # That switch also fills each new tensor with NaN, which costs a pass over memory and changes no sound result.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
    # The older TF32 switches: once the newer `fp32_precision` is set, code that reads these raises.
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False


def switches_turned_back() -> list[str]:
    """The settings that no longer stand as `use_deterministic_kernels` left them."""
    turned = {
        "torch.use_deterministic_algorithms(False)": not torch.are_deterministic_algorithms_enabled(),
        "warn_only=True for deterministic algorithms": torch.is_deterministic_algorithms_warn_only_enabled(),
        "torch.backends.cudnn.benchmark = True": torch.backends.cudnn.benchmark,
        "TF32 for matmul": torch.backends.cuda.matmul.fp32_precision == "tf32",
        "TF32 for cuDNN": torch.backends.cudnn.conv.fp32_precision == "tf32",  # type: ignore[attr-defined]
    }
    return [setting for setting, is_turned in turned.items() if is_turned]
