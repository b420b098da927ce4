"""Divide a DeepSpeed config between the engine and the learner, for `backend=deepspeed`.

The engine shards, offloads and steps. The optimizer, the schedule, autocast and loss scaling stay with the
learner, so that an experiment computes the same thing on every backend.
"""

from dataclasses import dataclass
from typing import Any

from toolkit.config.deepspeed.document import AUTO, Document, read_deepspeed_config
from toolkit.config.deepspeed.patch import ZERO, patch_deepspeed_config
from toolkit.config.keys import Config, deepspeed_stage, flatten
from toolkit.config.toolkit_keys import ToolkitKeys
from toolkit.errors import ToolkitError

_UNSUPPORTED = (
    "autotuning.enabled",
    "compile.deepcompile",
    "data_efficiency.enabled",
    "hybrid_engine.enabled",
    "tensor_parallel.autotp_size",
    "expert_parallel.enabled",
    "sequence_parallel_size",
    f"{ZERO}.zenflow",
    f"{ZERO}.zero_quantized_weights",
    f"{ZERO}.zero_quantized_gradients",
)


@dataclass(frozen=True)
class Plan:
    engine_config: Config
    changes: list[str]
    stage: int
    clip: float | None
    # The sections that the learner takes over. `optimizer` holds only what its author stated.
    optimizer: Config
    scheduler: Config | None
    fp16: Config
    trusts_optimizer: bool


def plan_engine(
    keys: ToolkitKeys,
    world_size: int,
    sizes: tuple[int, int] | None,
    clip: float | None = None,
    parameters: int | None = None,
) -> Plan:
    """`sizes` is the batch and micro-batch size, or None where no loader tells them."""
    stage = deepspeed_stage(keys.deepspeed)
    document = Document(read_deepspeed_config(keys.deepspeed.config or {}))
    _refuse_unsupported(document)
    optimizer, scheduler = _take_optimizer(document), document.get("scheduler")
    if scheduler and AUTO in flatten(scheduler).values():
        scheduler = None
    document.remove("scheduler", "the learner steps the schedule" if scheduler else "the experiment's schedule is used")
    document.remove("gradient_accumulation_steps", "it follows from the batch sizes and the number of ranks")
    if (group := document.stated(f"{ZERO}.zero_hpz_partition_size")) and isinstance(group, int) and world_size % group:
        document.remove(f"{ZERO}.zero_hpz_partition_size", f"it does not divide the {world_size} ranks")
    if sizes is None:
        for key in ("train_batch_size", "train_micro_batch_size_per_gpu"):
            document.remove(key, "each update brings its own micro-batches")
    batch_size, micro_batch_size = sizes or (world_size, 1)
    # DeepSpeed counts equally many micro-batches on each rank. Ranks that have fewer fill up with idle ones.
    slots = -(-batch_size // (micro_batch_size * world_size)) * world_size
    if slots * micro_batch_size != batch_size:
        document.settle("train_batch_size", batch_size, f"batch_size={batch_size}")
        document.remove("train_batch_size", f"the ranks fill up to {slots} micro-batches with idle ones")
    document.content = patch_deepspeed_config(
        document.content,
        world_size=world_size,
        batch_size=slots * micro_batch_size,
        micro_batch_size=micro_batch_size,
        precision=keys.precision,
        stage=stage,
        clip=clip,
        parameters=parameters,
        on_change=document.changes.append,
    )
    clip, fp16 = document.get("gradient_clipping") or None, dict(document.get("fp16") or {})
    for key in ("fp16.enabled", "bf16.enabled", "torch_autocast.enabled"):
        if document.get(key):
            document.set(key, False, f"the learner computes in {keys.precision} over fp32 weights")
    for key in ("data_types", "communication_data_type", "managed_gradient_accumulation"):
        document.remove(key, "the learner accumulates gradients in fp32")
    if stage < 2:
        document.set("gradient_clipping", 0.0, "the learner clips, in a fixed order")
    trusts_optimizer = bool(document.stated("zero_allow_untested_optimizer"))
    document.set("zero_allow_untested_optimizer", True, "the learner checks the optimizer")
    document.set("zero_force_ds_cpu_optimizer", False, "the experiment's optimizer needs no compiler")
    return Plan(document.content, document.changes, stage, clip, optimizer, scheduler, fp16, trusts_optimizer)


def _take_optimizer(document: Document) -> Config:
    document.get("optimizer.params.lr")  # refuses what is not a section
    stated: dict[str, Any] = {
        key: value for key, value in (document.get("optimizer.params") or {}).items() if value != AUTO
    }
    # A section of "auto" values is a template's way to say "whatever the experiment uses".
    if stated.get("lr") is not None and document.stated("optimizer.type"):
        stated["type"] = document.stated("optimizer.type")
    document.remove("optimizer", "the experiment's optimizer is used")
    return stated


def _refuse_unsupported(document: Document) -> None:
    # A parallel size of 1 is as good as none.
    used = [
        key for key in _UNSUPPORTED if document.stated(key) and not (key.endswith("_size") and document.get(key) == 1)
    ]
    offloads = (f"{ZERO}.{part}.device" for part in ("offload_optimizer", "offload_param"))
    for key in used + [key for key in offloads if document.get(key) == "nvme"]:
        raise ToolkitError(
            f"backend=deepspeed supports ZeRO with CPU offload, but not {key}={document.get(key)}. Remove that, "
            "or drive the engine yourself with toolkit.patch_deepspeed_config."
        )
