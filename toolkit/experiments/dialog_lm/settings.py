"""The experiment's config, checked once and turned into plain values."""

from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig

from toolkit import ToolkitError
from toolkit.experiments.config_reader import ConfigReader
from toolkit.experiments.dialog_lm.model import ModelShape
from toolkit.experiments.dialog_lm.tokenizer import SMALLEST_VOCABULARY


@dataclass(frozen=True)
class DataSettings:
    root: Path | None
    held_out: float
    vocabulary: int
    tokenizer_characters: int


@dataclass(frozen=True)
class OptimizerSettings:
    lr: float
    final_lr: float
    warmup_steps: int
    weight_decay: float
    clip: float


@dataclass(frozen=True)
class SampleSettings:
    prompt: str | None
    count: int
    new_tokens: int
    temperature: float


@dataclass(frozen=True)
class Settings:
    steps: int | None
    epochs: float
    batch_size: int
    micro_batch_size: int
    evaluate_every: int
    data: DataSettings
    model: ModelShape
    optimizer: OptimizerSettings
    samples: SampleSettings


def read_settings(config: DictConfig) -> Settings:
    read = ConfigReader(config)
    root = read.optional_text("data.root")
    return Settings(
        steps=None if read.is_null("steps") else read.whole("steps", least=0),
        epochs=read.positive("epochs"),
        batch_size=read.whole("batch_size"),
        micro_batch_size=read.whole("micro_batch_size"),
        evaluate_every=read.whole("evaluation.every", least=0),
        data=DataSettings(
            root=None if root is None else Path(root),
            held_out=read.number("data.held_out", most=1),
            vocabulary=read.whole("tokenizer.vocabulary", least=SMALLEST_VOCABULARY),
            tokenizer_characters=read.whole("tokenizer.characters"),
        ),
        model=_model_shape(read),
        optimizer=OptimizerSettings(
            lr=read.positive("optimizer.lr"),
            final_lr=read.number("optimizer.final_lr"),
            warmup_steps=read.whole("optimizer.warmup_steps", least=0),
            weight_decay=read.number("optimizer.weight_decay"),
            clip=read.positive("optimizer.clip"),
        ),
        samples=SampleSettings(
            prompt=read.optional_text("samples.prompt"),
            count=read.whole("samples.count", least=0),
            new_tokens=read.whole("samples.new_tokens"),
            temperature=read.positive("samples.temperature"),
        ),
    )


def _model_shape(read: ConfigReader) -> ModelShape:
    width, heads = read.whole("model.width"), read.whole("model.heads")
    if width % (2 * heads):
        raise ToolkitError(
            f"'model.width' is {width}, but must be a multiple of twice model.heads ({heads}). Change one of them."
        )
    return ModelShape(
        depth=read.whole("model.depth"),
        width=width,
        heads=heads,
        context=read.whole("model.context"),
        turns=read.whole("model.turns"),
        dropout=read.number("model.dropout", most=1),
    )
