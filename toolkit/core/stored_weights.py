"""One module's `state_dict` from a checkpoint, without the experiment that made it."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from toolkit.core.checkpoint.packing import unpack
from toolkit.core.checkpoint.tensor_files import read_tensors
from toolkit.errors import ToolkitError, abbreviate
from toolkit.record.checkpoints import INDEX, TRAINING_STATE, Checkpoint
from toolkit.record.files import sha256_of
from toolkit.record.find import known_as
from toolkit.record.folder import RunFolder


def read_weights(folder: RunFolder, name: str, which: str) -> dict[str, Any]:
    """A damaged checkpoint is an error. Another in its place would pass for the weights that were asked for."""
    while True:
        stored = folder.checkpoints.newest_first()
        try:
            return _state_dict(_choose(folder, which), name)
        except (ToolkitError, OSError, RuntimeError):
            if all(each.path.exists() for each in stored):  # or else a live run has pruned one meanwhile
                raise


def _choose(folder: RunFolder, which: str) -> Checkpoint:
    keys = folder.read_keys()
    if keys.is_script:
        raise ToolkitError(
            f"{known_as(folder)} records a script, so it has no checkpoints. Load the files that the script wrote; "
            "the record's `outputs` names them."
        )
    return folder.checkpoints.named(which, keys.checkpoint)


def _state_dict(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    if not checkpoint.index:
        raise checkpoint.refusal(f"{INDEX} is missing or damaged")
    packed = json.loads(_checked(checkpoint, f"{TRAINING_STATE}.json").read_bytes())["modules"]
    # The optimizers' large file is needed only for tensors within a module's `get_extra_state`.
    tensors = _tensors(checkpoint, TRAINING_STATE) if '{"tensor":' in json.dumps(packed) else {}
    modules = unpack(packed, tensors, torch.device("cpu"))
    if name not in modules:
        raise ToolkitError(
            f"{checkpoint.path} has no weights named {name!r}. "
            f"Give the name of a learner or a tracked module: {abbreviate(modules, 20) or 'this run has none'}."
        )
    return {**_tensors(checkpoint, name), **modules[name]["extra"]}


def _tensors(checkpoint: Checkpoint, stem: str) -> dict[str, torch.Tensor]:
    with ThreadPoolExecutor() as readers:
        return read_tensors(readers.map(lambda path: _checked(checkpoint, path.name), checkpoint.tensor_files(stem)))


def _checked(checkpoint: Checkpoint, file: str) -> Path:
    path = checkpoint.file(file)
    if not path.is_file():
        raise checkpoint.refusal(f"{file} is missing")
    if sha256_of(path) != checkpoint.index["files"].get(file):
        raise checkpoint.refusal(f"{file} does not match its checksum")
    return path
