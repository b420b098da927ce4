"""What a run promises about its bits."""

from toolkit.config.keys import deepspeed_stage
from toolkit.config.toolkit_keys import ToolkitKeys

EXACT, REPEATABLE, RECORDED = "exact", "repeatable", "recorded"

# Raised by any change to toolkit that alters a run's bits: random streams, sample order, the gradient's sum.
NUMERICS_VERSION = 1


def guarantee_of(keys: ToolkitKeys) -> str:
    # TF32 is a precision, and repeats like any other. Benchmarking chooses kernels by the clock.
    if keys.is_script or keys.determinism.cudnn_benchmark or not keys.determinism.kernels:
        return RECORDED
    fixed_order = keys.backend in ("exact", "fsdp") or (
        keys.backend == "deepspeed" and deepspeed_stage(keys.deepspeed) < 2
    )
    return EXACT if fixed_order and not keys.per_rank else REPEATABLE
