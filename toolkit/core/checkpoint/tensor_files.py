"""Tensors in safetensors files. The library's own writer gives no checksum, and takes no tensor under two names."""

import hashlib
import json
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from toolkit.core.tensors import as_bytes

_WORD = 8


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> str:
    """Returns the file's SHA-256, once it is on the disk."""
    # The widest first, so that each is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        dtype, packed = _spelling(tensor.dtype)
        shape = [*tensor.shape[:-1], *(size * packed for size in tensor.shape[-1:])]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + tensor.nbytes]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _WORD)
    contents = [memoryview(len(text).to_bytes(_WORD, "little") + text)]
    contents += (as_bytes(tensors[name]).numpy().data for name in names)
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for content in contents:
            file.write(content)
            digest.update(content)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()


def read_tensors(paths: Iterable[Path]) -> dict[str, Tensor]:
    """Views of the mapped files. What is read of a file counts as this process's memory until its last view is gone."""
    return {name: tensor for path in paths for name, tensor in safetensors.torch.load_file(path).items()}


def is_storable(tensor: Tensor) -> bool:
    """Whether a file can hold it as it is."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        return False
    return is_storable_dtype(tensor.dtype) and not hasattr(tensor, "__tensor_flatten__")


@cache
def is_storable_dtype(dtype: torch.dtype | np.dtype[Any]) -> bool:
    try:
        _spelling(dtype if isinstance(dtype, torch.dtype) else torch.from_numpy(np.empty(1, dtype)).dtype)
    except (TypeError, ValueError, KeyError):
        return False
    return True


@cache
def _spelling(dtype: torch.dtype) -> tuple[str, int]:
    """The format's name for a dtype, and how many numbers it counts in one element."""
    sample = safetensors.torch.save({"": torch.empty(1, dtype=dtype, device="cpu")})
    entry = json.loads(sample[_WORD : -dtype.itemsize])[""]
    return entry["dtype"], entry["shape"][0]
