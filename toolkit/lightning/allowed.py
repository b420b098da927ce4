"""The options, hooks and callbacks that the adapter honours. Anything else is refused."""

import inspect
from importlib import import_module
from typing import Any

from torch import nn

from toolkit import Run, ToolkitError
from toolkit.adapters.refusing import overridden, unknown_hooks, unless_best_by, unless_configured

# With Lightning's defaults. Each becomes an attribute of the trainer.
OPTIONS: dict[str, Any] = {
    "max_epochs": None,
    "min_epochs": None,
    "max_steps": -1,
    "min_steps": None,
    "num_nodes": 1,
    "accumulate_grad_batches": 1,
    "gradient_clip_val": None,
    "gradient_clip_algorithm": "norm",
    "limit_train_batches": 1.0,
    "limit_val_batches": 1.0,
    "limit_test_batches": 1.0,
    "limit_predict_batches": 1.0,
    "val_check_interval": 1.0,
    "check_val_every_n_epoch": 1,
    "num_sanity_val_steps": 2,
    "log_every_n_steps": 1,
}
# The run's own checkpoints, record and progress bar take the place of what these options and callbacks are for.
REPLACED_OPTIONS = (
    *("default_root_dir", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"),
    *("enable_autolog_hparams", "log_every_n_steps"),
)
_REPLACED_CALLBACKS = (
    *("ModelCheckpoint", "LearningRateMonitor", "TQDMProgressBar", "RichProgressBar", "ModelSummary"),
    "RichModelSummary",
)
PRECISIONS = {"32-true": "fp32", "64-true": "fp64", "bf16-mixed": "bf16", "16-mixed": "fp16"}
_PRECISION_ALIASES = {"32": "32-true", "64": "64-true", "bf16": "bf16-mixed", "16": "16-mixed"}
# The values that ask for what a run does anyway.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "strategy": ("auto", "ddp", "ddp_spawn", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false"),
    "deterministic": (True, False, "warn"),
    "benchmark": (False,),
    "inference_mode": (True, False),
    "logger": (True, False, []),
    "plugins": ([],),
    "gradient_clip_algorithm": ("norm", "value"),
}
_LEAST = {"max_epochs": -1, "max_steps": -1, "num_sanity_val_steps": -1, "min_epochs": 0, "min_steps": 0}
_LEAST |= {"num_nodes": 1, "accumulate_grad_batches": 1, "check_val_every_n_epoch": 1}
_SHARES = (*(f"limit_{stage}_batches" for stage in ("train", "val", "test", "predict")), "val_check_interval")
_REMEDIES = {
    "logger": "Remove it: the run logs to its record, to TensorBoard and, with wandb.mode=online, to W&B.",
    "strategy": "Remove it, and choose the run's backend, such as backend=fsdp.",
    "devices": "Give their number, since the size of the batch depends on it.",
    "fast_dev_run": "Remove it, and pass --debug to toolkit train.",
    "max_time": "Remove it, and set the run's max_minutes.",
    "benchmark": "Remove it, and set determinism.cudnn_benchmark=true.",
    "accelerator": "The run's key device chooses that. Make the two agree, or remove it.",
}

_EVENTS = {
    *("setup", "teardown", "on_fit_start", "on_fit_end", "on_sanity_check_start", "on_sanity_check_end"),
    *(
        f"on_{stage}_{part}{end}"
        for stage in ("train", "validation", "test", "predict")
        for part in ("", "epoch_", "batch_")
        for end in ("start", "end")
    ),
    # The run saves all that the loop changes, whether or not these would list it.
    *("state_dict", "load_state_dict"),
}
_DATA_HOOKS = {
    *("prepare_data", "train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader"),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
}
_MODULE_HOOKS = {
    *("training_step", "validation_step", "test_step", "predict_step", "on_predict_model_eval"),
    *("configure_optimizers", "configure_callbacks", "configure_model", "lr_scheduler_step"),
    *("on_validation_model_eval", "on_validation_model_train", "on_test_model_eval", "on_test_model_train"),
    # No hooks: only the user's own code calls these.
    *dir(nn.Module),
    *("freeze", "unfreeze", "print", "log_dict", "save_hyperparameters", "to_onnx", "to_torchscript"),
}
_REMOVED_HOOKS = ("training_epoch_end", "validation_epoch_end", "test_epoch_end")


