"""Train a `LightningModule` as it is. It may come from `lightning` or from `pytorch_lightning`."""

from typing import Any

from toolkit import Run
from toolkit.lightning.trainer import Trainer

__all__ = ["Trainer", "fit"]


def fit(run: Run, module: Any, datamodule: Any = None, **options: Any) -> dict[str, float]:
    """Train and validate, and then test if there is test data. The options have the names of Lightning's `Trainer`'s.

    With a `ModelCheckpoint` that monitors a metric, the module ends with the best weights, and the test uses those.
    Returns the last value of each metric.
    """
    loaders = {name: options.pop(name, None) for name in ("train_dataloaders", "val_dataloaders")}
    trainer = Trainer(run, **options)
    trainer.fit(module, datamodule=datamodule, **loaders)
    if trainer.logs.best_by:
        run.load_best()
    if run.mode != "predict" and trainer.can("test"):
        trainer.test()
    return dict(trainer.logs.latest)
