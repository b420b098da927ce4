"""DeepSpeed ignores a key that it does not know at the top level and in `torch_autocast`. We name it."""

from difflib import get_close_matches

from toolkit.config.deepspeed.document import Document
from toolkit.config.keys import Config
from toolkit.errors import ToolkitError

# As of DeepSpeed 0.20.
_TOP_LEVEL = """
    activation_checkpointing aio autotuning bf16 checkpoint comet comms_logger communication_data_type compile
    csv_monitor data_efficiency data_parallel_size data_types dataloader_drop_last datastates_ckpt deterministic_mode
    disable_allgather disable_python_gc dump_state expert_parallel flops_profiler fp16 gradient_accumulation_steps
    gradient_allreduce_op gradient_clipping gradient_predivide_factor hybrid_engine log_level
    managed_gradient_accumulation memory_breakdown optimizer pipeline prescale_gradients scheduler
    seq_parallel_communication_data_type sequence_parallel_size steps_per_print tensor_parallel tensorboard timers
    torch_autocast train_batch_size train_micro_batch_size_per_gpu use_data_before_expert_parallelism
    vocabulary_size wall_clock_breakdown wandb weight_quantization zero_allow_untested_optimizer
    zero_force_ds_cpu_optimizer zero_optimization
""".split()  # noqa: SIM905
_IN_ZERO = """
    allgather_bucket_size allgather_partitions contiguous_gradients cpu_offload offload_optimizer offload_param
    overlap_comm reduce_bucket_size reduce_scatter stage sub_group_size
""".split()  # noqa: SIM905
_ACCELERATES = {
    "zero_stage": "zero_optimization.stage",
    "offload_optimizer_device": "zero_optimization.offload_optimizer.device",
    "offload_param_device": "zero_optimization.offload_param.device",
}
_AUTOCAST = ["enabled", "dtype", "lower_precision_safe_modules"]
# Configs written for older releases often hold these, switched off. DeepSpeed now rejects some even so.
_REMOVED = """
    amp compression_training curriculum_learning eigenvalue elasticity graph_harvesting nebula progressive_layer_drop
    quantize_training sparse_attention sparse_gradients
""".split()  # noqa: SIM905


def check_keys(document: Document) -> None:
    if "bfloat16" in document.content and "bf16" not in document.content:
        document.set("bf16", document.get("bfloat16"), "the present name of bfloat16")
        document.remove("bfloat16", "now named bf16")
    for key in [key for key in _REMOVED if key in document.content]:
        value = document.content[key]
        if (value.get("enabled", value) if isinstance(value, dict) else value) not in (False, None, "auto", {}):
            raise ToolkitError(f"The DeepSpeed config uses '{key}', which DeepSpeed no longer has. Remove it.")
        document.remove(key, "switched off, and no longer in DeepSpeed")
    document.get("torch_autocast.enabled")  # refuses a value that is not a section
    for key in ignored_keys(document.content):
        document.remove(key, "DeepSpeed has no such setting")


def ignored_keys(content: Config) -> list[str]:
    """The keys that DeepSpeed would ignore. One that looks like a slip is refused."""
    if "deepspeed_config" in content:
        raise ToolkitError(
            "The DeepSpeed config is a launch file of Accelerate's. Give the file that its deepspeed_config_file "
            "names, or its zero_stage as deepspeed.stage."
        )
    ignored = []
    top_level = [*_TOP_LEVEL, *_REMOVED, "bfloat16"]
    for prefix, section, known in (
        ("", content, top_level),
        ("torch_autocast.", content.get("torch_autocast"), _AUTOCAST),
    ):
        # JSON has no comments, so authors write them as keys such as "_comment".
        keys = [str(key) for key in section if key not in known] if isinstance(section, dict) else []
        for key in sorted(key for key in keys if not key.startswith(("_", "#", "//"))):
            if meant := _meant(key, known):
                raise ToolkitError(
                    f"DeepSpeed has no setting '{prefix}{key}', and would ignore it. Did you mean '{meant}'? "
                    "Correct or remove it."
                )
            ignored.append(prefix + key)
    return ignored


def _meant(key: str, known: list[str]) -> str | None:
    if key in _IN_ZERO or key.startswith("stage3_"):
        return f"zero_optimization.{key}"
    if key in _ACCELERATES:
        return _ACCELERATES[key]
    # In a name as short as fp16, one slip costs a quarter of the likeness.
    return next(iter(get_close_matches(key.lower(), known, 1, 0.75 if len(key) < 6 else 0.8)), None)
