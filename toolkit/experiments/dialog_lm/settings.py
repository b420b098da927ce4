"""The keys of the experiment's config, and what each may hold."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from toolkit.experiments.dialog_lm.model import ModelShape
from toolkit.experiments.dialog_lm.tokenizer import SMALLEST_VOCABULARY
from toolkit.experiments.ranges import Count, NotNegative, Positive, Share, Text, Whole


@dataclass(frozen=True)
class DataSettings:
    root: Path | None
    held_out: Share


@dataclass(frozen=True)
class TokenizerSettings:
    vocabulary: Annotated[int, Field(ge=SMALLEST_VOCABULARY)]
    characters: Count


@dataclass(frozen=True)
class OptimizerSettings:
    lr: Positive
    final_lr: NotNegative
    warmup_steps: Whole
    weight_decay: NotNegative
    clip: Positive


@dataclass(frozen=True)
class EvaluationSettings:
    every: Whole


@dataclass(frozen=True)
class SampleSettings:
    prompt: Text | None
    count: Whole
    new_tokens: Count
    temperature: Positive


@dataclass(frozen=True)
class Settings:
    steps: Whole | None
    epochs: Positive
    batch_size: Count
    micro_batch_size: Count
    data: DataSettings
    tokenizer: TokenizerSettings
    model: ModelShape
    optimizer: OptimizerSettings
    evaluation: EvaluationSettings
    samples: SampleSettings
    compile: bool = False
