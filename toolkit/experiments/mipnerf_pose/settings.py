"""The keys of the experiment's config, and what each may hold."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from toolkit import ToolkitError
from toolkit.experiments.mipnerf_pose.model import EncoderName, ModelShape
from toolkit.experiments.mipnerf_pose.snarf import SnarfShape
from toolkit.experiments.nerf.schedule import Rates
from toolkit.experiments.ranges import Count, NotNegative, Positive, Whole


@dataclass(frozen=True)
class DataSettings:
    root: Path | None
    downscale: Count


@dataclass(frozen=True)
class SnarfSettings(SnarfShape):
    bone_loss: NotNegative
    offset_loss: NotNegative


@dataclass(frozen=True)
class OptimizerSettings(Rates):
    encoder_lr_factor: Positive


@dataclass(frozen=True)
class EvaluationSettings:
    split: Literal["train", "val_view", "val_ind", "val_ood", "test"]
    every: Whole
    views: Count
    chunk_size: Count


@dataclass(frozen=True)
class DeepSpeedSettings:
    stage: int | None
    config: dict[str, Any] | None

    @property
    def shards_weights(self) -> bool:
        zero = (self.config or {}).get("zero_optimization")
        return (zero.get("stage") if self.stage is None and isinstance(zero, dict) else self.stage) == 3


@dataclass(frozen=True)
class Settings:
    steps: Whole
    batch_size: Count
    rays_per_view: Count
    background: Literal["per_ray", "per_view"]
    pos_enc: EncoderName
    data: DataSettings
    model: ModelShape
    snarf: SnarfSettings
    optimizer: OptimizerSettings
    evaluation: EvaluationSettings
    backend: str
    deepspeed: DeepSpeedSettings
    compile: bool = False

    def __post_init__(self) -> None:
        if self.pos_enc == "snarf" and self.backend == "deepspeed" and self.deepspeed.shards_weights:
            raise ToolkitError(
                "pos_enc=snarf cannot train under ZeRO stage 3, where all ranks must call each layer equally often: "
                "its search takes as many steps as it needs. Set deepspeed.stage to 0, 1 or 2."
            )
