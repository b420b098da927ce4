"""Make a DeepSpeed config say what its author means: nothing left "auto", and none of DeepSpeed's silent defaults."""

import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from toolkit.config.deepspeed.document import AUTO, Document, conflict, read_deepspeed_config
from toolkit.config.deepspeed.known_keys import check_keys
from toolkit.config.keys import Config, flatten
from toolkit.config.validate import NOT_NEGATIVE, NULL, PRECISIONS, SWITCH, check_batch_sizes, one_of, whole
from toolkit.errors import ToolkitError

ZERO = "zero_optimization"
_HALF_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
# In elements: 80 MB of fp32, where DeepSpeed's own default is 2 GB.
_BUCKET = 20_000_000
_SMALLEST_BUCKET = 4096
# What Accelerate and Hugging Face's Trainer put for an "auto" that depends on nothing.
_CONSTANTS = {
    f"{ZERO}.stage3_gather_16bit_weights_on_model_save": True,
    f"{ZERO}.stage3_max_live_parameters": 10**9,
    f"{ZERO}.stage3_max_reuse_distance": 10**9,
    f"{ZERO}.sub_group_size": 10**9,
    "scheduler.params.warmup_min_lr": 0,
}
_PLAIN_NAMES = {"warmup_max_lr": "lr", "warmup_num_steps": "warmup_steps", "total_num_steps": "total_steps"}


def patch_deepspeed_config(
    config: Mapping[str, Any] | str | Path,
    *,
    world_size: int,
    batch_size: int,
    micro_batch_size: int,
    precision: str | None = None,
    stage: int | None = None,
    clip: float | None = None,
    parameters: int | None = None,
    hidden_size: int | None = None,
    auto: Mapping[str, Any] | None = None,
    on_change: Callable[[str], None] | None = None,
) -> Config:
    """For code that drives DeepSpeed itself: a patched copy of a dict, a JSON file or a preset.

    It works out the three batch numbers from the global `batch_size`, and turns `fp16.auto_cast` off. `precision`,
    `stage` and `clip` fill their keys, and are an error where the config states otherwise. `parameters`, the model's
    count, bounds the buckets. `hidden_size` and `auto` resolve the other "auto" values, the latter by dotted key or as
    `lr`, `betas`, `eps`, `weight_decay`, `warmup_steps` and `total_steps`. Each change goes to `on_change`, or else to
    the `toolkit` logger.
    """
    document = Document(read_deepspeed_config(config))
    check_keys(document)
    _patch_batch(document, world_size, batch_size, micro_batch_size)
    _patch_precision(document, precision)
    _patch_clipping(document, clip)
    _patch_zero(document, stage, parameters, hidden_size)
    _resolve_the_rest(document, auto or {})
    for change in document.changes:
        (on_change or _log)(change)
    return document.content


def _log(change: str) -> None:
    logging.getLogger("toolkit").info("DeepSpeed config: %s", change)


def _patch_batch(document: Document, world_size: int, batch_size: int, micro_batch_size: int) -> None:
    whole(1).check("world_size", world_size)
    check_batch_sizes(batch_size, micro_batch_size)
    accumulation, left_over = divmod(batch_size, micro_batch_size * world_size)
    if left_over:
        raise ToolkitError(
            f"batch_size={batch_size} is not a multiple of micro_batch_size={micro_batch_size} times "
            f"world_size={world_size}. DeepSpeed gives each rank equally many micro-batches: change one of the three."
        )
    # The count is what is left to derive, and the author's own holds for one number of ranks.
    if AUTO in (document.get("train_batch_size"), document.get("train_micro_batch_size_per_gpu")):
        document.set("gradient_accumulation_steps", accumulation, f"from the batch sizes on world_size={world_size}")
    document.settle("train_batch_size", batch_size, f"batch_size={batch_size}")
    document.settle("train_micro_batch_size_per_gpu", micro_batch_size, f"micro_batch_size={micro_batch_size}")
    source = f"batch_size={batch_size} in micro-batches of {micro_batch_size} on world_size={world_size}"
    document.settle("gradient_accumulation_steps", accumulation, source)


