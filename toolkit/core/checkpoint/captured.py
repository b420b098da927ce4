"""A copy of a run's state, and its way into the files of a checkpoint while training goes on."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from toolkit.core.checkpoint.frozen import Earlier
from toolkit.core.checkpoint.layout import File, by_stem
from toolkit.core.checkpoint.packing import map_text
from toolkit.core.checkpoint.shared_files import mend
from toolkit.core.checkpoint.staging import Staging
from toolkit.core.checkpoint.tensor_files import is_storable, write_tensors
from toolkit.core.tensors import tensor_digest
from toolkit.errors import ToolkitError
from toolkit.parallel.disks import receive_files, send_files
from toolkit.record.checkpoints import FROZEN, LOOP_VARIABLES, OUTPUT_FILES, TENSOR_DIGESTS, TRAINING_STATE
from toolkit.record.files import link_or_copy
from toolkit.record.folder import RunFolder
from toolkit.record.inheritance import inherited
from toolkit.record.output_files import OutputFiles


@dataclass
class Receipt:
    """What one rank has written: the SHA-256 of each file and of each tensor, or why it could not."""

    files: dict[str, str] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    error: Exception | None = None


@dataclass(frozen=True)
class Share:
    """The files that one rank writes, and its copies of their tensors by number. Later steps cannot change those."""

    step: int
    files: list[File]
    copies: dict[int, Tensor]
    staging: Staging
    folder: RunFolder
    # The ranks that write, in a group that the loop does not use. None if rank 0 writes alone.
    group: dist.ProcessGroup | None
    # The ranks that do not see rank 0's folder, and so send it their files.
    apart: list[int]

    def write(self) -> list[Receipt]:
        """Can be done once. On rank 0 it returns every rank's receipt, once all have written."""
        receipt, place = Receipt(), self.folder.checkpoints.partial(self.step)
        if is_apart := self.group is not None and self.group.rank() in self.apart:
            place = place.with_name(f"{place.name}-{dist.get_rank()}")
        with self._noting_errors(receipt):
            self._write(receipt, place)
        self.copies.clear()
        self.staging.release()
        if self.group is None:
            return [receipt]
        if is_apart:
            send_files(place, receipt.files, self.group)
            shutil.rmtree(place, ignore_errors=True)
        elif self.group.rank() == 0:
            with self._noting_errors(receipt):
                receive_files(place, self.apart, self.group)
        receipts: Any = None if self.group.rank() else [None] * self.group.size()
        dist.gather_object(receipt, receipts, dst=0, group=self.group)
        return receipts or []

    @contextmanager
    def _noting_errors(self, receipt: Receipt) -> Iterator[None]:
        """Rank 0 is waiting for all receipts, and then stops the run."""
        try:
            yield
        except OSError as error:
            receipt.error = type(error)(str(error).replace(f"{self.folder.path}/", ""))
        except Exception as error:
            receipt.error = error

    def _write(self, receipt: Receipt, partial: Path) -> None:
        self.staging.wait()
        partial.mkdir(exist_ok=True)
        digests: dict[int, str] = {}
        for file in self.files:
            tensors = {name: self.copies[number] for name, number in file.numbers.items()}
            for name in file.finite:
                self._refuse_overflow(f"{file.stem}.{name}", tensors[name])
            receipt.files[file.name] = write_tensors(partial / file.name, tensors)
            for name, number in file.numbers.items() if file.stem != LOOP_VARIABLES else ():
                if number not in digests:
                    digests[number] = tensor_digest(tensors[name])
                receipt.digests[_listed_as(file.stem, name)] = digests[number]

    def _refuse_overflow(self, name: str, tensor: Tensor) -> None:
        if not is_finite(tensor):
            raise ToolkitError(
                f"'{name}' holds {'NaN' if tensor.isnan().any() else 'infinity'} after step {self.step}. "
                "The run stopped and its checkpoints are untouched. Look for huge inputs, or for an operation "
                "with an infinite gradient, such as sqrt at 0."
            )


@dataclass(frozen=True)
class Captured:
    """Rank 0's share, and what makes a checkpoint of all the shares. `structures` maps a stem to its JSON."""

    share: Share
    files: list[File]
    # The bytes of each stem's tensors.
    sizes: dict[str, int]
    earlier: Earlier
    structures: dict[str, Any]
    list_outputs: Callable[[], OutputFiles]
    hide_secrets: Callable[[str], str]

    def write(self, folder: Path, earlier_loops: Callable[[], Receipt]) -> dict[str, Any]:
        """Returns `files`, the SHA-256 of those with tensors, and `digest`: one SHA-256 over every tensor's own."""
        receipts = self.share.write()
        for receipt in receipts:
            if receipt.error:
                raise receipt.error
        if self.earlier.damaged:
            self._mend({folder / name: sha256 for receipt in receipts for name, sha256 in receipt.files.items()})
        receipts += [self._take_over(folder), earlier_loops()]
        (folder / OUTPUT_FILES).write_text(json.dumps(vars(self.list_outputs())))
        for stem, structure in self.structures.items():
            (folder / f"{stem}.json").write_text(json.dumps(map_text(self.hide_secrets, structure)))
        for stem, parts in by_stem(self.files).items():
            if len(parts) > 1:
                places = {name: file.name for file in parts for name in file.numbers or file.signatures}
                index = {"metadata": {"total_size": self.sizes[stem]}, "weight_map": places}
                (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, sort_keys=True, indent=2))
        frozen = {
            file.name: {"stem": file.stem, "signatures": file.signatures} for file in self.files if file.signatures
        }
        if frozen:
            (folder / FROZEN).write_text(json.dumps(frozen))
        digests = {name: digest for receipt in receipts for name, digest in receipt.digests.items()}
        listing = json.dumps(digests, sort_keys=True, indent=0)
        (folder / TENSOR_DIGESTS).write_text(listing)
        return {
            "digest": hashlib.sha256(listing.encode()).hexdigest(),
            "files": {name: sha256 for receipt in receipts for name, sha256 in receipt.files.items()},
        }

    def _mend(self, written: dict[Path, str]) -> None:
        folders = (self.share.folder, inherited(self.share.folder))
        with suppress(OSError):  # the new checkpoint matters more
            mend(
                (each for run in folders for each in run.checkpoints.newest_first()),
                self.earlier.damaged.values(),
                written,
            )

    def _take_over(self, folder: Path) -> Receipt:
        receipt, checkpoint = Receipt(), self.earlier.checkpoint
        for file in self.files:
            if checkpoint and file.earlier_name:
                link_or_copy(checkpoint.path / file.earlier_name, folder / file.name)
                receipt.files[file.name] = checkpoint.index["files"][file.earlier_name]
                listed = (_listed_as(file.stem, name) for name in file.signatures)
                receipt.digests |= {name: self.earlier.digests[name] for name in listed}
        return receipt


def is_finite(tensor: Tensor) -> bool:
    may_overflow = tensor.is_floating_point() and tensor.element_size() > 1 and is_storable(tensor)
    # Its extremes are NaN if any element is, and finding them takes no memory.
    return not (may_overflow and tensor.numel()) or bool(torch.stack(tensor.detach().aminmax()).isfinite().all())


def _listed_as(stem: str, name: str) -> str:
    return name if stem == TRAINING_STATE else f"{stem}/{name}"
