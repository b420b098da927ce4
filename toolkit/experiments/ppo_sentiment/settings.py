"""The experiment's config, checked once and turned into plain values."""

from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig

from toolkit.experiments.config_reader import ConfigReader


@dataclass(frozen=True)
class PpoSettings:
    clip: float
    gae_lambda: float
    value_weight: float
    stop_kl: float
    kl_coefficient: float
    kl_target: float
    kl_gain: float


@dataclass(frozen=True)
class CloningSettings:
    keep: float


@dataclass(frozen=True)
class UpdateSettings:
    passes: int
    per_pass: int
    micro_batch_size: int


@dataclass(frozen=True)
class Settings:
    steps: int
    batch_size: int
    micro_batch_size: int
    data_root: Path | None
    prompt_words: int
    held_out: float
    policy_model: str
    tuned_layers: int
    new_tokens: int
    temperature: float
    reward_model: str
    reward_label: str
    algorithm: PpoSettings | CloningSettings
    updates: UpdateSettings
    lr: float
    value_lr: float
    gradient_clip: float
    evaluate_every: int
    evaluation_episodes: int
    predict_prompt: str | None


def read_settings(config: DictConfig) -> Settings:
    read = ConfigReader(config)
    root = read.optional_text("data.root")
    return Settings(
        steps=read.whole("steps", least=0),
        batch_size=read.whole("batch_size"),
        micro_batch_size=read.whole("micro_batch_size"),
        data_root=None if root is None else Path(root),
        prompt_words=read.whole("data.prompt_words"),
        held_out=read.number("data.held_out", most=1),
        policy_model=read.text("policy.model"),
        tuned_layers=read.whole("policy.tuned_layers"),
        new_tokens=read.whole("policy.new_tokens"),
        temperature=read.positive("policy.temperature"),
        reward_model=read.text("reward.model"),
        reward_label=read.text("reward.label"),
        algorithm=_algorithm(read),
        updates=UpdateSettings(
            passes=read.whole("updates.passes"),
            per_pass=read.whole("updates.per_pass"),
            micro_batch_size=read.whole("updates.micro_batch_size"),
        ),
        lr=read.positive("optimizer.lr"),
        value_lr=read.positive("optimizer.value_lr"),
        gradient_clip=read.positive("optimizer.clip"),
        evaluate_every=read.whole("evaluation.every", least=0),
        evaluation_episodes=read.whole("evaluation.episodes"),
        predict_prompt=read.optional_text("predict.prompt"),
    )


def _algorithm(read: ConfigReader) -> PpoSettings | CloningSettings:
    if read.choice("alg.name", ("ppo", "bc")) == "bc":
        return CloningSettings(keep=read.number("alg.keep", most=1))
    return PpoSettings(
        clip=read.positive("alg.clip"),
        gae_lambda=read.number("alg.gae_lambda", most=1),
        value_weight=read.number("alg.value_weight"),
        stop_kl=read.positive("alg.stop_kl"),
        kl_coefficient=read.number("alg.kl.coefficient"),
        kl_target=read.positive("alg.kl.target"),
        kl_gain=read.number("alg.kl.gain", most=1),
    )
