"""The keys of the experiment's config, and what each may hold."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from toolkit.experiments.mipnerf_dyn.model import ModelShape
from toolkit.experiments.mipnerf_dyn.scene import SplitName
from toolkit.experiments.nerf.schedule import Decay, Rates
from toolkit.experiments.ranges import Count, Positive, Whole


@dataclass(frozen=True)
class DataSettings:
    root: Path | None
    downscale: Count
    object_repeats: Count = 1


@dataclass(frozen=True)
class OptimizerSettings(Rates):
    warp_lr_factor: Positive
    name: Literal["adam", "soap"] = "adam"
    decay: Decay = "exponential"


@dataclass(frozen=True)
class EvaluationSettings:
    split: SplitName
    every: Whole
    chunk_size: Count
    animation_frames: Whole


@dataclass(frozen=True)
class Settings:
    steps: Whole
    batch_size: Count
    micro_batch_size: Count
    background: Literal["random", "white"]
    data: DataSettings
    model: ModelShape
    optimizer: OptimizerSettings
    evaluation: EvaluationSettings
    compile: bool = False
