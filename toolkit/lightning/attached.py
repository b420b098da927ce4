"""What a module and its callbacks find as `trainer`, and how their hooks are called."""

from collections.abc import Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from toolkit import Run, ToolkitError
from toolkit.adapters.refusing import overridden, refuse
from toolkit.lightning import allowed
from toolkit.lightning.logs import Left, Logs, log_through_trainer

_TRANSFERS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_LOADERS = {"validation": "val_dataloader"} | {each: f"{each}_dataloader" for each in ("train", "test", "predict")}


class Attached:
    """The module holds it, so the run saves all of it that the loop changes, with the callbacks and the schedules."""

    logger = progress_bar_callback = ckpt_path = None
    fast_dev_run = interrupted = False

    def __init__(self, run: Run, **options: Any) -> None:
        self._run, self._options = run, options
        given = {name: value for name, value in options.items() if value is not None}
        vars(self).update({name: given.get(name, default) for name, default in allowed.OPTIONS.items()})
        self.check_val_every_n_epoch = options.get("check_val_every_n_epoch", 1)
        self.callbacks = as_list(options.get("callbacks"))
        self.num_devices = allowed.count_devices(options.get("devices"))
        self.precision = {own: name for name, own in allowed.PRECISIONS.items()}[run.config.precision]
        self.log_dir = self.default_root_dir = str(run.output_dir)
        self.is_global_zero = run.is_main
        self.current_epoch = self.global_step = 0
        self.should_stop = self.is_last_batch = False
        self.loggers: list[Any] = []
        self.state = SimpleNamespace(fn=None, stage=None)
        self.lightning_module: Any = None
        self.datamodule: Any = None

    def __getattr__(self, name: str) -> Any:
        raise _Missing(f"The trainer of toolkit.lightning has no '{name}'. The page on Lightning lists what it has.")

    run = property(lambda self: self._run)
    model = property(lambda self: self.lightning_module)
    world_size = property(lambda self: self.num_devices * self.num_nodes)
    global_rank = local_rank = property(lambda self: self._run.rank)
    training = property(lambda self: self.state.stage == "train")
    validating = property(lambda self: self.state.stage == "validate")
    sanity_checking = property(lambda self: self.state.stage == "sanity_check")
    testing = property(lambda self: self.state.stage == "test")
    predicting = property(lambda self: self.state.stage == "predict")
    evaluating = property(lambda self: self.validating or self.testing)
    checkpoint_callbacks = property(lambda self: self._callbacks_of("ModelCheckpoint"))
    checkpoint_callback = property(lambda self: next(iter(self.checkpoint_callbacks), None))
    early_stopping_callback = property(lambda self: next(iter(self._callbacks_of("EarlyStopping")), None))
    strategy = property(lambda self: _Strategy(self))

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        return {name: torch.tensor(value, device="cpu") for name, value in self.logs.monitored().items()}

    logged_metrics = callback_metrics

    def can(self, stage: str, given: Any = None) -> bool:
        """Whether there is a step and data for `validation`, `test` or `predict`, whose default step is `forward`."""
        has_a_step = stage == "predict" or f"{stage}_step" in self._module_hooks
        return has_a_step and (given is not None or self._owner_of(_LOADERS[stage]) is not None)

    def _attach(self, module: Any, datamodule: Any) -> None:
        library = self._library = allowed.library_of(module)
        if self.lightning_module not in (None, module):
            raise ToolkitError("A trainer of toolkit.lightning serves one module. Make another for this one.")
        if not isinstance(datamodule, library.LightningDataModule | None):
            raise ToolkitError(
                f"The datamodule is {type(datamodule).__name__}, and no LightningDataModule. Pass a DataLoader as "
                "train_dataloaders= or val_dataloaders=."
            )
        self.datamodule = self.datamodule if datamodule is None else datamodule
        objections = allowed.objections_to_hooks(library, module, self.datamodule)
        if self.lightning_module is None:
            self.lightning_module, module.trainer = module, self
            own = as_list(module.configure_callbacks())
            self.callbacks = [each for each in self.callbacks if type(each) not in map(type, own)] + own
            objections += allowed.objections_to_options(self._run, library, self._options)
            objections += [
                why for each in self.callbacks for why in allowed.objections_to_callback(self._run, library, each)
            ]
            self._called = [each for each in self.callbacks if not allowed.is_replaced(library, each)]
            best_by = next((each.monitor for each in self.checkpoint_callbacks if each.monitor), None)
            self.logs = Logs(module, [module, *self._called], library.utilities.data.extract_batch_size, best_by)
        refuse("toolkit.lightning", objections)
        self._module_hooks = overridden(module, library.LightningModule)
        self._data_hooks = (
            set() if self.datamodule is None else overridden(self.datamodule, library.LightningDataModule)
        )
        self._hooks = self._module_hooks.union(*(overridden(each, library.Callback) for each in self._called))
        self._transfers = [(name, owner) for name in _TRANSFERS if (owner := self._owner_of(name)) is not None]

    def _set_up(self, function: str) -> None:
        self.state.fn, module = function, self.lightning_module
        owners = [each for each in (self.datamodule, module) if each is not None]
        owners[0].trainer = self
        with self._run.main_first():
            for owner in owners if self._run.is_main else ():
                owner.prepare_data()
        self._call_all("setup", function)
        module.configure_model()
        for part in module.modules():
            if isinstance(part, self._library.LightningModule):
                part.trainer, part.log = self, partial(log_through_trainer, part)
        self.logs.find_metrics()

    def _tear_down(self) -> None:
        self._call_all("teardown", self.state.fn)
        self.state.stage = None
        for part in self.lightning_module.modules():
            if isinstance(part, self._library.LightningModule):
                vars(part).pop("log", None)

    def _call_all(self, hook: str, function: str) -> None:
        if self.datamodule is not None:
            getattr(self.datamodule, hook)(stage=function)
        for callback in self._called:
            getattr(callback, hook)(self, self.lightning_module, stage=function)
        getattr(self.lightning_module, hook)(stage=function)

    def _call(self, hook: str, *arguments: Any, callbacks: list[Any] | None = None) -> Any:
        """The callbacks' and then the module's."""
        if hook not in self._hooks:
            return None
        for callback in self._called if callbacks is None else callbacks:
            getattr(callback, hook)(self, self.lightning_module, *arguments)
        return getattr(self.lightning_module, hook)(*arguments) if hook in self._module_hooks else None

    def _call_everywhere(
        self, hook: str, *arguments: Any, batch: Any = None, callbacks: list[Any] | None = None
    ) -> Any:
        """On all ranks, so what it logs applies at once."""
        with self.logs.within(hook, batch) as entries:
            answer = self._call(hook, *arguments, callbacks=callbacks)
        self.logs.apply(hook, self.training, [Left(entries)])
        return answer

    def _transferred(self, batch: Any, dataloader: int = 0) -> Any:
        for name, owner in self._transfers:
            device = [self._run.device] if name == "transfer_batch_to_device" else []
            batch = getattr(owner, name)(batch, *device, dataloader)
        return batch

    def _loaders(self, stage: str, given: Any) -> Any:
        owner = self._owner_of(_LOADERS[stage])
        loaders = given if given is not None or owner is None else getattr(owner, _LOADERS[stage])()
        if isinstance(loaders, self._library.utilities.CombinedLoader):
            refuse("toolkit.lightning", [f"{_LOADERS[stage]} gives a CombinedLoader. Give plain dataloaders."])
        return loaders

    def _owner_of(self, hook: str) -> Any:
        if hook in self._data_hooks:
            return self.datamodule
        return self.lightning_module if hook in self._module_hooks else None

    def _callbacks_of(self, kind: str) -> list[Any]:
        return [each for each in self.callbacks if type(each).__name__ == kind]


class _Missing(ToolkitError, AttributeError):
    """Shown without a traceback, and still an answer to `hasattr`."""


class _Strategy:
    """Every rank has the values of the whole batch, so there is nothing to exchange."""

    def __init__(self, trainer: Attached) -> None:
        self._trainer, self.root_device = trainer, trainer._run.device

    @property
    def _lightning_optimizers(self) -> Any:
        return self._trainer.optimizers

    def barrier(self, name: str | None = None) -> None:
        with self._trainer._run.main_first():
            pass

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._trainer.world_size > 1:
            raise ToolkitError(
                "self.all_gather is not supported with several devices. Remove it: in the epoch's hooks, the module's "
                "lists and metrics hold the values of all devices."
            )
        return tensor


def as_list(given: Any) -> list[Any]:
    """One thing, several or none. A dict's values count as several."""
    if isinstance(given, Mapping):
        return list(given.values())
    return [] if given is None else list(given) if isinstance(given, Sequence) else [given]
