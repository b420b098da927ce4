"""What a run keeps of the run that it comes from, so that it needs that run no longer.

parent/weights/ holds the weights of `init_from`. parent/checkpoints/ and parent/output/ are where a branch began.
"""

import json
import os
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from toolkit.config.toolkit_keys import ToolkitKeys
from toolkit.errors import ToolkitError
from toolkit.record.anchor import Anchor
from toolkit.record.checkpoints import LOOP_VARIABLES, OUTPUT_FILES, TRAINING_STATE, Checkpoint, Checkpoints
from toolkit.record.earlier_loops import is_of_an_earlier_loop
from toolkit.record.fetching import fetch
from toolkit.record.files import link_or_copy, read_json, sha256_of, sync
from toolkit.record.folder import BRANCH, Manifest, RunFolder
from toolkit.record.metrics import MetricsWriter, rows
from toolkit.record.output_files import OutputFiles


class HeldCheckpoint:
    """A checkpoint whose files are open, so that a live run may prune it before it has been taken over."""

    def __init__(self, checkpoint: Checkpoint, weights_only: bool = False) -> None:
        """Raises FileNotFoundError if it is gone already."""
        self.step, self.index = checkpoint.step, checkpoint.index
        if not self.index:
            checkpoint.path.lstat()  # a link that leads nowhere is damage, and would be chosen again for ever
            raise checkpoint.refusal("its index is missing or damaged")
        try:
            names = _files_of_weights(checkpoint) if weights_only else self.index["files"]
            fetch(checkpoint.path, lambda path: path.rpartition("/")[2] in names)
            self._files = {name: Anchor(checkpoint.path / name) for name in names}
        except FileNotFoundError as error:
            checkpoint.path.stat()
            raise checkpoint.refusal(f"{Path(error.filename).name} is missing") from None
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as readers:
            found = readers.map(sha256_of, [each.path for each in self._files.values()])
            self._hashes = dict(zip(self._files, found, strict=True))
        for name, sha256 in self._hashes.items():
            if sha256 != self.index["files"][name]:
                raise checkpoint.refusal(f"{name} does not match its checksum")

    def progress(self) -> dict[str, Any]:
        """`step`, the loop's `total`, and whether it was `left_early`."""
        return dict(read_json(self._files[f"{TRAINING_STATE}.json"].path)["progress"])

    def outputs(self) -> OutputFiles | None:
        """None if a release before format 3 wrote it."""
        return OutputFiles(**read_json(self._files[OUTPUT_FILES].path)) if OUTPUT_FILES in self._files else None

    def put_into(self, checkpoints: Checkpoints) -> None:
        checkpoints.path.mkdir(parents=True, exist_ok=True)
        with checkpoints.writing(self.step, self.index | {"files": self._hashes}) as partial:
            for name, file in self._files.items():
                link_or_copy(file.path, partial / name)


def hold(folder: RunFolder, which: str, weights_only: bool = False) -> HeldCheckpoint:
    """`which` is `best` (the last, if no step logged the metric), `last` or a step."""
    while True:
        chosen = folder.checkpoints.named(which, folder.read_keys().checkpoint)
        try:
            return HeldCheckpoint(chosen, weights_only)
        except FileNotFoundError:  # a live run has pruned it meanwhile
            continue


def inherited(folder: RunFolder) -> RunFolder:
    """It has a run's layout, so that a replay finds the outputs beside the checkpoints."""
    return RunFolder(folder.part("parent"))


def weights_of(folder: RunFolder) -> Checkpoints:
    return Checkpoints(inherited(folder).part("weights"))


def initial_weights(folder: RunFolder, keys: ToolkitKeys) -> Checkpoint | None:
    """Those of `init_from`, if the run has any. They are checked."""
    if not keys.init_digest:
        return None
    kept = weights_of(folder)
    return _sound(next(iter(kept.newest_first()), Checkpoint(kept.path, 0)), keys.init_digest)


def branch_step(manifest: Manifest) -> int | None:
    return manifest.parent.step if manifest.parent and manifest.parent.kind == BRANCH else None


def branch_point(folder: RunFolder, manifest: Manifest) -> Checkpoint | None:
    """The checkpoint at which a branch began. It is checked."""
    if not (manifest.parent and manifest.parent.kind == BRANCH):
        return None
    return _sound(inherited(folder).checkpoints.at(manifest.parent.step), manifest.parent.digest)


def pass_on_weights(original: RunFolder, folder: RunFolder) -> None:
    pass_on(weights_of(original).newest_first(), weights_of(folder))


def pass_on_branch_point(original: RunFolder, folder: RunFolder) -> None:
    """For a copy of a branch."""
    pass_on(inherited(original).checkpoints.newest_first(), inherited(folder).checkpoints)
    if inherited(original).output.is_dir():
        shutil.copytree(inherited(original).output, inherited(folder).output, symlinks=True)


def begin_at_branch_point(folder: RunFolder, earlier: RunFolder, step: int) -> None:
    """Give `folder` the checkpoints that it has inherited, and the `earlier` run's rows up to `step`."""
    pass_on(inherited(folder).checkpoints.newest_first(), folder.checkpoints)
    writer = MetricsWriter(folder.metrics)
    for row in takewhile(lambda row: row["step"] <= step, rows(earlier.metrics)):
        writer.write(row)
    sync(folder.metrics)


def pass_on(checkpoints: Iterable[Checkpoint], target: Checkpoints) -> None:
    for each in checkpoints:
        target.path.mkdir(parents=True, exist_ok=True)
        with target.writing(each.step, each.index) as partial:
            for name in each.index["files"]:
                link_or_copy(each.file(name), partial / name)


def _files_of_weights(checkpoint: Checkpoint) -> list[str]:
    """A tensor in a module's `get_extra_state` lies among the optimizers'."""
    structure = f"{TRAINING_STATE}.json"
    modules = ""
    with suppress(ValueError, LookupError):  # its checksum will tell of the damage
        modules = json.dumps(json.loads(checkpoint.file(structure).read_bytes())["modules"])
    unneeded = (LOOP_VARIABLES, OUTPUT_FILES, *(() if '{"tensor":' in modules else [TRAINING_STATE]))
    return [
        name
        for name in checkpoint.index["files"]
        if name == structure or not (name.startswith(unneeded) or is_of_an_earlier_loop(name))
    ]


def _sound(checkpoint: Checkpoint, digest: str) -> Checkpoint:
    if damage := checkpoint.damage() or (checkpoint.index["digest"] != digest and "it has another digest"):
        raise ToolkitError(
            f"The run starts from {checkpoint.path}, which is damaged: {damage}. Restore it from a copy of the run."
        )
    return checkpoint
