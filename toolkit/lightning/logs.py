"""`self.log`, and the lists that a step appends to. A step runs on one rank, so it hands both back for all to apply."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from toolkit import ToolkitError

_REDUCTIONS: dict[str, Callable[[list[float]], float]] = {
    "mean": lambda values: math.fsum(values) / len(values),
    "sum": math.fsum,
    "min": min,
    "max": max,
}
# A larger dict is a table of the module's, such as a vocabulary, and too slow to look through in each step.
_MOST_KEYS = 256
# To a list: its holder's number, the attribute, and the key if that is a dict.
_Path = tuple[Any, ...]
_OF_A_LOGGER = {
    "experiment",
    "log_dir",
    "log_hyperparams",
    "log_image",
    "log_metrics",
    "log_table",
    "save_dir",
    "watch",
}


class Entry(NamedTuple):
    """One call of `self.log`. For a torchmetrics metric, `value` is that of the last batch, if it has one."""

    name: str
    suffix: str
    value: Any
    metric: str | None
    on_step: bool
    on_epoch: bool
    reduction: str
    weight: float
    is_recorded: bool

    def names(self, fork: str) -> tuple[str, str]:
        """The plain name, and the one in the record."""
        return self.name + self.suffix, self.name + (fork if self.on_step and self.on_epoch else "") + self.suffix


@dataclass
class Left:
    """What one batch leaves behind."""

    entries: list[Entry] = field(default_factory=list)
    appended: dict[_Path, list[Any]] = field(default_factory=dict)
    # The arguments of on_train_batch_end, where that needs them.
    ending: tuple[Any, ...] = ()
    prediction: Any = None


class _Scope(NamedTuple):
    """Where `self.log` is being called from."""

    hook: str
    entries: list[Entry]
    batch: Any
    dataloader: int | None


class Logs:
    def __init__(
        self, module: Any, holders: list[Any], batch_size_of: Callable[[Any], int], best_by: str | None
    ) -> None:
        self.best_by = best_by
        self._module, self._holders, self._batch_size_of = module, holders, batch_size_of
        self._metrics: dict[str, Any] = {}
        self._scope: _Scope | None = None
        # For training and for evaluation, by hook and name: the last entry, a total, and the sum of its weights.
        self._totals: dict[bool, dict[tuple[str, str], tuple[Entry, float, float]]] = {True: {}, False: {}}
        # What callbacks can monitor, and what is waiting for the record.
        self.latest: dict[str, float] = {}
        self.row: dict[str, float] = {}

    def find_metrics(self) -> None:
        self._metrics = {name: each for name, each in self._module.named_modules() if hasattr(each, "compute")}

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """As `LightningModule.log`. Every value is that of all devices, as with `sync_dist`."""
        if (scope := self._scope) is None:
            raise ToolkitError(f"self.log('{name}') came outside the module's steps and hooks. Use run.log there.")
        is_by_step = scope.hook.startswith(("training_step", "on_train_batch"))
        on_step, on_epoch = is_by_step if on_step is None else on_step, not is_by_step if on_epoch is None else on_epoch
        reduction = str(getattr(reduce_fx, "__name__", reduce_fx)).lower().replace("avg", "mean")
        if reduction not in _REDUCTIONS:
            raise ToolkitError(f"self.log('{name}') has reduce_fx={reduction}, but takes mean, sum, min or max.")
        metric = None
        if isinstance(value, nn.Module):
            metric, value = self._name_of(name, value), getattr(value, "_forward_cache", None) if on_step else None
        elif not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
            raise ToolkitError(f"self.log('{name}') takes one number or a torchmetrics metric. Log a mean.")
        if batch_size is None and scope.batch is not None and on_epoch and reduction == "mean" and metric is None:
            batch_size = self._batch_size_of(scope.batch)
        suffix = f"/dataloader_idx_{scope.dataloader}" if add_dataloader_idx and scope.dataloader is not None else ""
        value = value.detach().clone() if isinstance(value, Tensor) else value
        weight = 1 if batch_size is None else batch_size
        scope.entries.append(
            Entry(name, suffix, value, metric, on_step, on_epoch, reduction, weight, logger is not False)
        )

    @contextmanager
    def within(self, hook: str, batch: Any = None, dataloader: int | None = None) -> Iterator[list[Entry]]:
        outer, self._scope = self._scope, _Scope(hook, [], batch, dataloader)
        try:
            yield self._scope.entries
        except AttributeError as error:
            if error.obj is None and error.name in _OF_A_LOGGER:
                error.add_note(
                    f"If {hook} uses self.logger: that is None here, as under Trainer(logger=False). Give numbers to "
                    "self.log. Append a picture to a list, and give it to self.trainer.run.log at the epoch's end."
                )
            raise
        finally:
            self._scope = outer

    @contextmanager
    def apart(self, hook: str, batch: Any, dataloader: int | None = None) -> Iterator[Left]:
        """A stretch that runs on one rank. What it appends to lists is taken off them again."""
        containers = list(self._containers())
        lengths = {path: (each, len(each)) for path, each in _lists_in(containers)}
        with self.within(hook, batch, dataloader) as entries:
            yield (left := Left(entries))
        for path, each in list(_lists_in(containers)):
            if path not in lengths:
                left.appended[path] = dict(containers)[path[:2]].pop(path[2])
            elif lengths[path][0] is each and len(each) > (length := lengths[path][1]):
                left.appended[path], each[length:] = each[length:], []

    def apply(self, hook: str, is_training: bool, by_device: list[Left]) -> None:
        """What the devices left behind with one batch each."""
        at_once: dict[tuple[str, str], list[tuple[Entry, float]]] = {}
        totals = self._totals[is_training]
        for left in by_device:
            for path, items in left.appended.items():
                holder = vars(self._holders[path[0]])[path[1]]
                (holder.setdefault(path[2], []) if len(path) == 3 else holder).extend(items)
            last = {}
            for entry in left.entries:
                value = math.nan if entry.value is None else float(entry.value)
                if entry.on_step and entry.value is not None:
                    last[entry.names("_step")] = entry, value
                if entry.on_epoch or entry.metric is not None:  # the epoch's end resets any metric that was logged
                    key = hook, entry.name + entry.suffix
                    totals[key] = _added(totals.get(key), entry, value)
            for names, pair in last.items():
                at_once.setdefault(names, []).append(pair)
        for names, pairs in at_once.items():
            entry = pairs[0][0]
            self._publish(entry, names, _REDUCTIONS[entry.reduction]([value for _, value in pairs]), is_training)

    def monitored(self) -> dict[str, float]:
        """`latest`, with what the running hook has logged so far."""
        entries = self._scope.entries if self._scope else []
        return self.latest | {each.name + each.suffix: float(each.value) for each in entries if each.value is not None}

    def reduce_epoch(self, is_training: bool) -> dict[str, float]:
        found = {}
        for entry, total, weights in self._totals[is_training].values():
            if not entry.on_epoch:
                continue
            if entry.metric is not None:
                total = self._computed(entry.name, entry.metric)
            elif entry.reduction == "mean":
                total = total / weights if weights else math.nan
            self._publish(entry, names := entry.names("_epoch"), total)
            found[names[1]] = total
        return found

    def reset_epoch(self, is_training: bool) -> None:
        for entry, _, _ in self._totals[is_training].values():
            if entry.metric is not None:
                self._module.get_submodule(entry.metric).reset()
        self._totals[is_training] = {}

    def _publish(self, entry: Entry, names: tuple[str, str], value: float, is_monitored: bool = True) -> None:
        if is_monitored:
            self.latest |= dict.fromkeys(names, value)
        if entry.is_recorded:
            self.row[names[1]] = value
        # The run chooses its best checkpoint by the record, where the name may have a suffix or be left out.
        if self.best_by in names and (names[1] == self.best_by or not names[1].startswith(f"{entry.name}_step")):
            self.row[self.best_by] = value

    def _computed(self, name: str, metric: str) -> float:
        value = self._module.get_submodule(metric).compute()
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise ToolkitError(f"The metric that is logged as '{name}' does not compute one number. Log its parts.")
        return float(value)

    def _name_of(self, name: str, metric: Any) -> str:
        if not any(each is metric for each in self._metrics.values()):
            self.find_metrics()
        if path := next((path for path, each in self._metrics.items() if each is metric), None):
            return path
        raise ToolkitError(f"The metric that is logged as '{name}' must be an attribute of the module.")

    def _containers(self) -> Iterator[tuple[_Path, Any]]:
        for number, holder in enumerate(self._holders):
            for name, value in vars(holder).items():
                if type(value) is list or (type(value) in (dict, defaultdict) and len(value) <= _MOST_KEYS):
                    yield (number, name), value


def _lists_in(containers: list[tuple[_Path, Any]]) -> Iterator[tuple[_Path, list[Any]]]:
    for path, container in containers:
        if type(container) is list:
            yield path, container
        else:
            yield from (((*path, key), each) for key, each in container.items() if type(each) is list)


def log_through_trainer(module: Any, *arguments: Any, **options: Any) -> None:
    """It stands in for a module's `log`, and holds nothing but the module, so that one can still be copied."""
    logs = getattr(module._trainer, "logs", None)  # a copy has no trainer
    (logs.log if logs else partial(type(module).log, module))(*arguments, **options)


def _added(so_far: tuple[Entry, float, float] | None, entry: Entry, value: float) -> tuple[Entry, float, float]:
    entry, weight = entry._replace(value=None), float(entry.weight)
    if entry.reduction == "mean":
        _, total, weights = so_far or (entry, 0.0, 0.0)
        return entry, total + value * weight, weights + weight
    return entry, _REDUCTIONS[entry.reduction]([so_far[1], value]) if so_far else value, 0.0
