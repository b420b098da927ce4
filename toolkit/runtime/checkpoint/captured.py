"""A copy of a run's state, and its files in a checkpoint."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from toolkit.errors import ToolkitError
from toolkit.record.checkpoints import LOOP_VARIABLES, TENSOR_DIGESTS, TRAINING_STATE
from toolkit.runtime.checkpoint.packing import map_text
from toolkit.runtime.checkpoint.staging import Staging
from toolkit.runtime.tensors import tensor_digest


@dataclass(frozen=True)
class Captured:
    """Later steps cannot change it. `files` maps a file's stem to its tensors, and `structures` to its JSON."""

    step: int
    files: dict[str, dict[str, Tensor]]
    structures: dict[str, Any]
    # The file and name of each weight and buffer that was finite when the loop began.
    finite: list[tuple[str, str]]
    staging: Staging
    hide_secrets: Callable[[str], str]

    def write(self, folder: Path) -> str:
        """Can be done once. Returns the digest: one SHA-256 over every tensor's name and SHA-256."""
        self._refuse_overflow()
        digests: dict[str, str] = {}
        for stem, tensors in self.files.items():
            path = folder / f"{stem}.safetensors"
            safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
            path.chmod(folder.stat().st_mode & 0o666)  # safetensors leaves its files private, whatever the umask
            if stem != LOOP_VARIABLES:
                prefix = "" if stem == TRAINING_STATE else f"{stem}/"
                digests |= {prefix + name: tensor_digest(tensor) for name, tensor in tensors.items()}
        self.staging.release()
        for stem, structure in self.structures.items():
            (folder / f"{stem}.json").write_text(json.dumps(map_text(self.hide_secrets, structure)))
        listing = json.dumps(digests, sort_keys=True, indent=0)
        (folder / TENSOR_DIGESTS).write_text(listing)
        return hashlib.sha256(listing.encode()).hexdigest()

    def _refuse_overflow(self) -> None:
        for stem, key in self.finite:
            if not is_finite(tensor := self.files[stem][key]):
                raise ToolkitError(
                    f"'{stem}.{key}' holds {'NaN' if tensor.isnan().any() else 'infinity'} after step {self.step}. "
                    "The run stopped and its checkpoints are untouched. Look for huge inputs, or for an operation "
                    "with an infinite gradient, such as sqrt at 0."
                )


def is_finite(tensor: Tensor) -> bool:
    may_overflow = tensor.is_floating_point() and tensor.element_size() > 1 and tensor.layout == torch.strided
    # Its extremes are NaN if any element is, and finding them takes no memory.
    return not (may_overflow and tensor.numel()) or bool(torch.stack(tensor.detach().aminmax()).isfinite().all())