def library_of(module: Any) -> Any:
    """`lightning.pytorch` or `pytorch_lightning`, whose classes are not each other's."""
    for kind in reversed(type(module).__mro__):
        if kind.__name__ == "LightningModule":
            return import_module(kind.__module__.partition(".core.")[0])
    raise ToolkitError(
        f"toolkit.lightning takes a LightningModule, but got {type(module).__name__}. Compile only its parts."
    )


def objections_to_options(run: Run, library: Any, options: dict[str, Any]) -> list[str]:
    defaults, found = inspect.signature(library.Trainer.__init__).parameters, []
    for name, value in options.items():
        if name not in defaults:
            found.append(f"{name} is no option of Lightning's Trainer.")
        elif name == "precision" and (own := PRECISIONS.get(_PRECISION_ALIASES.get(str(value), value))):
            found += unless_configured(run, f"precision={value!r}", {"precision": own})
        elif not (value is None or value == defaults[name].default or _is_honoured(run, name, value)):
            shown = repr(value) if isinstance(value, str | float | int) else type(value).__name__
            found.append(f"{name}={shown} is not supported. {_remedy_for(name)}")
    return found


def _is_honoured(run: Run, name: str, value: Any) -> bool:
    if name in _LEAST:
        return isinstance(value, int) and value >= _LEAST[name]
    if name in _SHARES:
        return (isinstance(value, int) and value >= 0) or (isinstance(value, float) and 0 <= value <= 1)
    if name == "gradient_clip_val":
        return isinstance(value, int | float) and value >= 0
    if name == "devices":
        return count_devices(value) > 0
    if name == "accelerator":
        return bool(run.device.type == {"gpu": "cuda"}.get(value, value))
    return name in ("callbacks", *REPLACED_OPTIONS) or value in _CHOICES.get(name, ())


def _remedy_for(name: str) -> str:
    if name in _LEAST:
        return f"Give a whole number from {_LEAST[name]} up."
    if name in _SHARES:
        return "Give a number of batches, or a share from 0.0 to 1.0."
    return _REMEDIES.get(name, "Remove it.")


def count_devices(devices: Any) -> int:
    """0 or less if it says to take all. `auto` counts as one, since the batch may not follow the machine."""
    if devices in (None, "auto"):
        return 1
    if isinstance(devices, str) and "," in devices:
        return len(devices.strip(",").split(","))
    if isinstance(devices, str | int):
        return int(devices) if str(devices).isdigit() else 0
    return len(devices) if hasattr(devices, "__len__") else 0


def objections_to_hooks(library: Any, module: Any, datamodule: Any) -> list[str]:
    hooks = overridden(module, library.LightningModule) | {each for each in _REMOVED_HOOKS if hasattr(module, each)}
    found = unknown_hooks(module, hooks, _EVENTS | _DATA_HOOKS | _MODULE_HOOKS)
    if not module.automatic_optimization:
        found.append("automatic_optimization=False is not supported. Write the loop with a learner for each optimizer.")
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        found.append("training_step takes a dataloader_iter. Have it take a batch.")
    if datamodule is not None:
        hooks = overridden(datamodule, library.LightningDataModule)
        found += unknown_hooks(datamodule, hooks, _EVENTS | _DATA_HOOKS | {"save_hyperparameters"})
    return found


def is_replaced(library: Any, callback: Any) -> bool:
    return type(callback) in [getattr(library.callbacks, name) for name in _REPLACED_CALLBACKS]


def objections_to_callback(run: Run, library: Any, callback: Any) -> list[str]:
    name = type(callback).__name__
    if is_replaced(library, callback):
        return _objections_to_monitor(run, callback) if getattr(callback, "monitor", None) else []
    built_in = {kind for kind in type(callback).__mro__ if kind.__module__.startswith(f"{library.__name__}.")}
    if not built_in or not built_in <= {library.Callback, library.callbacks.EarlyStopping}:
        return [f"The callback {name} is not supported. Remove it."]
    return unknown_hooks(callback, overridden(callback, library.Callback), _EVENTS)


def _objections_to_monitor(run: Run, keeper: Any) -> list[str]:
    wish = f"ModelCheckpoint(monitor={keeper.monitor!r})"
    found = unless_best_by(run, wish, keeper.monitor, keeper.mode)
    if keeper.every_n_epochs != 1:
        found.append(
            f"{wish} has every_n_epochs, every_n_train_steps or train_time_interval, but the run rates each step that "
            "logs the metric. Remove that argument."
        )
    return found
