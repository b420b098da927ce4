"""A script's `DataLoader` as a run's batches, with its own sampler, its collate function and its short last batch."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, default_collate

from toolkit import Batch, Run, ToolkitError


class Item(NamedTuple):
    """One batch of the script's, which is one micro-batch of the run's."""

    number: int
    # Of the devices that the script declares.
    device: int
    data: Any


class Step(NamedTuple):
    # Its micro-batches count alike, as the script's batches do, even if one is short.
    batch: Batch
    # Those of its batches within the epoch, as each device counts them.
    numbers: range


class Epochs:
    """Each step takes `accumulate` batches for each of `devices`, and the last step of an epoch takes what is left.

    A stream has no short steps, since the run reads it without a gap.
    """

    def __init__(self, run: Run, loader: Any, accumulate: int, devices: int = 1, limit: float = 1.0) -> None:
        _check(loader, devices)
        self._source, self._accumulate, self._devices = loader, accumulate, devices
        self.batches = limited(_batches_of_a_device(loader, devices), limit)
        if not self.batches:
            raise ToolkitError("The training dataloader gives no batch. Check its data, its limit and its drop_last.")
        self.steps = self.batches if self.batches == math.inf else math.ceil(self.batches / accumulate)
        self._is_stream, self._taken = isinstance(loader.dataset, IterableDataset), 0
        size, count = getattr(loader.batch_sampler, "batch_size", None), accumulate * devices
        options: dict[str, Any] = {"collate": _collate_of(loader), "workers": loader.num_workers or None}
        if self._is_stream:
            self._loader = run.loader(loader.dataset, (size or 1) * count, size or 1, **options)
        else:
            self._loader = run.loader(loader.dataset, batches=self._draw, micro_batches=count, **options)
        sized = f"{size * count} samples: {size} in a batch" if size else f"{count} batches: 1"
        run.notify(
            f"A step takes {sized} x {accumulate} accumulated x {devices} declared "
            f"device{'s' * (devices > 1)}. nproc does not change that."
        )
        if self.batches == math.inf:
            run.notify("The stream has no length, so all steps count as one epoch. If it ends, it starts again.")

    @property
    def place(self) -> int:
        """The steps taken in this epoch. The loader knows best, since a branch with other data starts it anew."""
        if self._is_stream:
            return int(self._taken % self.steps)
        return round(self._loader.epoch % 1 * self.batches) // self._accumulate

    def take(self) -> Step:
        first = self.place * self._accumulate
        numbers = range(first, first + self._accumulate)
        if self._is_stream:
            self._taken += 1
        else:
            numbers = numbers[: int(self.batches) - first]
            self._loader.micro_batches = len(numbers) * self._devices
        batch, devices = next(self._loader), self._devices
        items = {index: Item(first + index // devices, index % devices, data) for index, data in batch.own.items()}
        return Step(Batch(batch.count, items), numbers)

    def _draw(self, epoch: int) -> list[list[int]]:
        """Several devices get the samples as torch's `DistributedSampler` deals them out."""
        loader, devices, wanted = self._source, self._devices, int(self.batches) * self._devices
        samplers: list[Any] = [loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]
        for sampler in {id(each): each for each in samplers if hasattr(each, "set_epoch")}.values():
            sampler.set_epoch(epoch)
        if devices == 1:
            lists = _index_lists(loader, wanted)
        else:
            order = list(loader.sampler)
            order = list(itertools.islice(itertools.cycle(order), math.ceil(len(order) / devices) * devices))
            dealt = (BatchSampler(order[each::devices], loader.batch_size, loader.drop_last) for each in range(devices))
            lists = list(itertools.chain.from_iterable(zip(*dealt, strict=True)))[:wanted]
        if len(lists) < wanted:
            raise ToolkitError(
                f"The training sampler gave {len(lists)} batches in epoch {epoch}, but its length promised {wanted}. "
                "Have it give as many in each epoch."
            )
        return lists


