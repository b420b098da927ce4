"""The trainer's `evaluation_loop`, with its batches shared out over the ranks."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import trainer_pt_utils, trainer_utils

from toolkit import Run
from toolkit.adapters.batches import Item, one_pass
from toolkit.transformers.tallies import Tally, add_tallies, tallied_apart

_utilities: Any = trainer_pt_utils
_IGNORED_LABEL = -100


class _Prediction(NamedTuple):
    samples: int
    # In the order of `EvalPrediction`'s arguments: logits, labels, inputs, and the loss once for each sample.
    parts: tuple[Any, Any, Any, Any]
    tally: Tally


def evaluation_loop(
    run: Run,
    trainer: Any,
    dataloader: Any,
    description: str,
    prediction_loss_only: bool | None = None,
    ignore_keys: list[str] | None = None,
    metric_key_prefix: str = "eval",
) -> Any:
    args = trainer.args
    loss_only = args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
    trainer.model.eval()
    predictions = run.map(partial(_predict, trainer, loss_only, ignore_keys), one_pass(plain(trainer, dataloader)))
    add_tallies(trainer, (each.tally for each in predictions))
    logits, labels, inputs, losses = (_joined(args, [each.parts[place] for each in predictions]) for place in range(4))
    metrics = {}
    if trainer.compute_metrics is not None and logits is not None and labels is not None:
        shown = losses if "loss" in args.include_for_metrics else None
        metrics = trainer.compute_metrics(trainer_utils.EvalPrediction(logits, labels, inputs, shown))
        metrics = trainer_utils.denumpify_detensorize(metrics)  # type: ignore[no-untyped-call]
    if losses is not None:
        metrics["loss"] = _mean_loss(args, torch.cat([each.parts[3] for each in predictions]))
    prefix = f"{metric_key_prefix}_"
    metrics = {prefix + name.removeprefix(prefix): value for name, value in metrics.items()}
    return trainer_utils.EvalLoopOutput(logits, labels, metrics, sum(each.samples for each in predictions))


def plain(trainer: Any, dataloader: Any) -> Any:
    """Without Accelerate's wrapper. Accelerate also keeps each dataloader for good, and so would the checkpoints."""
    trainer.accelerator._dataloaders.clear()
    return getattr(dataloader, "base_dataloader", dataloader)


def _predict(trainer: Any, loss_only: bool, ignore_keys: list[str] | None, item: Item) -> _Prediction:
    samples = _utilities.find_batch_size(item.data) or trainer.args.eval_batch_size
    with tallied_apart(trainer) as tally:
        loss, logits, labels = trainer.prediction_step(trainer.model, item.data, loss_only, ignore_keys=ignore_keys)
    if logits is not None and trainer.preprocess_logits_for_metrics is not None:
        logits = trainer.preprocess_logits_for_metrics(logits, labels)
    inputs = None
    if "inputs" in trainer.args.include_for_metrics:
        inputs = item.data[getattr(trainer.model, "main_input_name", "input_ids")]
    parts = logits, labels, inputs, None if loss is None else loss.repeat(samples)
    if trainer.args.eval_accumulation_steps is not None:
        parts = _on_host(parts)
    return _Prediction(samples, parts, tally)


def _on_host(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_on_host, value))
    return value.cpu() if isinstance(value, torch.Tensor) else value


def _joined(args: Any, parts: list[Any]) -> Any:
    container = _utilities.EvalLoopContainer(args.eval_do_concat_batches, padding_index=_IGNORED_LABEL)
    for part in parts:
        if part is not None:
            container.add(part)
    return container.get_arrays()


def _mean_loss(args: Any, losses: torch.Tensor) -> float:
    values = losses.tolist()
    values = (args.logging_nan_inf_filter and list(filter(math.isfinite, values))) or values
    return float(sum(values) / len(values))
