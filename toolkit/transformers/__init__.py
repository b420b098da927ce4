"""Train what a Hugging Face `Trainer` was built to train, or TRL's for SFT or DPO."""

from typing import Any

from toolkit import Run
from toolkit.adapters.refusing import refuse
from toolkit.transformers.allowed import objections_to
from toolkit.transformers.training import Training

__all__ = ["fit"]


def fit(run: Run, trainer: Any) -> Any:
    """In place of `trainer.train()`, and with its result, whose only metric is `train_loss`.

    Afterwards the trainer's `evaluate` and `predict` still use all ranks, and only rank 0 writes what it saves.
    """
    refuse("toolkit.transformers", objections_to(run, trainer))
    # What `train` does before its loop, such as switching on gradient checkpointing, stays its own work.
    trainer._inner_training_loop = Training(run, trainer).train
    try:
        return trainer.train()
    finally:
        del trainer._inner_training_loop
