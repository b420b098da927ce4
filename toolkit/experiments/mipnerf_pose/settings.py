"""The experiment's config, checked once and turned into plain values."""

from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from toolkit import ToolkitError
from toolkit.experiments.config_reader import ConfigReader
from toolkit.experiments.mipnerf_pose.broyden import SolverLimits
from toolkit.experiments.mipnerf_pose.model import ENCODERS, SHADINGS, ModelShape
from toolkit.experiments.mipnerf_pose.skinning import SkinningShape
from toolkit.experiments.mipnerf_pose.snarf import SnarfShape
from toolkit.experiments.mipnerf_pose.subject import SPLITS
from toolkit.experiments.nerf.encodings import MOST_OCTAVES
from toolkit.experiments.nerf.field import FieldShape
from toolkit.experiments.nerf.schedule import Rates


@dataclass(frozen=True)
class OptimizerSettings(Rates):
    encoder_lr_factor: float


@dataclass(frozen=True)
class EvaluationSettings:
    split: str
    every: int
    views: int
    chunk_size: int


@dataclass(frozen=True)
class Settings:
    steps: int
    batch_size: int
    rays_per_view: int
    background_per_ray: bool
    penalty_weights: dict[str, float]
    data_root: Path | None
    downscale: int
    model: ModelShape
    optimizer: OptimizerSettings
    evaluation: EvaluationSettings


def read_settings(config: DictConfig) -> Settings:
    _refuse_sharded_snarf(config)
    read = ConfigReader(config)
    root = read.optional_text("data.root")
    return Settings(
        steps=read.whole("steps", least=0),
        batch_size=read.whole("batch_size"),
        rays_per_view=read.whole("rays_per_view"),
        background_per_ray=read.choice("background", ("per_ray", "per_view")) == "per_ray",
        penalty_weights={name: read.number(f"snarf.{name}") for name in ("bone_loss", "offset_loss")},
        data_root=None if root is None else Path(root),
        downscale=read.whole("data.downscale"),
        model=ModelShape(
            pos_enc=read.choice("pos_enc", ENCODERS),
            shading=read.choice("model.shading", SHADINGS),
            world_dist=read.positive("model.world_dist"),
            intervals=read.whole("model.intervals"),
            octaves=read.whole("model.octaves", most=MOST_OCTAVES),
            field=FieldShape(read.whole("model.field.depth"), read.whole("model.field.width"), view_dependent=False),
            snarf=_snarf_shape(read),
        ),
        optimizer=OptimizerSettings(
            lr=read.positive("optimizer.lr"),
            final_lr=read.positive("optimizer.final_lr"),
            warmup_steps=read.whole("optimizer.warmup_steps", least=0),
            encoder_lr_factor=read.positive("optimizer.encoder_lr_factor"),
        ),
        evaluation=EvaluationSettings(
            split=read.choice("evaluation.split", tuple(SPLITS)),
            every=read.whole("evaluation.every", least=0),
            views=read.whole("evaluation.views"),
            chunk_size=read.whole("evaluation.chunk_size"),
        ),
    )


def _refuse_sharded_snarf(config: DictConfig) -> None:
    stage = config.deepspeed.stage
    if stage is None:
        stage = OmegaConf.select(config, "deepspeed.config.zero_optimization.stage")
    if (config.get("pos_enc"), config.backend, stage) == ("snarf", "deepspeed", 3):
        raise ToolkitError(
            "pos_enc=snarf cannot train under ZeRO stage 3, where all ranks must call each layer equally often: "
            "its search takes as many steps as it needs. Set deepspeed.stage to 0, 1 or 2."
        )


def _snarf_shape(read: ConfigReader) -> SnarfShape:
    return SnarfShape(
        skinning=SkinningShape(
            depth=read.whole("snarf.net.depth"),
            width=read.whole("snarf.net.width"),
            octaves=read.whole("snarf.net.octaves", least=0, most=MOST_OCTAVES),
            offsets=read.switch("snarf.offsets"),
        ),
        solver=SolverLimits(read.whole("snarf.solver.steps"), read.positive("snarf.solver.tolerance")),
        nearest_bones=read.whole("snarf.nearest_bones"),
        cano_dist=read.positive("snarf.cano_dist"),
    )
