"""The arguments, methods and callbacks that the adapter honours. Anything else is refused."""

import dataclasses
from typing import Any

from transformers import Trainer, TrainerCallback, TrainingArguments

from toolkit import Run, ToolkitError
from toolkit.adapters.refusing import overridden, unknown_hooks, unless_best_by, unless_configured

# Any other of `TrainingArguments`' own must keep its default.
_ARGUMENTS = {
    *("output_dir", "do_train", "do_eval", "do_predict", "num_train_epochs", "max_steps", "seed", "data_seed"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "average_tokens_across_devices"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio", "max_grad_norm"),
    *("optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "label_smoothing_factor"),
    *("bf16", "use_cache", "neftune_noise_alpha", "torch_empty_cache_steps"),
    *(f"{kind}_checkpointing{end}" for kind in ("gradient", "activation") for end in ("", "_kwargs")),
    *("remove_unused_columns", "label_names", "length_column_name", "dataloader_drop_last", "dataloader_num_workers"),
    *("eval_strategy", "eval_steps", "eval_delay", "eval_on_start", "per_device_eval_batch_size"),
    *("prediction_loss_only", "eval_do_concat_batches", "eval_accumulation_steps", "include_for_metrics"),
    *("metric_for_best_model", "greater_is_better", "load_best_model_at_end"),
    *("logging_strategy", "logging_steps", "logging_first_step", "logging_nan_inf_filter"),
    *("log_level", "log_level_replica", "log_on_each_node", "run_name", "project"),
    # Each of these is judged below, or is what the callbacks that it adds are judged for.
    *("fp16", "use_cpu", "report_to"),
    # These ask for what a run does anyway, or only tune how the Trainer would load and exchange.
    *("restore_callback_states_from_checkpoint", "local_rank", "ddp_timeout", "ddp_find_unused_parameters"),
    *("ddp_bucket_cap_mb", "dataloader_pin_memory", "dataloader_persistent_workers", "dataloader_prefetch_factor"),
    # These are for the script's own call of `push_to_hub`.
    *("hub_token", "hub_private_repo", "hub_model_id", "hub_revision"),
    "disable_tqdm",
    *(REPLACED := ("save_strategy", "save_steps", "save_total_limit", "save_only_model")),
}
_CHOICES = {
    "optim": ("adamw_torch", "adamw_torch_fused", "adafactor", "sgd", "adagrad", "rmsprop"),
    "train_sampling_strategy": ("random", "sequential", "group_by_length"),
}
_REMEDIES = {
    "resume_from_checkpoint": "Use toolkit resume, or init_from.",
    "deepspeed": "Set backend=deepspeed in the run's config.",
    "fsdp": "Set backend=fsdp in the run's config.",
    "tf32": "Set determinism.tf32=true in the run's config.",
    "torch_compile": "Call model.compile() before you make the trainer.",
    "push_to_hub": "Call trainer.push_to_hub() after the training, if run.is_main.",
    "full_determinism": "Remove it: the run sets those switches itself.",
} | {name: f"Choose one of {', '.join(choices)}." for name, choices in _CHOICES.items()}
# The adapter calls these, or nothing but the user's code and the trainer's own set-up does.
_METHODS = {
    *("train", "compute_loss", "compute_loss_context_manager", "autocast_smart_context_manager"),
    *("_prepare_input", "_prepare_inputs", "_get_num_items_in_batch", "evaluate", "predict", "prediction_step", "log"),
    *("create_optimizer", "create_scheduler", "get_optimizer_cls_and_kwargs", "get_decay_parameter_names"),
    *("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader", "_get_dataloader"),
    *("_get_train_sampler", "_get_eval_sampler", "_set_signature_columns_if_needed", "_remove_unused_columns"),
    *("save_model", "_save", "create_model_card", "push_to_hub", "log_metrics", "save_metrics", "save_state"),
}
_TRAINERS = {"transformers.Seq2SeqTrainer", "trl._BaseTrainer", "trl.BaseTrainer", "trl.SFTTrainer", "trl.DPOTrainer"}
_CALLBACKS = {"transformers.DefaultFlowCallback", "transformers.EarlyStoppingCallback", "trl.SyncRefModelCallback"}
_DISPLAYS = {f"transformers.{name}Callback" for name in ("Progress", "Printer", "NotebookProgress")}
_EVENTS = {
    *("on_init_end", "on_evaluate", "on_predict", "on_log"),
    *(f"on_{part}_{end}" for part in ("train", "epoch", "step") for end in ("begin", "end")),
}


def objections_to(run: Run, trainer: Any) -> list[str]:
    if not isinstance(trainer, Trainer):
        raise ToolkitError(f"toolkit.transformers.fit takes a Trainer, but got {type(trainer).__name__}.")
    if strangers := _from_the_libraries(trainer, Trainer) - _TRAINERS:
        return [f"{min(strangers)} is not supported. Of TRL's trainers, SFTTrainer and DPOTrainer are."]
    if trainer.state.global_step:
        return ["This trainer has trained already. Make another for each stage."]
    found = unknown_hooks(trainer, overridden(trainer, Trainer, lambda kind: _title(kind) in _TRAINERS), _METHODS)
    found += _objections_to_arguments(run, trainer.args)
    for callback in filter(lambda each: not is_display(each), trainer.callback_handler.callbacks):
        if _from_the_libraries(callback, TrainerCallback) - _CALLBACKS:
            found.append(
                f"The callback {type(callback).__name__} is not supported. Remove it, and leave report_to at 'none': "
                "the run logs to its record, to TensorBoard and, with wandb.mode=online, to W&B."
            )
        else:
            found += unknown_hooks(callback, overridden(callback, TrainerCallback), _EVENTS)
    if trainer.is_model_parallel:
        found.append(
            "The model is spread over devices. Load it with device_map=None, in TRL's model_init_kwargs too, and "
            "set backend=fsdp if it does not fit one."
        )
    return found


def is_display(callback: Any) -> bool:
    return _title(type(callback)) in _DISPLAYS


def name_in_record(key: str) -> str:
    """By default, a run chooses its best checkpoint by `val/loss`."""
    stage, _, name = key.partition("_")
    return {"eval": f"val/{name}", "test": f"test/{name}"}.get(stage, key) if name else key


def best_metric_of(args: Any) -> str:
    return f"eval_{args.metric_for_best_model.removeprefix('eval_')}"


def changed_arguments(args: Any) -> dict[str, Any]:
    """Those that a subclass adds are its trainer's business."""
    values = {field.name: (getattr(args, field.name), field.default) for field in dataclasses.fields(TrainingArguments)}
    return {name: value for name, (value, default) in values.items() if not _is_default(value, default)}


def _is_default(value: Any, default: Any) -> bool:
    if hasattr(value, "__dataclass_fields__"):
        return bool(value == type(value)())
    return bool(value == default) or (not value and default in (None, "", dataclasses.MISSING))


def _objections_to_arguments(run: Run, args: Any) -> list[str]:
    changed = changed_arguments(args) | (
        {"activation_offloading": True} if getattr(args, "activation_offloading", 0) else {}
    )
    found = [
        f"{name}={getattr(value, 'value', value)!r:.60} is not supported. {_REMEDIES.get(name, 'Remove it.')}"
        for name, value in changed.items()
        if name not in _ARGUMENTS and value not in _CHOICES.get(name, ())
    ]
    if args.fp16:  # bf16 needs no scaled loss, so the trainer's own autocast will do
        found += unless_configured(run, "fp16=True", {"precision": "fp16"})
    elif args.bf16 and run.config.precision not in ("fp32", "bf16"):
        found += unless_configured(run, "bf16=True", {"precision": "bf16"})
    if args.use_cpu and run.device.type != "cpu":
        found += unless_configured(run, "use_cpu=True", {"device": "cpu"})
    if args.load_best_model_at_end:
        metric, mode = name_in_record(best_metric_of(args)), "max" if args.greater_is_better else "min"
        found += unless_best_by(run, "load_best_model_at_end=True", metric, mode)
    return found


def _from_the_libraries(thing: Any, base: type) -> set[str]:
    titles = (_title(kind) for kind in type(thing).__mro__ if issubclass(kind, base) and kind is not base)
    return {each for each in titles if each.startswith(("transformers.", "trl."))}


def _title(kind: type) -> str:
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
