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
    """One experiment, as one rank sees it. Every rank runs the same code and must make the same calls."""

    config: DictConfig
    _config: RunConfig

    def __init__(self, context: Context, state: RunState) -> None:
        job, world = context.job, context.world
        self.dir = Path(job.run_dir)
        self.output_dir = Path(job.output_dir)
        self.mode, self.debug = job.mode, job.debug
        self.device: torch.device = world.device
        self.is_main = world.rank == 0
        self._context, self._state, self._loop = context, state, Loop(context, state)
        self._secrets = Secrets.named_by(job.config)
        self._calls: Counter[tuple[object, ...]] = Counter()
        self._picture_log = PictureLog(context)

    @property
    def rank(self) -> int:
        self._context.own_seed.note_rank(caller())
        self._context.plugins.tell("asked", "rank", caller())
        return self._context.world.rank

    @property
    def world_size(self) -> int:
        self._context.plugins.tell("asked", "world_size", caller())
        return self._context.world.size

    @property
    def step(self) -> int:
        """0 before the first loop, then the current step, or the last or restored one. It counts through all loops."""
        return self._loop.step

    @property
    def repeating(self) -> bool:
        """True in a replay, in the steps after a stop, and where a resume runs the code between two loops again."""
        loop = self._loop
        catches_up = self.mode == TRAIN and loop.phase == AFTER and loop.loops.is_skipped
        return self._context.job.replay is not None or loop.stop.has_saved or catches_up

    def settings(self, declared: type[T]) -> T:
        """An instance of a dataclass or pydantic model, filled from the config and checked against its types."""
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
        """Move `model` to the device, and make its optimizer and schedule. `clip` bounds the gradient's norm.

        `model` may be a function that builds it, so that ranks which shard it need not all hold it at once.
        With `closure`, the optimizer's `step` gets one. An optimizer whose `step` requires it gets one in any case.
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
        """An endless stream of batches. `batch_size` is global; ranks share out its micro-batches.

        A data set with `__len__` and `__getitem__` is shuffled unless `shuffle=False`, or drawn with replacement
        by `weights`. Any other iterable is a stream, and keeps its order.
        In place of the sizes, `batches` may give each epoch's lists of indices, as a batch sampler does. Each list is
        a micro-batch, and `micro_batches` of them make a batch.
        `workers` (for each rank) and `prefetch` (in batches) default to the config's, and cannot change a result.
        """
        self._require_set_up("run.loader")
        context, name = self._context, f"loader {len(self._state.loaders) + 1}"
        sizes = Sizes(
            batch_size, micro_batch_size, 1 if batches is not None and micro_batches is None else micro_batches
        )
        workers = 0 if context.job.keeps_terminal else context.keys.workers if workers is None else workers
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
        """Checkpoint dicts, and objects with `state_dict` and `load_state_dict`. Keep them equal on all ranks."""
        self._require_set_up("run.track")
        for name, thing in named.items():
            self._state.add(name, thing)

    def keep(self, name: str, make: Callable[[], T], *, inherit: bool = True) -> T:
        """A JSON value that the weights depend on. Rank 0 makes it once, and each checkpoint passes it on.

        With `inherit=False`, a run that only starts from these weights makes its own.
        """
        self._require_set_up("run.keep")
        value: T = self._state.kept.keep(name, make, inherit)
        return value

    def record_data(self, path: str | Path) -> None:
        """Hash a file or folder that is read during training, and that does not lie under `data.root`."""
        self._require_set_up("run.record_data")
        if not Path(path).exists():
            raise ToolkitError(f"The data '{path}' does not exist. Check the path; it counts from {Path.cwd()}.")
        self._context.plugins.tell("named_data", Path(path).absolute())

    def steps(self, total: int) -> Steps:
        """Count from 1, or from a checkpoint, to `total`. Under eval and predict, restore and yield nothing.

        Loops may follow one another. A resume skips those that are over, and runs the code between them again.
        """
        self._context.require_all_ranks("run.steps")
        whole(0).check("steps", total)
        self._config.close()
        return Steps(partial(self._loop.steps, total), total if self.mode == TRAIN else 0)

    def log(self, metrics: Mapping[str, Any] | None = None, /, *, prefix: str = "", **more: Any) -> None:
        """Record numbers, text or pictures for this step. Rank 0's values are the ones kept."""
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
        """Show a notice, as the run shows its own. Only rank 0's counts."""
        self._context.notify(text)

    def map(
        self, fn: Callable[[Any], T], items: Any, *, batch_size: int | None = None, collate: Collate | None = None
    ) -> list[T]:
        """`fn` of each item, without gradients and spread over the ranks. Every rank gets all results, in order.

        `items` is a sequence or data set, or `next(loader)`, whose items are its micro-batches. With
        `batch_size`, `fn` gets that many items at a time, collated. Changes to buffers are discarded.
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
        """After the loop, give the models and tracked modules the best checkpoint's weights. Returns its step."""
        self._context.require_all_ranks("run.load_best")
        return self._loop.load_best()

    def whole_weights(self) -> AbstractContextManager[None]:
        """Marks a stretch that reads or edits weights on all ranks. Sharded ones are gathered on use in any case."""
        self._context.require_all_ranks("run.whole_weights")
        return nullcontext()

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Rank 0 runs the block, for as long as it takes, and then the others do. It may fill a cache for them."""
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
