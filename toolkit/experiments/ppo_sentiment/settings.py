"""The keys of the experiment's config, and what each may hold."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from toolkit.experiments.ranges import Count, NotNegative, Positive, Share, Text, Whole


@dataclass(frozen=True)
class DataSettings:
    root: Path | None
    prompt_words: Count
    held_out: Share


@dataclass(frozen=True)
class PolicySettings:
    model: Text
    tuned_layers: Count
    new_tokens: Count
    temperature: Positive


@dataclass(frozen=True)
class RewardSettings:
    model: Text
    label: Text


@dataclass(frozen=True)
class KlSettings:
    coefficient: NotNegative
    target: Positive
    gain: Share


@dataclass(frozen=True)
class PpoSettings:
    name: Literal["ppo"]
    clip: Positive
    gae_lambda: Share
    value_weight: NotNegative
    stop_kl: Positive
    kl: KlSettings


@dataclass(frozen=True)
class CloningSettings:
    name: Literal["bc"]
    keep: Share


@dataclass(frozen=True)
class UpdateSettings:
    passes: Count
    per_pass: Count
    micro_batch_size: Count


@dataclass(frozen=True)
class OptimizerSettings:
    lr: Positive
    value_lr: Positive
    clip: Positive


@dataclass(frozen=True)
class EvaluationSettings:
    every: Whole
    episodes: Count


@dataclass(frozen=True)
class PredictSettings:
    prompt: Text | None


@dataclass(frozen=True)
class Settings:
    steps: Whole
    batch_size: Count
    micro_batch_size: Count
    data: DataSettings
    policy: PolicySettings
    reward: RewardSettings
    alg: Annotated[PpoSettings | CloningSettings, Field(discriminator="name")]
    updates: UpdateSettings
    optimizer: OptimizerSettings
    evaluation: EvaluationSettings
    predict: PredictSettings
    compile: bool = False