class _Pass:
    """Each batch is loaded when it is asked for, as the `DataLoader` would load it."""

    def __init__(self, loader: Any, most: int | None) -> None:
        self._dataset, self._lists = loader.dataset, _index_lists(loader, most)
        self._collate = _collate_of(loader) or default_collate

    def __len__(self) -> int:
        return len(self._lists)

    def __getitem__(self, number: int) -> Item:
        indices, many = self._lists[number], getattr(self._dataset, "__getitems__", None)
        return Item(number, 0, self._collate(many(indices) if many else [self._dataset[each] for each in indices]))


def one_pass(loader: Any, limit: float = 1.0, most: int | None = None) -> Sequence[Item] | _Pass:
    """An evaluation's items for `run.map`. Each rank loads its own, unless the loader can only be iterated."""
    _refuse_a_share(loader)
    count = min(limited(_batches_of_a_device(loader, 1), limit), math.inf if most is None else most)
    most = None if count == math.inf else int(count)
    if _is_plain(loader) and not isinstance(loader.dataset, IterableDataset):
        return _Pass(loader, most)
    return [Item(number, 0, data) for number, data in enumerate(itertools.islice(loader, most))]


def limited(batches: float, limit: float) -> float:
    """A whole number is a count of batches, and a float is a share of them."""
    if isinstance(limit, int) or limit == 0:
        return min(batches, int(limit))
    if batches == math.inf and limit != 1:
        raise ToolkitError(f"A stream has no length to take {limit} of. Give the limit as a number of batches.")
    return batches if limit == 1 else int(batches * limit)


def _batches_of_a_device(loader: Any, devices: int) -> float:
    try:
        if devices == 1 or isinstance(loader.dataset, IterableDataset):
            return math.ceil(len(loader) / devices)
        return len(BatchSampler(range(math.ceil(len(loader.sampler) / devices)), loader.batch_size, loader.drop_last))
    except TypeError:
        return math.inf


def _index_lists(loader: Any, most: int | None) -> list[list[int]]:
    lists = ([each] for each in loader.sampler) if loader.batch_sampler is None else loader.batch_sampler
    return [list(each) for each in itertools.islice(lists, most)]


def _collate_of(loader: Any) -> Callable[[Any], Any] | None:
    """None for torch's own, which the run can do faster."""
    if loader.batch_sampler is None:
        return partial(_collate_one, loader.collate_fn)
    return None if loader.collate_fn is default_collate else loader.collate_fn


def _collate_one(collate: Callable[[Any], Any], samples: list[Any]) -> Any:
    return collate(samples[0])


def _is_plain(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__


def _refuse_a_share(loader: Any) -> None:
    if isinstance(sampler := getattr(loader, "sampler", None), DistributedSampler) and sampler.num_replicas > 1:
        raise ToolkitError(
            "A dataloader has a DistributedSampler, which gives one device's share. Remove it: the run shares out "
            "the batches."
        )


def _check(loader: Any, devices: int) -> None:
    if not _is_plain(loader):
        raise ToolkitError(
            f"The training data is {type(loader).__name__}, but must be one DataLoader, with torch's own __iter__. "
            "Join several data sets into one."
        )
    _refuse_a_share(loader)
    if loader.worker_init_fn and loader.num_workers:
        raise ToolkitError(
            "The training dataloader has a worker_init_fn, which would not be called. Remove it: the run seeds the "
            "loading of each batch."
        )
    if isinstance(loader.dataset, IterableDataset):
        return
    if _batches_of_a_device(loader, 1) == math.inf:
        raise ToolkitError("The training dataloader's sampler has no __len__. Give it one.")
    if devices > 1 and not loader.batch_size:
        raise ToolkitError(
            f"A dataloader without a batch_size cannot be dealt out to {devices} devices. Declare one device, and "
            "accumulate more batches."
        )
