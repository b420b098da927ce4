"""The experiment's config, checked once and turned into plain values."""

from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig

from toolkit.experiments.config_reader import ConfigReader
from toolkit.experiments.mipnerf_dyn.model import ModelShape
from toolkit.experiments.mipnerf_dyn.scene import SPLITS
from toolkit.experiments.mipnerf_dyn.warp import WarpShape
from toolkit.experiments.nerf.encodings import MOST_OCTAVES
from toolkit.experiments.nerf.field import FieldShape
from toolkit.experiments.nerf.schedule import Rates


@dataclass(frozen=True)
class OptimizerSettings(Rates):
    warp_lr_factor: float


@dataclass(frozen=True)
class EvaluationSettings:
    split: str
    every: int
    chunk_size: int
    animation_frames: int


@dataclass(frozen=True)
class Settings:
    steps: int
    batch_size: int
    micro_batch_size: int
    random_background: bool
    data_root: Path | None
    downscale: int
    model: ModelShape
    optimizer: OptimizerSettings
    evaluation: EvaluationSettings


def read_settings(config: DictConfig) -> Settings:
    read = ConfigReader(config)
    root = read.optional_text("data.root")
    return Settings(
        steps=read.whole("steps", least=0),
        batch_size=read.whole("batch_size"),
        micro_batch_size=read.whole("micro_batch_size"),
        random_background=read.choice("background", ("random", "white")) == "random",
        data_root=None if root is None else Path(root),
        downscale=read.whole("data.downscale"),
        model=_model_shape(read),
        optimizer=OptimizerSettings(
            lr=read.positive("optimizer.lr"),
            final_lr=read.positive("optimizer.final_lr"),
            warmup_steps=read.whole("optimizer.warmup_steps", least=0),
            warp_lr_factor=read.positive("optimizer.warp_lr_factor"),
        ),
        evaluation=EvaluationSettings(
            split=read.choice("evaluation.split", SPLITS),
            every=read.whole("evaluation.every", least=0),
            chunk_size=read.whole("evaluation.chunk_size"),
            animation_frames=read.whole("evaluation.animation_frames", least=0),
        ),
    )


def _model_shape(read: ConfigReader) -> ModelShape:
    field = FieldShape(
        depth=read.whole("model.field.depth"),
        width=read.whole("model.field.width"),
        view_dependent=read.switch("model.field.view_dependent"),
    )
    warp = WarpShape(
        depth=read.whole("model.warp_net.depth"),
        width=read.whole("model.warp_net.width"),
        position_octaves=read.whole("model.warp_net.position_octaves", least=0, most=MOST_OCTAVES),
        time_octaves=read.whole("model.warp_net.time_octaves", least=0, most=MOST_OCTAVES),
    )
    return ModelShape(
        intervals=read.whole("model.intervals"),
        octaves=read.whole("model.octaves", most=MOST_OCTAVES),
        field=field,
        warp=warp if read.switch("model.warp") else None,
    )
