"""What a run promises about its bits."""

from toolkit.config.keys import Config, deepspeed_stage, is_script

EXACT, REPEATABLE, RECORDED = "exact", "repeatable", "recorded"

# Raised by any change to toolkit that alters a run's bits: random streams, sample order, the gradient's sum.
NUMERICS_VERSION = 1


def guarantee_of(config: Config) -> str:
    if is_script(config):
        return RECORDED
    switches = config["determinism"]
    # TF32 is a precision, and repeats like any other. Benchmarking chooses kernels by the clock.
    if switches["cudnn_benchmark"] or not switches["kernels"]:
        return RECORDED
    fixed_order = config["backend"] in ("exact", "fsdp") or (
        config["backend"] == "deepspeed" and deepspeed_stage(config) < 2
    )
    return EXACT if fixed_order and not config.get("per_rank") else REPEATABLE
