"""The Trainer's loop, with its order of events, on a run's learner and loader."""

import math
from functools import partial
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers import TrainerCallback, optimization
from transformers.trainer_utils import TrainOutput, seed_worker

from toolkit import Learner, Run, ToolkitError
from toolkit.adapters.batches import Epochs, Item
from toolkit.adapters.refusing import refuse
from toolkit.transformers import allowed
from toolkit.transformers.evaluation import evaluation_loop, plain
from toolkit.transformers.tallies import Tally, add_tallies, tallied_apart

_STEPPED_BY_A_METRIC = (ReduceLROnPlateau, getattr(optimization, "GreedyLR", ReduceLROnPlateau))
# The record has each step's own, where the trainer's log has means over several. The rest is the run's to count.
_NOT_RECORDED = ("loss", "grad_norm", "learning_rate", "epoch", "step")
_TIMINGS = ("_runtime", "_per_second")


class Training:
    """The run tracks it, and so saves all that the loop changes in the trainer and its callbacks."""

    def __init__(self, run: Run, trainer: Any) -> None:
        self._run, self._trainer, self._args = run, trainer, trainer.args
        self._epoch = self._steps_logged = 0
        self._total_loss = self._logged_loss = 0.0
        self._last: dict[str, float] = {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Its attributes come back with the loop's variables."""

    def train(self, **_: Any) -> TrainOutput:
        """Under `toolkit eval` it restores the checkpoint and evaluates, and under `predict` it only restores."""
        run, trainer = self._run, self._trainer
        self._take_over()
        self._plan()
        clip = self._args.max_grad_norm if (self._args.max_grad_norm or 0) > 0 else None
        learner = run.learner("model", trainer.model, self._optimizer, schedule=self._schedule, clip=clip)
        run.track(training=self)
        trainer.accelerator.prepare_model(trainer.model, device_placement=False)  # for its autocast
        self._tell("on_train_begin")
        if self._args.eval_on_start and run.mode == "train":
            trainer.evaluate()
        steps = run.steps(trainer.state.max_steps)
        for step in steps:
            self._step(learner)
            # A break ends the run for good, so the last step has none, and a resume can add more.
            if trainer.control.should_training_stop and step < len(steps):
                break
        return self._end()

    def _take_over(self) -> None:
        run, trainer, handler = self._run, self._trainer, self._trainer.callback_handler
        # Until now each rank was the only process, and prepared the data for itself.
        place = self._args.distributed_state
        place.process_index = place.local_process_index = int(not run.is_main)
        trainer.state.is_world_process_zero = trainer.state.is_local_process_zero = run.is_main
        handler.callbacks[:] = [each for each in handler.callbacks if not allowed.is_display(each)]
        handler.add_callback(_ToTheRecord(run))
        trainer.evaluation_loop = partial(evaluation_loop, run, trainer)
        replaced = [name for name in allowed.REPLACED if name in allowed.changed_arguments(self._args)]
        run.notify(f"The run's own checkpoints take the place of {', '.join(replaced) or 'the saves of the trainer'}.")

    def _plan(self) -> None:
        trainer, args, state = self._trainer, self._args, self._trainer.state
        loader = trainer.callback_handler.train_dataloader = plain(trainer, trainer.get_train_dataloader())
        if getattr(getattr(loader, "worker_init_fn", None), "func", None) is seed_worker:
            loader.worker_init_fn = None
        self._epochs = Epochs(self._run, loader, args.gradient_accumulation_steps)
        if self._epochs.batches == math.inf:
            by_epoch = [name for name in ("eval_strategy", "logging_strategy") if getattr(args, name) == "epoch"]
            why = "but the stream has no length to tell where one ends. Use 'steps'"
            refuse("toolkit.transformers", [f"{name} is 'epoch', {why}." for name in by_epoch])
        state.max_steps = (
            args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * self._epochs.steps)
        )
        state.num_train_epochs = math.ceil(state.max_steps / self._epochs.steps) or 1
        state.train_batch_size, state.epoch, state.log_history = args.train_batch_size, 0, []
        state.compute_steps(args, state.max_steps)

    def _optimizer(self, _: Any) -> Any:
        trainer = self._trainer
        trainer.create_optimizer()
        if hasattr(trainer.optimizer, "train"):
            name = type(trainer.optimizer).__name__
            refuse("toolkit.transformers", [f"{name} has other weights for evaluation. Choose another optimizer."])
        held = {id(each) for group in trainer.optimizer.param_groups for each in group["params"]}
        others = [
            name for name, each in trainer.model.named_parameters() if each.requires_grad and id(each) not in held
        ]
        if others and (self._args.max_grad_norm or 0) > 0:
            why = "but the trainer would count its gradient in max_grad_norm. Freeze all that the optimizer lacks"
            refuse("toolkit.transformers", [f"The optimizer does not hold {others[0]}, {why}."])
        trainer.callback_handler.model, trainer.callback_handler.optimizer = trainer.model, trainer.optimizer
        return trainer.optimizer

    def _schedule(self, _: Any) -> Any:
        trainer = self._trainer
        trainer.create_scheduler(num_training_steps=trainer.state.max_steps)
        trainer.callback_handler.lr_scheduler = trainer.lr_scheduler
        return None if isinstance(trainer.lr_scheduler, _STEPPED_BY_A_METRIC) else trainer.lr_scheduler

    def _step(self, learner: Learner) -> None:
        trainer, state, epochs = self._trainer, self._trainer.state, self._epochs
        trainer.control.should_training_stop = False
        if not epochs.place:
            self._tell("on_epoch_begin")
        batch, numbers = epochs.take()
        self._tell("on_step_begin")
        trainer.model.train()
        trainer.current_gradient_accumulation_steps = batch.count
        # The loss of each batch is divided by the labels of all, so every rank must know that count beforehand.
        counts = self._run.map(lambda item: _labels_in(trainer, item), batch) if batch.count > 1 else []
        labels = None if not counts or counts[0] is None else sum(counts)
        self._last = learner.update(partial(self._loss, batch.count, labels), batch)
        add_tallies(trainer, learner.outputs)
        self._total_loss += self._last["loss"]
        state.global_step += 1
        batches = epochs.batches if epochs.batches < math.inf else state.max_steps * len(numbers)
        state.epoch = self._epoch + min(1, numbers.stop / batches)
        self._run.log(self._last, epoch=state.epoch)
        self._tell("on_step_end")
        self._log_and_evaluate()
        if not epochs.place:
            self._end_epoch()
        elif trainer.control.should_epoch_stop and not trainer.control.should_training_stop:
            raise ToolkitError(
                "A callback set should_epoch_stop, but toolkit.transformers cannot skip an epoch's rest."
            )

    def _loss(self, count: int, labels: Any, model: Any, item: Item) -> Tensor | tuple[Tensor, Tally]:
        """The trainer's own step scales the loss for accumulation. Only its backward pass is left to the run."""
        trainer, losses = self._trainer, list[Tensor]()
        trainer.accelerator.backward = losses.append
        try:
            with tallied_apart(trainer) as tally:
                trainer.training_step(model, item.data, labels if count > 1 else _labels_in(trainer, item))
        finally:
            del trainer.accelerator.backward
        loss = losses[0] * count  # the trainer adds them up, and the run takes their mean
        return (loss, tally) if tally else loss

    def _end_epoch(self) -> None:
        self._tell("on_epoch_end")
        self._log_and_evaluate()
        self._epoch += 1

    def _log_and_evaluate(self) -> None:
        trainer, state = self._trainer, self._trainer.state
        if trainer.control.should_log and (steps := state.global_step - self._steps_logged):
            logs = {"loss": (self._total_loss - self._logged_loss) / steps}
            logs |= {"grad_norm": self._last["grad_norm"]} if "grad_norm" in self._last else {}
            self._logged_loss, self._steps_logged = self._total_loss, state.global_step
            trainer.log(logs | {"learning_rate": self._last["lr"]})
        if trainer.control.should_evaluate:
            metrics = trainer.evaluate()
            if self._args.metric_for_best_model is not None:
                self._heed(metrics)

    def _heed(self, metrics: dict[str, float]) -> None:
        trainer, state, name = self._trainer, self._trainer.state, allowed.best_metric_of(self._args)
        if name not in metrics:
            raise ToolkitError(f"metric_for_best_model names '{name}', but the evaluation gave {', '.join(metrics)}.")
        if isinstance(trainer.lr_scheduler, _STEPPED_BY_A_METRIC):
            trainer.lr_scheduler.step(metrics[name])
        sign = -1 if self._args.greater_is_better else 1
        if sign * metrics[name] < (math.inf if state.best_metric is None else sign * state.best_metric):
            state.best_metric, state.best_global_step = metrics[name], state.global_step

    def _end(self) -> TrainOutput:
        run, trainer, state = self._run, self._trainer, self._trainer.state
        if run.mode == "train" and self._epochs.place:  # only now, so that a resume with more steps goes on within it
            self._end_epoch()
        elif run.mode == "eval" and trainer.eval_dataset is not None:
            trainer.evaluate()
        metrics = {"train_loss": self._total_loss / max(state.global_step, 1)}
        if run.mode == "train":
            trainer.log(metrics)
            if self._args.load_best_model_at_end:
                run.load_best()
            self._tell("on_train_end")
        if trainer.neftune_noise_alpha is not None:
            trainer.neftune_hook_handle.remove()
        trainer.is_in_train = False
        return TrainOutput(state.global_step, metrics["train_loss"], metrics)

    def _tell(self, event: str) -> None:
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, event)(self._args, trainer.state, trainer.control)


class _ToTheRecord(TrainerCallback):
    def __init__(self, run: Run) -> None:
        self._run = run

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        kept = (name for name in logs if name not in _NOT_RECORDED and not name.endswith(_TIMINGS))
        self._run.log({allowed.name_in_record(name): logs[name] for name in kept if _is_recordable(logs[name])})

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        self.on_log(args, state, control, metrics)


def _is_recordable(value: Any) -> bool:
    """`compute_metrics` may also give tables, which stay in the trainer's own log."""
    return isinstance(value, Real | str) or getattr(value, "shape", None) == ()


def _labels_in(trainer: Any, item: Item) -> Any:
    """None if the trainer's loss takes no such count."""
    return trainer.get_batch_samples(iter([item.data]), 1, trainer.args.device)[1]
