"""Deal a checkpoint's tensors out to the ranks, each of which copies and writes its share."""

import time
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch.distributed as dist
from torch import Tensor

from toolkit.config.secrets.hiding import Secrets
from toolkit.core.checkpoint.captured import Captured, Share
from toolkit.core.checkpoint.frozen import WORTH_KEEPING, Earlier
from toolkit.core.checkpoint.layout import File, Source, bytes_in, identity, name_files, writers_of
from toolkit.core.checkpoint.shared_files import SharedFiles
from toolkit.core.checkpoint.staging import Staging
from toolkit.core.context import Context
from toolkit.errors import ToolkitError
from toolkit.launcher.folder_watch import FolderWatch
from toolkit.parallel.shards import Shard, to_owners
from toolkit.protocol.job import COLLECTIVE_TIMEOUT
from toolkit.record.checkpoints import TRAINING_STATE
from toolkit.record.folder import RunFolder
from toolkit.record.output_files import OutputFiles, begin_listing

# Rank 0 alone copies less of the optimizers' state than this about as fast as all ranks would.
_WORTH_SHARING = 64 * 2**20
# Rank 0 has begun to write a checkpoint this long after the others have left the save.
_SECONDS_TO_BEGIN = 10


@dataclass(frozen=True)
class Contents:
    """What a checkpoint is to hold, as rank 0 sees it. The first two are by a file's stem."""

    tensors: dict[str, dict[str, Source]] = field(default_factory=dict)
    structures: dict[str, Any] = field(default_factory=dict)
    # The stem and name of each weight and buffer that was finite when the loop began.
    finite: set[tuple[str, str]] = field(default_factory=set)
    # By identity, the signatures of the weights that have not changed.
    unchanged: dict[Hashable, str] = field(default_factory=dict)

    @property
    def is_last(self) -> bool:
        progress = self.structures[TRAINING_STATE]["progress"]
        return bool(progress["left_early"] or progress["step"] == progress["total"])


