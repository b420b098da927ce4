"""A LightningModule with the usual habits, for toolkit and for Lightning's own Trainer."""

import copy
import os
from collections import defaultdict

import lightning
import torch
from faults import strike
from lightning.pytorch import callbacks
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset, WeightedRandomSampler
from torchmetrics import MaxMetric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score, MulticlassPrecision

import toolkit


def samples(count, seed):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, :3] + x[:, 3:].sin()).argmax(1))


class Stream(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(samples(self.size, 0))


class Data(lightning.LightningDataModule):
    def __init__(self, size=64, order=None):
        super().__init__()
        self.size, self.order = size, order

    def setup(self, stage):
        self.training = Stream(self.size) if self.order == "stream" else samples(self.size, 0)

    def train_dataloader(self):
        sampler = WeightedRandomSampler(range(self.size), self.size) if self.order == "weighted" else None
        if self.order == "dealt":  # under DDP, Lightning would shuffle
            sampler = DistributedSampler(self.training, shuffle=False)
        return DataLoader(self.training, 4, shuffle=self.order == "shuffled", sampler=sampler)

    def val_dataloader(self):
        return DataLoader(samples(19, 1), 4)

    def test_dataloader(self):
        return [DataLoader(samples(10, 2), 4), DataLoader(samples(7, 3), 4)]


class Classifier(lightning.LightningModule):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 3))
        self.frozen = nn.Dropout(0.5).eval()  # no validation may wake it
        self.accuracy, self.f1, self.best = MulticlassAccuracy(3), MulticlassF1Score(3), MaxMetric()
        self.scores = MetricCollection({"f1": MulticlassF1Score(3), "precision": MulticlassPrecision(3)}, prefix="val/")
        self.margins, self.by_name, self.hooks = [], defaultdict(list), []

    def training_step(self, batch, batch_idx):
        strike(self.global_step + 1)
        logits = self.frozen(self.net(batch[0]))
        loss = nn.functional.cross_entropy(logits, batch[1]) * (1 + 0.01 * batch_idx + 0.1 * self.current_epoch)
        self.accuracy(logits, batch[1])
        self.log("train/loss", loss, on_epoch=True)
        self.log("train/accuracy", self.accuracy, on_epoch=True)
        self.log_dict({"train/seen": float(len(logits))}, on_step=False, on_epoch=True, reduce_fx="sum")
        self.log("train/worst", loss, on_step=False, on_epoch=True, reduce_fx=torch.max)
        self.f1(logits, batch[1])
        self.log("train/f1", self.f1)
        self.by_name["losses"].append(loss.detach())
        return {"loss": loss}

    def on_train_epoch_start(self):
        self.hooks.append(("epoch", self.current_epoch, self.global_step, self.training))

    def on_train_epoch_end(self):
        self.log("train/median", torch.stack(self.by_name.pop("losses")).median())
        self.log("train/epochs_f1", self.f1.compute())  # it is logged only by step, and still reset
        self.hooks.append(("epoch's end", sorted(self.trainer.callback_metrics)))

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.scores.update(logits, batch[1])
        self.log("val/loss", nn.functional.cross_entropy(logits, batch[1]) + 0.3 * (self.current_epoch > 2))
        self.log_dict(self.scores)
        self.margins.append(logits.max(1).values)

    def on_validation_epoch_end(self):
        self.log("val/margin", torch.cat(self.margins).cumsum(0).mean())  # it depends on their order
        self.margins.clear()
        self.best(self.scores.compute()["val/f1"])
        self.log("val/best", self.best.compute(), sync_dist=True)
        self.hooks.append(("validated", self.global_step, self.trainer.sanity_checking, self.training))

    def test_step(self, batch, batch_idx, dataloader_idx):
        self.log("test/loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.3, momentum=0.9)
        by_step = lr_scheduler.CosineAnnealingLR(optimizer, 2 * self.trainer.estimated_stepping_batches)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.3)
        return [optimizer], [
            {"scheduler": by_step, "interval": "step", "frequency": 2},
            lr_scheduler.ExponentialLR(optimizer, 0.9),
            {"scheduler": plateau, "monitor": "val/loss", "strict": False},
        ]


class Averaging(lightning.Callback):
    """Its average gets into the weights at the end."""

    def on_train_start(self, trainer, module):
        self.average = module.net[0].weight.detach().clone()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        batch[0] = batch[0] * 0.9

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.average.lerp_(module.net[0].weight.detach(), float(outputs["loss"].detach()) / len(batch[0]))

    def on_train_end(self, trainer, module):
        module.net[0].weight.data.copy_(self.average)


def stopping():
    return [callbacks.EarlyStopping("val/loss", min_delta=0.2, patience=2)]


def cases():
    """The data module's arguments, and the trainer's."""
    return {
        "plain": ({}, {"max_steps": 20, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}),
        "ragged": ({"size": 39}, {"max_epochs": 30, "accumulate_grad_batches": 3, "callbacks": stopping()}),
        "limits": (
            {},
            {"max_epochs": 4, "limit_train_batches": 0.5, "limit_val_batches": 3, "val_check_interval": 3}
            | {"check_val_every_n_epoch": 2, "gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"},
        ),
        "batch_hooks": ({}, {"max_steps": 20, "callbacks": [Averaging()], "num_sanity_val_steps": 0}),
        "stream": (
            {"order": "stream", "size": 400},
            {"max_steps": 20, "val_check_interval": 8, "accumulate_grad_batches": 2},
        ),
    }


def own_trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return lightning.Trainer(accelerator="cpu", enable_model_summary=False, **quiet | options)


