"""What becomes of `ModelCheckpoint` and of Lightning's checkpoint files, since the run keeps its own."""

import operator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from toolkit import Run, ToolkitError


@dataclass(frozen=True)
class InTheRecord:
    """A `best_model_path`. The trainer takes it as a `ckpt_path`, and whatever opens it is told what to do instead."""

    which: str

    def __str__(self) -> str:
        return self.which

    def __fspath__(self) -> str:
        remedy = (
            "Call run.load_best() to give the module those weights" if self.which == "best" else "The module has them"
        )
        raise ToolkitError(
            f"best_model_path is no file, since the run's checkpoints hold the weights. {remedy}, and "
            "trainer.save_checkpoint(path) writes a file of them."
        )


def note_score(keeper: Any, row: dict[str, float]) -> None:
    is_better = operator.gt if keeper.mode == "max" else operator.lt
    score, best = row.get(keeper.monitor), keeper.best_model_score
    if score is not None and (best is None or is_better(score, best)):
        keeper.best_model_score = torch.tensor(score, device="cpu")


def save_weights(run: Run, trainer: Any, version: str, path: Path) -> None:
    """As much as `load_from_checkpoint` reads. All ranks take part, since the weights may be sharded."""
    module = trainer.lightning_module
    content = {"epoch": trainer.current_epoch, "global_step": trainer.global_step, "pytorch-lightning_version": version}
    content["state_dict"] = {
        name: each.to("cpu", copy=True) if isinstance(each, torch.Tensor) else each
        for name, each in module.state_dict().items()
    }
    if hparams := module.hparams:
        content[module.CHECKPOINT_HYPER_PARAMS_NAME] = getattr(module, "_hparams_name", None)
        content[module.CHECKPOINT_HYPER_PARAMS_KEY] = dict(hparams) if isinstance(hparams, dict) else hparams
    with run.main_first():
        if run.is_main:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(content, partial := path.with_name(f".{path.name}.partial"))
            partial.replace(path)
