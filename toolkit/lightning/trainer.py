"""Lightning's loops for fitting, validating and testing, with its order of hooks, on a run's learner and loader."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit import Learner, ToolkitError
from toolkit.adapters.batches import Epochs, Item, Step, limited, one_pass
from toolkit.adapters.refusing import refuse
from toolkit.lightning.allowed import OPTIONS, REPLACED_OPTIONS
from toolkit.lightning.attached import Attached, as_list
from toolkit.lightning.checkpoints import InTheRecord, note_score, save_weights
from toolkit.lightning.logs import Left
from toolkit.lightning.optimizers import read_optimizers

_DEFAULT_EPOCHS = 1000


class _Found(NamedTuple):
    metrics: dict[str, float]
    # For each dataloader, what predict_step gave for each batch.
    outputs: list[list[Any]]

    def by_dataloader(self) -> list[dict[str, float]]:
        numbers = {name: name.partition("/dataloader_idx_")[2] for name in self.metrics}
        return [
            {name: value for name, value in self.metrics.items() if numbers[name] in ("", str(number))}
            for number in range(len(self.outputs))
        ]


class Trainer(Attached):
    """`Trainer(run, **options)` stands in for Lightning's, with `fit`, `validate`, `test` and `predict`."""

    def fit(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: None = None,
    ) -> None:
        """Under `toolkit eval` it restores the checkpoint and validates, and under `predict` it only restores."""
        if ckpt_path is not None:
            refuse("toolkit.lightning", [f"ckpt_path={ckpt_path} is not supported. Use toolkit resume, or init_from."])
        if "_epochs" in vars(self):
            refuse("toolkit.lightning", ["fit came a second time. Make another trainer for each stage."])
        if hasattr(train_dataloaders, "train_dataloader"):
            train_dataloaders, datamodule = None, train_dataloaders
        self._attach(model, datamodule)
        self._refuse_batch_hooks()
        self._set_up("fit")
        self._plan(train_dataloaders, val_dataloaders)
        by_norm = self.gradient_clip_algorithm == "norm"
        learner = self._run.learner("model", model, self._optimizer, clip=(by_norm and self.gradient_clip_val) or None)
        self._refuse_epochs_of_a_stream()
        self._planned = {name: getattr(self, name) for name in OPTIONS}
        self._start()
        steps = self._run.steps(self.estimated_stepping_batches)
        for step in steps:
            self._step(learner)
            self._record(is_rated=True)
            if self._may_stop() and step < len(steps):
                self._run.notify(f"Training ends after step {step}, since a callback has set trainer.should_stop.")
                break
        self._end()

    def validate(
        self,
        model: Any = None,
        dataloaders: Any = None,
        ckpt_path: Any = None,
        verbose: bool = True,
        datamodule: Any = None,
    ) -> list[dict[str, float]]:
        return self._evaluate_alone("validation", model, dataloaders, ckpt_path, datamodule).by_dataloader()

    def test(
        self,
        model: Any = None,
        dataloaders: Any = None,
        ckpt_path: Any = None,
        verbose: bool = True,
        datamodule: Any = None,
    ) -> list[dict[str, float]]:
        return self._evaluate_alone("test", model, dataloaders, ckpt_path, datamodule).by_dataloader()

    def predict(
        self,
        model: Any = None,
        dataloaders: Any = None,
        datamodule: Any = None,
        return_predictions: bool | None = None,
        ckpt_path: Any = None,
    ) -> list[Any] | None:
        """Every rank gets the outputs of all batches. With several dataloaders, there is a list for each."""
        outputs = self._evaluate_alone("predict", model, dataloaders, ckpt_path, datamodule).outputs
        return None if return_predictions is False else outputs[0] if len(outputs) == 1 else outputs

    def save_checkpoint(self, filepath: str | Path, weights_only: bool | None = None) -> None:
        """Write the weights and hyperparameters, for `load_from_checkpoint`."""
        save_weights(self._run, self, self._library.__version__, Path(filepath))

    def _refuse_epochs_of_a_stream(self) -> None:
        """The run reads a stream without a gap, so only its length can tell where an epoch ends."""
        if self.num_training_batches < math.inf:
            return
        wishes = [type(each.scheduler).__name__ for each in self.lr_scheduler_configs if each.interval == "epoch"]
        wishes += [name for name in ("max_epochs", "min_epochs") if (getattr(self, name) or 0) > 0]
        remedy = "Give the stream a __len__, or set limit_train_batches"
        refuse(
            "toolkit.lightning", [f"{each} goes by epochs, but the stream has no length. {remedy}." for each in wishes]
        )

    def _refuse_changed_options(self) -> None:
        if changed := [name for name, value in self._planned.items() if getattr(self, name) != value]:
            remedy = "Use a trainer for each stage, and should_stop to end one"
            refuse("toolkit.lightning", [f"A hook has changed trainer.{name}. {remedy}." for name in changed])

    def _refuse_batch_hooks(self) -> None:
        """They run on all ranks, before and after the update, so they cannot come between its batches."""
        batches = {
            "on_train_batch_start": self.accumulate_grad_batches * self.world_size,
            "on_train_batch_end": self.accumulate_grad_batches,
        }
        objections = [
            f"{hook} cannot be called for each of a step's {count} batches. Move its work into training_step."
            for hook, count in batches.items()
            if hook in self._hooks and count > 1
        ]
        if "training_step" not in self._module_hooks:
            objections.append("The module has no training_step.")
        refuse("toolkit.lightning", objections)

    def _plan(self, training: Any, validation: Any) -> None:
        if (training := self._loaders("train", training)) is None:
            raise ToolkitError("There is no training data. Pass a datamodule, or give the module a train_dataloader.")
        self.train_dataloader = training
        self._epochs = Epochs(
            self._run, training, self.accumulate_grad_batches, self.world_size, self.limit_train_batches
        )
        self.num_training_batches = self._epochs.batches
        if self.max_epochs is None:
            self.max_epochs: int = _DEFAULT_EPOCHS if self.max_steps == -1 else -1
        by_epochs = math.inf if self.max_epochs == -1 else self.max_epochs and self.max_epochs * self._epochs.steps
        if (total := min(by_epochs, math.inf if self.max_steps == -1 else self.max_steps)) == math.inf:
            raise ToolkitError("The training has no end, with max_epochs=-1 or a stream of no length. Set max_steps.")
        self.estimated_stepping_batches = int(total)
        self._plan_validation(validation)
        self._has_validated = False
        self._takes_number = _takes(self.lightning_module.training_step, 2)
        replaced = [type(each).__name__ for each in self.callbacks if each not in self._called]
        if replaced := replaced + [name for name in REPLACED_OPTIONS if self._options.get(name)]:
            self._run.notify(f"The run's own checkpoints, record and progress take the place of {', '.join(replaced)}.")

    def _plan_validation(self, given: Any) -> None:
        validates = "validation_step" in self._module_hooks and self.limit_val_batches
        self.val_dataloaders = self._loaders("validation", given) if validates else None
        if self.val_dataloaders is None:
            return
        interval, batches = self.val_check_interval, self.num_training_batches
        self.val_check_batch = interval if isinstance(interval, int) else max(1, limited(batches, interval))
        fits = self.val_check_batch <= batches or not self.check_val_every_n_epoch
        if not (fits and 0 < self.val_check_batch < math.inf):
            raise ToolkitError(
                f"With val_check_interval={interval} and {batches} batches in an epoch, validation would never come. "
                "Give a number of batches, and check_val_every_n_epoch=None to count them across epochs."
            )

    def _optimizer(self, _: Any) -> torch.optim.Optimizer:
        optimizer, self.lr_scheduler_configs = read_optimizers(
            self._library, self.lightning_module.configure_optimizers()
        )
        self.optimizers = [optimizer]
        if self.gradient_clip_val and self.gradient_clip_algorithm == "value":
            optimizer.register_step_pre_hook(partial(_clip_values, self.gradient_clip_val))
        return optimizer

    def _start(self) -> None:
        """Each resume does this again, and the checkpoint then overrules what the loop has changed since."""
        self.state.stage = "train"
        self._call_everywhere("on_fit_start")
        if self.val_dataloaders is not None and self.num_sanity_val_steps:
            self.state.stage, steps = "sanity_check", self.num_sanity_val_steps
            self._call_everywhere("on_sanity_check_start")
            self._evaluate("validation", self.val_dataloaders, self.limit_val_batches, None if steps == -1 else steps)
            self._call_everywhere("on_sanity_check_end")
            self.state.stage, self.logs.latest, self.logs.row = "train", {}, {}
        self._call_everywhere("on_train_start")

    def _step(self, learner: Learner) -> None:
        if not self._epochs.place:
            self._call_everywhere("on_train_epoch_start")
        self._refuse_changed_options()
        step = self._epochs.take()
        self.is_last_batch = not self._epochs.place
        self._update(learner, step)
        self.global_step += 1
        self._step_schedules("step", step.numbers.stop, on_plateau=False)
        if self.is_last_batch:
            self._step_schedules("epoch", self.current_epoch + 1, on_plateau=False)
        if ending := learner.outputs[0].ending:
            self._call_everywhere("on_train_batch_end", *ending, batch=ending[1])
        if self.val_dataloaders is not None and self._validation_is_due(step):
            self._validate()
        self._step_schedules("step", step.numbers.stop, on_plateau=True)
        if self.is_last_batch:
            self._end_epoch()

    def _validation_is_due(self, step: Step) -> bool:
        epoch, every = self.current_epoch, self.check_val_every_n_epoch
        earlier = epoch * self.num_training_batches if epoch and not every else 0
        is_due = any((earlier + number + 1) % self.val_check_batch == 0 for number in step.numbers)
        return (is_due or self._may_stop()) and (epoch + 1) % (every or 1) == 0

    def _update(self, learner: Learner, step: Step) -> None:
        batch: Any = step.batch
        if "on_train_batch_start" in self._hooks:
            (item,) = self._run.map(lambda each: each._replace(data=self._transferred(each.data)), batch)
            if self._call_everywhere("on_train_batch_start", item.data, item.number, batch=item.data) == -1:
                raise ToolkitError(
                    "on_train_batch_start returned -1, but toolkit.lightning cannot skip an epoch's rest."
                )
            batch = [item]
        # Lightning divides by the full number of batches, also in an epoch's short last step.
        share = len(step.numbers) / self.accumulate_grad_batches
        metrics = learner.update(self._for_step("training", partial(self._training_step, share)), batch)
        self.logs.row |= metrics | {"loss": metrics["loss"] / share, "epoch": self.current_epoch}
        for first in range(0, len(learner.outputs), self.world_size):
            self.logs.apply("training_step", True, learner.outputs[first : first + self.world_size])

    def _training_step(self, share: float, module: Any, item: Item) -> tuple[Tensor, Left]:
        data = item.data if "on_train_batch_start" in self._hooks else self._transferred(item.data)
        with self.logs.apart("training_step", data) as left:
            output = module.training_step(data, item.number) if self._takes_number else module.training_step(data)
        loss = output.get("loss", output) if isinstance(output, Mapping) else output
        if not isinstance(loss, Tensor | None):
            raise ToolkitError("training_step must return a tensor, a dict with one under 'loss', or None.")
        if "on_train_batch_end" in self._hooks and item.device == 0:
            left.ending = {"loss": output} if isinstance(output, Tensor) else dict(output or {}), data, item.number
        if loss is None:  # no parameter gets a gradient, so the optimizer passes over all
            loss = torch.zeros((), device=self._run.device, requires_grad=True)
        return loss if share == 1 else loss * share, left

    def _step_schedules(self, interval: str, count: int, on_plateau: bool) -> None:
        for config in self.lr_scheduler_configs:
            if (config.interval, config.reduce_on_plateau) != (interval, on_plateau) or count % config.frequency:
                continue
            if not on_plateau:
                self.lightning_module.lr_scheduler_step(config.scheduler, None)
            elif config.monitor in self.logs.latest:
                self.lightning_module.lr_scheduler_step(config.scheduler, self.callback_metrics[config.monitor])
            elif config.strict:
                raise ToolkitError(
                    f"ReduceLROnPlateau monitors '{config.monitor}', which was not logged. Choose one of: "
                    f"{', '.join(self.logs.latest)}."
                )

    def _end_epoch(self) -> None:
        """Early stopping comes last, to see what the module logs."""
        stoppers = [each for each in self._called if isinstance(each, self._library.callbacks.EarlyStopping)]
        self.logs.reduce_epoch(True)
        self._call_everywhere("on_train_epoch_end", callbacks=[each for each in self._called if each not in stoppers])
        self.logs.reduce_epoch(True)
        for stopper in stoppers:
            stopper.on_train_epoch_end(self, self.lightning_module)
        if self.is_last_batch:
            self._step_schedules("epoch", self.current_epoch + 1, on_plateau=True)
        self._require_the_monitored_metric()
        self.logs.reset_epoch(True)
        self.current_epoch += 1

    def _require_the_monitored_metric(self) -> None:
        """Or the last weights would pass for the best."""
        monitor, is_due = self.logs.best_by, self.val_dataloaders is None or self._has_validated
        if monitor and is_due and monitor not in self.logs.latest:
            raise ToolkitError(
                f"ModelCheckpoint monitors '{monitor}', which was not logged. Choose one of: "
                f"{', '.join(self.logs.latest)}."
            )

    def _may_stop(self) -> bool:
        return (
            self.should_stop
            and self.current_epoch >= (self.min_epochs or 0)
            and self.global_step >= (self.min_steps or 0)
        )

    def _end(self) -> None:
        if self._run.mode == "train":
            if self._epochs.place:  # only now, so that a resume with more steps goes on within the epoch
                self._end_epoch()
            self._call_everywhere("on_train_end")
        elif self._run.mode == "eval" and self.val_dataloaders is not None:
            self._validate()
        self._record(is_rated=True)
        for keeper in self.checkpoint_callbacks:
            keeper.best_model_path = InTheRecord("best" if keeper.monitor else "last")
        self._call_everywhere("on_fit_end")
        self._tear_down()

    def _validate(self) -> None:
        self.state.stage = "validate"
        self._evaluate("validation", self.val_dataloaders, self.limit_val_batches)
        self.state.stage, self._has_validated = "train", True

    def _evaluate_alone(self, stage: str, model: Any, given: Any, ckpt_path: Any, datamodule: Any) -> _Found:
        if ckpt_path not in (None, "best", "last") and not isinstance(ckpt_path, InTheRecord):
            refuse("toolkit.lightning", [f"ckpt_path={ckpt_path} is not supported. Use toolkit eval, or pass 'best'."])
        if hasattr(given, "test_dataloader"):
            given, datamodule = None, given
        self._attach(self.lightning_module if model is None else model, datamodule)
        if not self.can(stage, given):
            raise ToolkitError(f"There is no {stage}_step, or no data for it.")
        # Lightning's "best" is that of the first ModelCheckpoint, which without a monitor is the last.
        means_best = ckpt_path == "best" or (ckpt_path is None and model is None)
        if ckpt_path == InTheRecord("best") or (means_best and getattr(self.checkpoint_callback, "monitor", None)):
            self._run.load_best()
        self.state.stage = "validate" if stage == "validation" else stage
        self._set_up(self.state.stage)
        if "optimizers" not in vars(self):
            self.lightning_module.to(self._run.device)
        loaders, short = self._loaders(stage, given), "val" if stage == "validation" else stage
        setattr(self, f"{short}_dataloaders", loaders)
        found = self._evaluate(stage, loaders, getattr(self, f"limit_{short}_batches"))
        self._record()
        self._tear_down()
        return found

    def _evaluate(self, stage: str, loaders: Any, limit: float, most: int | None = None) -> _Found:
        module, loaders, outputs = self.lightning_module, as_list(loaders), []
        modes = [(part, part.training) for part in module.modules()]
        with torch.no_grad():
            getattr(module, f"on_{stage}_model_eval")()
            self._call_everywhere(f"on_{stage}_start")
            self._call_everywhere(f"on_{stage}_epoch_start")
            for number, loader in enumerate(loaders):
                evaluate = partial(self._evaluation_step, stage, number if len(loaders) > 1 else None)
                lefts = self._run.map(self._for_step(stage, evaluate), one_pass(loader, limit, most))
                for left in lefts:
                    self.logs.apply(f"{stage}_step", False, [left])
                outputs.append([left.prediction for left in lefts])
            self.logs.reduce_epoch(False)
            self._call_everywhere(f"on_{stage}_epoch_end")
            found = self.logs.reduce_epoch(False)
            self._call_everywhere(f"on_{stage}_end")
            self.logs.reset_epoch(False)
        if f"on_{stage}_model_train" in self._module_hooks:
            getattr(module, f"on_{stage}_model_train")()
        else:
            for part, mode in modes:
                part.training = mode
        return _Found(found, outputs)

    def _evaluation_step(self, stage: str, dataloader: int | None, item: Item) -> Left:
        data, step = self._transferred(item.data, dataloader or 0), getattr(self.lightning_module, f"{stage}_step")
        which = [] if dataloader is None else [dataloader]
        with self.logs.apart(f"{stage}_step", data, dataloader) as left:
            self._call(f"on_{stage}_batch_start", data, item.number, *which)
            output = step(data, item.number, *which) if _takes(step, 2 + len(which)) else step(data, *which)
            self._call(f"on_{stage}_batch_end", output, data, item.number, *which)
        if stage == "predict":
            left.prediction = self._library.utilities.move_data_to_device(output, "cpu")
        return left

    def _for_step(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """So that the run's messages quote the module's step, and not the call of `fit`."""
        return update_wrapper(function, getattr(self.lightning_module, f"{stage}_step"), assigned=(), updated=())

    def _record(self, is_rated: bool = False) -> None:
        row, self.logs.row = self.logs.row, {}
        for keeper in self.checkpoint_callbacks if is_rated and self.logs.best_by in row else ():
            note_score(keeper, row)
        self._run.log(row)


def _takes(step: Any, count: int) -> bool:
    """A step may leave out the batch's number."""
    parameters = inspect.signature(step).parameters.values()
    return len(parameters) >= count or any(each.kind is each.VAR_POSITIONAL for each in parameters)


def _clip_values(bound: float, optimizer: torch.optim.Optimizer, *_: Any) -> None:
    torch.nn.utils.clip_grad_value_([each for group in optimizer.param_groups for each in group["params"]], bound)