def _patch_precision(document: Document, precision: str | None) -> None:
    (one_of(*(name for name in PRECISIONS if name != "fp64")) | NULL).check("precision with DeepSpeed", precision)
    switches = {name: f"{name}.enabled" for name in _HALF_DTYPES}
    for key in (*switches.values(), "torch_autocast.enabled"):
        (SWITCH | NULL).check(key, document.stated(key))
    if document.stated("fp16.enabled") and document.stated("bf16.enabled"):
        raise ToolkitError("The DeepSpeed config enables both fp16 and bf16. Switch one of them off.")
    source, half = f"precision={precision or 'fp32'}", _HALF_DTYPES.get(precision or "")
    if document.get("torch_autocast.enabled") == AUTO or (precision and document.stated("torch_autocast.enabled")):
        document.settle("torch_autocast.enabled", half is not None, source)
    autocast = document.get("torch_autocast.enabled")
    if autocast and half:
        if document.stated("torch_autocast.dtype") not in (precision, f"torch.{half}"):
            document.settle("torch_autocast.dtype", half, source)
    elif document.get("torch_autocast.dtype") == AUTO and not autocast:
        document.remove("torch_autocast.dtype", "autocast is off")
    for name, key in switches.items():
        wanted = name == precision and not (autocast and not document.stated(key))
        if document.get(key) == AUTO or wanted or (precision and document.stated(key)):
            document.settle(key, wanted, source)
    if document.get("fp16") is not None:
        document.set("fp16.auto_cast", False, "it casts inputs behind the model's back")
    document.remove("bf16.auto_cast", "DeepSpeed rejects it there")


def _patch_clipping(document: Document, clip: float | None) -> None:
    (NOT_NEGATIVE | NULL).check("clip", clip)
    (NOT_NEGATIVE | NULL).check("gradient_clipping", document.stated("gradient_clipping"))
    if clip is not None:
        document.settle("gradient_clipping", clip, f"clip={clip}")
    elif document.stated("gradient_clipping") is None:
        document.set("gradient_clipping", 0.0, "no clipping was asked for, and DeepSpeed's default is 1.0")


def _patch_zero(document: Document, stage: int | None, parameters: int | None, hidden_size: int | None) -> None:
    for name, value in ((f"{ZERO}.stage", document.stated(f"{ZERO}.stage")), ("stage", stage)):
        (whole(0, 3) | NULL).check(name, value)
    if stage is not None:
        document.settle(f"{ZERO}.stage", stage, f"deepspeed.stage={stage}")
    stage = document.stated(f"{ZERO}.stage") or 0
    if stage == 0 and (device := document.stated(f"{ZERO}.offload_optimizer.device")) not in (None, "none"):
        raise conflict(f"{ZERO}.offload_optimizer.device", device, "stage 0, where it does nothing")
    if stage < 3:  # many files have both sections at every stage
        document.remove(f"{ZERO}.offload_param", "it does nothing below stage 3")
    usual = hidden_size**2 if hidden_size else _BUCKET
    most = None if parameters is None else max(_SMALLEST_BUCKET, -(-parameters // 64) * 64)
    in_use = {"reduce_bucket_size": stage > 0, "allgather_bucket_size": stage in (1, 2)}
    for name, used in (in_use | {"stage3_prefetch_bucket_size": stage == 3}).items():
        key = f"{ZERO}.{name}"
        if used or document.get(key) == AUTO:
            (NOT_NEGATIVE | NULL).check(key, document.stated(key))
            size = usual if document.stated(key) in (None, math.inf) else document.stated(key)
            document.set(key, int(min(size, most or size)), "sized for the model")
    if document.get(f"{ZERO}.stage3_param_persistence_threshold") == AUTO:
        document.set(f"{ZERO}.stage3_param_persistence_threshold", 10 * (hidden_size or 1024), "sized for the model")


def _resolve_the_rest(document: Document, values: Mapping[str, Any]) -> None:
    unresolved = []
    for key, value in flatten(document.content).items():
        # DeepSpeed understands "auto" in this one place.
        if key == "data_types.keep_in_fp32_modules" or not (
            value == AUTO or (isinstance(value, list) and AUTO in value)
        ):
            continue
        name = key.rpartition(".")[2]
        known = {**_CONSTANTS, **values}
        spelling = next((each for each in (key, name, _PLAIN_NAMES.get(name)) if each in known), None)
        if spelling is None:
            unresolved.append(key)
        else:
            resolved = known[spelling]
            document.set(key, list(resolved) if isinstance(resolved, tuple) else resolved, 'was "auto"')
    if unresolved:
        raise ToolkitError(
            f'DeepSpeed cannot use "auto", and nothing here gives a value for: {", ".join(unresolved)}. '
            "Write the value in the DeepSpeed config, or pass it to patch_deepspeed_config in auto={...}."
        )