class Saver:
    def __init__(self, context: Context) -> None:
        self._context, self._world = context, context.world
        self._secrets = Secrets.named_by(context.job.config)
        self._staging, self._shared_files = Staging(), SharedFiles()
        self._writer = ThreadPoolExecutor(1)
        self._pending: Future[Any] | None = None
        # The step of the last checkpoint that this rank has left to rank 0 to complete, and when it did.
        self._left: tuple[int, float] | None = None

    def prepare(self, weights: int, moments: int) -> None:
        """A guess at the bytes of both, where each rank has all of them. A wrong one only costs time."""
        size, rank = self._world.size, self._world.rank
        first = max(weights, (weights + moments) // size) if moments >= _WORTH_SHARING else weights + moments
        self._staging.prepare((weights + moments - first) // (size - 1) if rank else first)

    def capture(self, step: int, shards: list[Shard], equal: list[Tensor], contents: Contents) -> Captured | None:
        """Every rank calls this with its `shards`, and with tensors that are `equal` on all ranks that have them.

        The other ranks begin to write at once. Rank 0 gets what it must write.
        """
        world = self._world
        if self._pending:
            self._pending.result()
        outputs = OutputFiles if world.rank else self._list_outputs()  # before any rank can take the next step
        sizes = world.gather("a checkpoint", sum(each.nbytes for each in equal))
        sources: list[Source] = [*shards, *(equal if min(sizes) == max(sizes) >= _WORTH_SHARING else [])]
        group = self._group if sources and world.size > 1 else None
        earlier = self._earlier(contents.is_last) if contents.unchanged and world.rank == 0 else Earlier()
        plan: list[Any] = [None if world.rank else self._plan(sources, contents, earlier)]
        if group:
            dist.broadcast_object_list(plan, src=0, group=group)
        elif world.rank:
            self._left = step, time.monotonic()
            return None
        files: list[File] = plan[0]
        own = [file for file in files if file.rank == world.rank and not file.earlier_name]
        share = Share(
            step, own, self._copy(sources, files), self._staging, self._folder, group, self._context.disks.apart
        )
        if world.rank:
            self._pending = self._writer.submit(share.write)
            self._left = step, time.monotonic()
            return None
        totals = {stem: sum(map(bytes_in, tensors.values())) for stem, tensors in contents.tensors.items()}
        return Captured(share, files, totals, earlier, contents.structures, outputs, self._secrets.hide)

    def wait_for_rank_zero(self) -> None:
        """Before a rank ends in an error, since its end kills all the others.

        It watches the folder, because rank 0's loop may be waiting for this rank in a collective.
        """
        if self._left is None:
            return
        # A folder that is lost must not hide the rank's own error.
        with self._context.events.patient(), suppress(OSError, ToolkitError):
            (step, since), checkpoints = self._left, self._folder.checkpoints
            if self._pending and self._world.rank in self._context.disks.apart:  # it cannot see the folder
                wait([self._pending])
                since = time.monotonic()
            while not checkpoints.at(step).path.exists() and (
                checkpoints.partial(step).exists() or time.monotonic() < since + _SECONDS_TO_BEGIN
            ):
                time.sleep(0.05)

    @cached_property
    def _group(self) -> Any:
        return dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)

    @cached_property
    def _folder(self) -> RunFolder:
        return RunFolder.pinned(FolderWatch.in_rank(self._context.job).anchor)

    def _list_outputs(self) -> Callable[[], OutputFiles]:
        stored = self._folder.checkpoints.newest_first()
        with self._context.events.patient():
            return begin_listing(self._folder.output, OutputFiles.at(stored[0]) if stored else None)

    def _earlier(self, is_last: bool) -> Earlier:
        stored = self._folder.checkpoints.newest_first()
        with self._context.events.patient():
            earlier = Earlier.in_checkpoint(stored[0], self._shared_files, is_last) if stored else Earlier()
        if earlier.damaged:
            self._context.notify(
                f"A file of frozen weights in {stored[0].path.name} is damaged, so the run stores them anew. Check "
                "the disk, and run toolkit verify on this run and on any that shares its checkpoints."
            )
        return earlier

    def _plan(self, sources: list[Source], contents: Contents, earlier: Earlier) -> list[File]:
        """Adds to `sources` what only rank 0 has."""
        common, numbers = len(sources), {identity(each): number for number, each in enumerate(sources)}

        def number_of(source: Source) -> int:
            if numbers.setdefault(identity(source), len(sources)) == len(sources):
                sources.append(source)
            return numbers[identity(source)]

        files: list[File] = []
        entries: list[tuple[str, str, int, str | None]] = []
        for stem, tensors in contents.tensors.items():
            keys = {name: identity(each) for name, each in tensors.items()}
            signatures = {name: contents.unchanged[key] for name, key in keys.items() if key in contents.unchanged}
            files += (kept := earlier.still_right(stem, signatures))
            for file, name in ((each, name) for each in kept for name in each.signatures):
                if not file.earlier_name:  # damaged: with the same tensors, it can replace the earlier checkpoints'
                    file.numbers[name] = number_of(tensors[name])
                del keys[name], signatures[name]
            if sum(bytes_in(tensors[name]) for name in signatures) < WORTH_KEEPING:
                signatures = {}
            entries += [(stem, name, number_of(tensors[name]), signatures.get(name)) for name in keys]
        writers = writers_of(sources, {number for _, _, number, _ in entries}, common, self._world.size)
        writers |= {number: file.rank for file in files for number in file.numbers.values()}
        new = {(stem, True, 0): File(stem, 0) for stem, tensors in contents.tensors.items() if not tensors}
        for stem, name, number, signature in entries:
            file = new.setdefault((stem, signature is None, writers[number]), File(stem, writers[number]))
            file.numbers[name] = number
            file.signatures |= {name: signature} if signature else {}
            file.finite += [name] if (stem, name) in contents.finite else []
        files += [new[key] for key in sorted(new)]
        name_files(files)
        return files

    def _copy(self, sources: list[Source], files: Iterable[File]) -> dict[int, Tensor]:
        world = self._world
        writers = {number: file.rank for file in files for number in file.numbers.values()}
        own = {number: sources[number] for number, rank in writers.items() if rank == world.rank}
        self._staging.begin(sum(map(bytes_in, own.values())))
        whole = {number: each for number, each in own.items() if isinstance(each, Tensor)}
        copies = dict(zip(whole, self._staging.copy(list(whole.values())), strict=True))
        shards = {number: each for number, each in enumerate(sources) if isinstance(each, Shard) and number in writers}
        numbers, owners = list(shards), [writers[number] for number in shards]
        for place, arrived in to_owners(world, list(shards.values()), owners, reuse=True):
            [copies[numbers[place]]] = self._staging.copy([arrived])
            self._context.events.alive()
        self._staging.end()
        return copies
