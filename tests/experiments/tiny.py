"""The built-in experiments at a tiny size, and a reference run of each that all test files share."""

import shutil
from dataclasses import dataclass

from harness import toolkit

SIDE = 8


@dataclass(frozen=True)
class Tiny:
    name: str
    experiment: str
    overrides: list[str]
    preload: tuple[str, ...] = ()

    def command(self, *overrides):
        return ["train", self.experiment, "run_dir=run", *self.overrides, *overrides]

    def toolkit(self, *arguments, cwd):
        return toolkit(*arguments, cwd=cwd, preload=self.preload)

    def train(self, *overrides, cwd):
        self.toolkit(*self.command(*overrides), cwd=cwd)
        return cwd / "run"

    def reference(self, once):
        """A finished run on one rank with no workers."""
        return once(self.name, lambda folder: self.train("nproc=1", "workers=0", cwd=folder)) / "run"

    def use_copy(self, reference, folder, command, *options):
        """Run eval or predict on a copy of the reference run, and return the folder that it wrote."""
        output = shutil.copytree(reference, folder / "run") / "output"
        before = set(output.iterdir())
        self.toolkit(command, "run", "nproc=1", *options, cwd=folder)
        (written,) = set(output.iterdir()) - before
        return written


DYN = Tiny(
    "dyn",
    "mipnerf_dyn",
    [
        "steps=60",
        "batch_size=64",
        "micro_batch_size=16",
        f"data.downscale={64 // SIDE}",
        "model.intervals=6",
        "model.octaves=3",
        "model.field={depth:2,width:16,view_dependent:true}",
        "model.warp_net={depth:1,width:8}",
        "optimizer.warmup_steps=5",
        "evaluation={every:25,chunk_size:24,animation_frames:3}",
        "checkpoint.every=10",
    ],
)
SNARF = Tiny(
    "snarf",
    "mipnerf_pose",
    [
        "steps=30",
        "batch_size=3",
        "rays_per_view=16",
        f"data.downscale={64 // SIDE}",
        "model={intervals:6,octaves:3,field:{depth:2,width:16},shading:implicit_AO}",
        "snarf={offsets:true,net:{depth:1,width:16},solver:{steps:4}}",
        "optimizer.warmup_steps=3",
        "evaluation={every:12,views:3,chunk_size:24}",
        "checkpoint.every=5",
    ],
)
NARF = Tiny("narf", "mipnerf_pose", [*SNARF.overrides, "pos_enc=narf"])
DIALOG = Tiny(
    "dialog",
    "dialog_lm",
    [
        "epochs=0.5",
        "batch_size=12",
        "micro_batch_size=3",
        "data.held_out=0.02",
        "model={depth:1,width:32,heads:2,context:64,dropout:0.05}",
        "optimizer={lr:0.02,warmup_steps:10}",
        "evaluation.every=50",
        "samples={count:3,new_tokens:10}",
        "checkpoint.every=10",
    ],
)


def sentiment(once, alg):
    from experiments.tiny_models import save_tiny_models

    models = once("sentiment-models", save_tiny_models)
    overrides = [
        f"policy.model={models / 'policy'}",
        f"reward.model={models / 'reward'}",
        "steps=30",
        "batch_size=24",
        "micro_batch_size=6",
        "policy={tuned_layers:1,new_tokens:12}",
        "updates={passes:3,per_pass:1,micro_batch_size:6}",
        "optimizer.lr=0.005",
        "evaluation={every:15,episodes:40}",
        "checkpoint.every=4",
        "alg.stop_kl=0.001" if alg == "ppo" else f"alg={alg}",
    ]
    networks = [f"transformers.models.{name}.modeling_{name}" for name in ("auto", "gpt2", "distilbert")]
    return Tiny(alg, "ppo_sentiment", overrides, (*networks, "transformers.models.auto.tokenization_auto"))