def beside_lightning(run):
    module = Classifier()
    start, found = copy.deepcopy(module.net), {}
    for name, model in {"ours": module, "theirs": copy.deepcopy(module)}.items():
        data, options = cases()[run.config.case]
        trainer = toolkit.lightning.Trainer(run, **options) if name == "ours" else own_trainer(**options)
        trainer.fit(model, datamodule=Data(**data))
        metrics = {key: value.item() for key, value in trainer.callback_metrics.items()}
        for each in trainer.test(model, datamodule=Data(**data), verbose=False):
            metrics |= each
        weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
        moved = (weights - nn.utils.parameters_to_vector(start.parameters())).abs().max().item()
        found[name] = {"weights": weights, "moved": moved, "metrics": metrics, "hooks": model.hooks}
    return found


def noisy(run):
    options = {"max_epochs": 30, "accumulate_grad_batches": 2, "devices": 2, "gradient_clip_val": 1.0}
    watching = [*stopping(), callbacks.ModelCheckpoint(monitor="val/loss"), callbacks.LearningRateMonitor(), Drawing()]
    order = "shuffled" if run.config.case == "plain" else run.config.case
    return toolkit.lightning.fit(run, Classifier(0.2), Data(53, order), callbacks=watching, **options)


class Forked(Classifier):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("forked", float(abs(self.current_epoch - 1)), on_step=True, on_epoch=True)

    def forward(self, batch):
        return self.net(batch[0])


def after_the_fit(run):
    """What a script does with its checkpoints. The best by val/loss is the third epoch, and by forked the second."""
    module, found = Forked(), {}
    for name, model in {"ours": module, "theirs": copy.deepcopy(module)}.items():
        folder = run.output_dir / name
        keepers = [callbacks.ModelCheckpoint(folder), callbacks.ModelCheckpoint(folder / "best", monitor="forked")]
        options = {"max_epochs": 4, "callbacks": keepers[: 2 if run.config.case == "monitored" else 1]}
        if name == "ours":
            trainer = toolkit.lightning.Trainer(run, **options)
        else:
            trainer = own_trainer(enable_checkpointing=True, **options)
        trainer.fit(model, datamodule=Data())
        keeper, held_out = options["callbacks"][-1], DataLoader(samples(5, 4), 4)
        paths = "best", keeper.best_model_path
        predictions = [each for path in paths for each in trainer.predict(model, held_out, ckpt_path=path)]
        trainer.save_checkpoint(folder / "saved.ckpt")
        saved = Forked.load_from_checkpoint(folder / "saved.ckpt").net[0].bias
        found[name] = [*torch.cat(predictions).flatten().tolist(), *saved.tolist(), keeper.best_model_score]
    return found


class Endless(IterableDataset):
    def __iter__(self):
        return iter(samples(8, 0))


class Shrinking(lightning.Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.accumulate_grad_batches += 1


class Drawing(lightning.Callback):
    def __init__(self):
        self.samples = []

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 0:
            self.samples.append(batch[0].sigmoid())
        if trainer.run.config.case == "log_in_a_step":
            trainer.run.log(sample=batch[0].sigmoid())

    def on_validation_epoch_end(self, trainer, module):
        trainer.run.log(sample=self.samples.pop())
        if trainer.run.config.case == "logger":
            module.logger.experiment.add_image("weights", module.net[0].weight[None])


def mistaken(run):
    case = run.config.case
    watching = {
        "option": [Shrinking()],
        "logger": [Drawing()],
        "log_in_a_step": [Drawing()],
        "monitor": [callbacks.ModelCheckpoint(monitor="lost")],
        "interval": [callbacks.ModelCheckpoint(monitor="val/loss", every_n_epochs=2)],
        "path": [callbacks.ModelCheckpoint(monitor="val/loss")],
    }
    trainer = toolkit.lightning.Trainer(run, max_epochs=1, max_steps=99, callbacks=watching.get(case))
    if case == "stream":
        trainer.fit(Classifier(), DataLoader(Endless(), 4))
    trainer.fit(module := Classifier(), Data(8))
    if case == "path":
        Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    trainer.fit(module, Data(8))


class Unsteady(Classifier):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx)["loss"] * int.from_bytes(os.urandom(3))


def by_chance(run):
    toolkit.lightning.fit(run, Unsteady(), Data(), max_epochs=1)


ON_TWO_DEVICES = {"max_epochs": 4, "devices": 2, "accumulate_grad_batches": 2, "limit_val_batches": 0}


def on_two_devices(run):
    torch.manual_seed(0)
    toolkit.lightning.Trainer(run, **ON_TWO_DEVICES).fit(module := Classifier(), Data(37))
    return nn.utils.parameters_to_vector(module.parameters())


class Meddling(Classifier):
    def on_before_optimizer_step(self, optimizer): ...


class Peeking(lightning.Callback):
    def on_after_backward(self, trainer, module): ...


def refused(run):
    watching = [Peeking(), callbacks.StochasticWeightAveraging(0.1), callbacks.ModelCheckpoint(monitor="val/f1")]
    options = {"precision": "bf16-mixed", "devices": -1, "max_epoch": 3, "overfit_batches": 2, "max_steps": "9"}
    toolkit.lightning.fit(run, Meddling(), Data(), callbacks=watching, **options)


if __name__ == "__main__":
    torch.manual_seed(0)
    own_trainer(strategy="ddp", **ON_TWO_DEVICES).fit(module := Classifier(), Data(37, "dealt"))
    if module.global_rank == 0:
        torch.save(nn.utils.parameters_to_vector(module.parameters()), "ddp.pt")
