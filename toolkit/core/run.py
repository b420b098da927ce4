"""The object that an experiment's `main` gets."""

import json
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn

from toolkit.config.keys import Config
from toolkit.config.secrets.hiding import Secrets
from toolkit.config.validate import whole
from toolkit.core.checkpoint.kept import as_json
from toolkit.core.checkpoint.state import RunState
from toolkit.core.context import Context
from toolkit.core.data.indexed import IndexedLoader, is_indexed
from toolkit.core.data.listed import ListedLoader
from toolkit.core.data.loader import Collate, Loader, Sizes
from toolkit.core.data.mapping import Mapped
from toolkit.core.data.stream import StreamLoader
from toolkit.core.loop import AFTER, BEFORE, DURING, Loop
from toolkit.core.loops import BeyondTheCheckpoint
from toolkit.core.picture_log import PictureLog
from toolkit.core.run_config import RunConfig
from toolkit.core.steps import Steps
from toolkit.core.update.learner import Learner, OptimizerFactory, ScheduleFactory
from toolkit.core.update.model import ModelFactory
from toolkit.errors import ToolkitError
from toolkit.protocol.job import TRAIN
from toolkit.record.metrics import LOOP, storable
from toolkit.system.cpython import caller

T = TypeVar("T")


class Run:
    """The argument of your function. Every rank runs that function, and must make the same calls in the same order."""

    config: DictConfig
    """The resolved config. It is read-only, and slow to read, so take values out of it before the loop."""
    _config: RunConfig

    def __init__(self, context: Context, state: RunState) -> None:
        job, world = context.job, context.world
        self.dir = Path(job.run_dir)
        """The run's folder."""
        self.output_dir = Path(job.output_dir)
        """The place for your own files: `output/`, or a new folder in it under `eval` and `predict`."""
        self.mode = job.mode
        """`train`, `eval` or `predict`."""
        self.debug = job.debug
        """Whether this is a run of `toolkit train --debug`."""
        self.device: torch.device = world.device
        """This rank's device."""
        self.is_main = world.rank == 0
        """Whether this is rank 0, which alone should write files."""
        self._context, self._state, self._loop = context, state, Loop(context, state)
        self._secrets = Secrets.named_by(job.config)
        self._calls: Counter[tuple[object, ...]] = Counter()
        self._picture_log = PictureLog(context)

    @property
    def rank(self) -> int:
        """This rank's number, from 0."""
        self._context.own_seed.note_rank(caller())
        self._context.plugins.tell("asked", "rank", caller())
        return self._context.world.rank

    @property
    def world_size(self) -> int:
        """The number of ranks. A program that reads it is `repeatable` until `toolkit reproduce` passes."""
        self._context.plugins.tell("asked", "world_size", caller())
        return self._context.world.size

    @property
    def step(self) -> int:
        """The current, last or restored step, counted through all loops. It is 0 before the first."""
        return self._loop.step

    @property
    def repeating(self) -> bool:
        """Whether this work also runs at another time: in a replay, after a stop, or between loops in a resume."""
        loop = self._loop
        catches_up = self.mode == TRAIN and loop.phase == AFTER and loop.loops.is_skipped
        return self._context.job.replay is not None or loop.stop.has_saved or catches_up

    def settings(self, declared: type[T]) -> T:
        """An instance of a dataclass or pydantic model, filled from the config and checked against its types.

        A nested class takes a section, which may hold only the keys that it declares. Text is never taken for a number.
        For a rule that joins several keys, raise `ValueError` in `__post_init__` or a validator.
        """
        from toolkit.config.settings import read_settings  # pydantic takes a while to import

        return read_settings(declared, cast(Config, OmegaConf.to_container(self.config)))

    def learner(
        self,
        name: str,
        model: nn.Module | ModelFactory,
        optimizer: OptimizerFactory,
        *,
        schedule: ScheduleFactory | None = None,
        clip: float | None = None,
        closure: bool = False,
    ) -> Learner:
        """Move `model` to the device, and make its optimizer and schedule. `name` names its weights in checkpoints.

        `model` may be a function that builds it, so that ranks which shard it need not all hold it at once. `optimizer`
        gets the parameters, and returns an optimizer or a list of them. `schedule` gets the optimizer, and returns what
        is stepped after each update. `clip` bounds the gradient's norm. With `closure`, an optimizer whose closure is
        optional gets one too.
        """
        self._require_set_up("run.learner")
        if not self._state.learners and self._loop.phase == BEFORE:
            self._context.take_own_seed("run.learner")
        learner = Learner(self._context, name, model, optimizer, schedule, clip, closure, self._state.learners.values())
        self._state.add(name, learner)
        return learner

    def loader(
        self,
        dataset: Any,
        batch_size: int | None = None,
        micro_batch_size: int | None = None,
        *,
        batches: Iterable[Any] | Callable[[int], Iterable[Any]] | None = None,
        micro_batches: int | None = None,
        shuffle: bool | None = None,
        weights: Any = None,
        collate: Collate | None = None,
        workers: int | None = None,
        prefetch: int | None = None,
    ) -> Loader:
        """An endless source of batches. `batch_size` counts the samples of all ranks, which share its micro-batches.

        A dataset with `__len__` and `__getitem__` is shuffled unless `shuffle=False`, or drawn with replacement by
        `weights`. Any other iterable is a stream, and keeps its order. `collate` makes a micro-batch of a list of
        samples. `workers` and `prefetch` default to the config's.

        In place of the two sizes, `batches` takes a batch sampler, or a function from an epoch's number to its lists of
        indices. Each list is a micro-batch, and `micro_batches` of them make a batch.
        """
        self._require_set_up("run.loader")
        context, name = self._context, f"loader {len(self._state.loaders) + 1}"
        sizes = Sizes(
            batch_size, micro_batch_size, 1 if batches is not None and micro_batches is None else micro_batches
        )
        workers = 0 if context.job.loads_in_the_rank else context.keys.workers if workers is None else workers
        prefetch = context.keys.prefetch if prefetch is None else prefetch
        options: dict[str, Any] = {"collate": collate, "workers": workers, "prefetch": prefetch}
        loader: Loader
        if batches is not None:
            if shuffle or weights is not None:
                raise ToolkitError("batches= decides the order, so it takes neither shuffle=True nor weights.")
            loader = ListedLoader(context, name, dataset, sizes, batches, **options)
        elif isinstance(dataset, Iterable) and not is_indexed(dataset):
            if shuffle or weights is not None:
                raise ToolkitError("A stream comes in its own order, so it takes neither shuffle=True nor weights.")
            if workers:
                context.notify("A stream is read by each rank itself, without workers.")
            loader = StreamLoader(context, name, dataset, sizes, collate)
        else:
            loader = IndexedLoader(
                context, name, dataset, sizes, shuffle=shuffle is not False, weights=weights, **options
            )
        if loader.count < context.world.size:
            context.notify(
                f"A batch has {loader.count} micro-batches for {context.world.size} ranks, so some ranks will be idle."
            )
        self._state.loaders.append(loader)
        if batch_size is not None:
            context.batch_sizes = context.batch_sizes or (batch_size, loader.micro_batch_size)
        return loader

    def track(self, **named: Any) -> None:
        """Add dicts, modules, and objects with `state_dict` and `load_state_dict` to the checkpoints.

        The loop's variables are saved without this. Use it to give a module a weights file of its own, to count tensors
        in the digest, or to save a native object through a `state_dict` that you write.
        """
        self._require_set_up("run.track")
        for name, thing in named.items():
            self._state.add(name, thing)

    def keep(self, name: str, make: Callable[[], T], *, inherit: bool = True) -> T:
        """A value that the weights depend on, such as a vocabulary. It must fit JSON.

        Rank 0 calls `make` once, and whatever starts from a checkpoint gets the stored value, even on other data. With
        `inherit=False`, a run with `init_from` makes its own.
        """
        self._require_set_up("run.keep")
        value: T = self._state.kept.keep(name, make, inherit)
        return value

    def record_data(self, path: str | Path) -> None:
        """Hash all of a file or folder now, whether or not it is read. What is read is recorded in any case."""
        self._require_set_up("run.record_data")
        if not Path(path).exists():
            raise ToolkitError(f"The data '{path}' does not exist. Check the path; it counts from {Path.cwd()}.")
        self._context.plugins.tell("named_data", Path(path).absolute())

    def steps(self, total: int) -> Steps:
        """Yield the steps from 1, or from a checkpoint, to `total`. It restores, saves, and stops on a signal.

        A `break` saves the run and ends the loop for good. Under `eval` and `predict` it yields nothing.
        """
        self._context.require_all_ranks("run.steps")
        whole(0).check("steps", total)
        self._config.close()
        return Steps(partial(self._loop.steps, total), total if self.mode == TRAIN else 0)

    def log(self, metrics: Mapping[str, Any] | None = None, /, *, prefix: str = "", **more: Any) -> None:
        """Add numbers, text or pictures to this step's row of metrics. Rank 0's values are the ones kept.

        A picture is a PIL image, or a tensor or array of the shape (H, W), (C, H, W) or (H, W, C). A batch or a list
        becomes a grid. Its values are `uint8`, or run from 0 to 1, from -1 to 1, or from 0 to 255. Pictures go to
        `pictures/`, the report and the trackers, and no replay compares them.
        """
        self._context.require_all_ranks("run.log", unless_in="run.main_first")
        if not isinstance(metrics, Mapping | None):
            raise ToolkitError(f"run.log takes a dict, such as {{'loss': 0.5}}, but got {type(metrics).__name__}.")
        named = {f"{prefix}{name}": value for name, value in {**(metrics or {}), **more}.items()}
        is_plain = all(type(value) in (float, int) for value in named.values())
        named, pictures = (named, {}) if is_plain else self._picture_log.split(named)
        values = {name: self._loggable(name, value) for name, value in named.items()}
        loops = self._loop.loops
        is_other_step = "step" in values and values.pop("step") not in (self.step, self.step - loops.start)
        if is_other_step or "fingerprint" in values or (loops.ends and LOOP in values):
            raise ToolkitError(
                "'step', 'fingerprint' and, in a run of several loops, 'loop' are the record's own columns. Log yours "
                "under other names."
            )
        self._context.plugins.tell("logged", named, values)
        self._loop.log(values, pictures)

    def notify(self, text: str) -> None:
        """Show a notice once, and not once for each rank."""
        self._context.notify(text)

    def map(
        self, fn: Callable[[Any], T], items: Any, *, batch_size: int | None = None, collate: Collate | None = None
    ) -> list[T]:
        """Call `fn` on each item, without gradients and spread over the ranks. Every rank gets all results, in order.

        `items` is a sequence or dataset, or `next(loader)`, whose items are its micro-batches. With `batch_size`, `fn`
        gets that many items at a time, collated. Each item has its own random numbers, and changes to buffers are
        discarded.
        """
        self._context.require_all_ranks("run.map")
        with self._context.reading_weights():
            line = self._loop.phase + self._context.own_code.here()
            return Mapped(self._context, line, self._next_key("map"), fn, items, batch_size, collate).run()

    def broadcast(self, value: T) -> T:
        """Rank 0's `value` on every rank, so that all can act on it. It must fit JSON; an array becomes a list."""
        context, text = self._context, ""
        context.require_all_ranks("run.broadcast")
        phase, _, _, number = self._next_key("broadcast")
        if self.is_main:
            text = as_json("run.broadcast cannot send its value", value, default=_as_list)
            text = next(filter(None, context.plugins.tell("broadcasting", self.step, f"{phase} {number}", text)), text)
        rank_zeros: T = json.loads(context.world.gather("run.broadcast", text)[0])
        return rank_zeros

    def load_best(self) -> int:
        """After the loop, give the models and tracked modules the best checkpoint's weights. Returns its step.

        It changes neither the checkpoints nor the digest. If no step logged `checkpoint.best_metric`, the last weights
        stay. Under `eval` and `predict`, those that the command restored do.
        """
        self._context.require_all_ranks("run.load_best")
        return self._loop.load_best()

    def whole_weights(self) -> AbstractContextManager[None]:
        """A `with` block around reading or editing weights. It is optional: sharded ones are gathered on use."""
        self._context.require_all_ranks("run.whole_weights")
        return nullcontext()

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """A `with` block that rank 0 runs first, for as long as it takes, such as to fill a cache for the others."""
        context, key = self._context, self._next_key("main_first")
        with context.apart("run.main_first"), context.events.patient():
            context.streams.seed(*key)
            with context.disks.in_turn("run.main_first"):
                yield

    def _execute(self, main: Callable[["Run"], T]) -> T | None:
        """Run the experiment and complete its record."""
        self._config = RunConfig(self._context)
        self.config = self._context.config = self._config.values
        try:
            self._context.streams.seed(BEFORE)
            result = None
            with suppress(BeyondTheCheckpoint):
                result = main(self)
            self._config.close()
            self._loop.finish(result)
        except Exception:
            self._loop.abandon()
            raise
        for loader in self._state.loaders:
            loader.close()
        return result

    def _next_key(self, purpose: str) -> tuple[object, ...]:
        """Counted within the step, so that a resumed run needs no count from before."""
        moment = (self._loop.phase, self.step, purpose)
        if moment not in self._calls:
            self._calls = Counter({key: count for key, count in self._calls.items() if key[:2] == moment[:2]})
        self._calls[moment] += 1
        return (*moment, self._calls[moment])

    def _require_set_up(self, call: str) -> None:
        if self._loop.phase == DURING:
            raise ToolkitError(
                f"{call} came inside a run.steps loop, too late to be restored. Call it before the loop."
            )

    def _loggable(self, name: str, value: Any) -> Any:
        if hasattr(value, "shape") and all(size == 1 for size in value.shape):
            value = value.item()
        if isinstance(value, str):
            return self._secrets.hide(value)
        if not isinstance(value, numbers.Real | None):
            found = f"has the shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is {type(value).__name__}"
            raise ToolkitError(
                f"run.log takes numbers, text and pictures, but '{name}' {found}. Write it to run.output_dir."
            )
        return storable(value)


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds {type(value).__name__}")
    return value.tolist()
