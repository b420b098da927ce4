"""The experiment's entry: read the scene, train, then evaluate or predict."""

from dataclasses import replace
from functools import partial

import toolkit
from toolkit.experiments.compiling import compile_for_training
from toolkit.experiments.mipnerf_dyn import spheres
from toolkit.experiments.mipnerf_dyn.model import DynamicMipNerf
from toolkit.experiments.mipnerf_dyn.pixels import Pixels, already_collated
from toolkit.experiments.mipnerf_dyn.scene import Scene
from toolkit.experiments.mipnerf_dyn.settings import Settings
from toolkit.experiments.mipnerf_dyn.training import make_optimizer, pixel_loss
from toolkit.experiments.nerf.evaluation import Evaluator
from toolkit.experiments.nerf.schedule import make_schedule

DEBUG_ANIMATION_FRAMES = 2


def main(run: toolkit.Run) -> None:
    settings = run.settings(Settings)
    scene = _open_scene(run, settings)
    reported = "test" if run.mode == "predict" else settings.evaluation.split
    # Training reads a test split too: once the run has hashed its data, it is too late to repair a file.
    splits = scene.read_splits(required=("train", "val", reported))

    model = DynamicMipNerf(settings.model if scene.moves else replace(settings.model, warp=False))
    if settings.compile:
        compile_for_training(model)
    learner = run.learner(
        "model",
        model,
        lambda _: make_optimizer(model, settings.optimizer),
        schedule=lambda optimizer: make_schedule(
            optimizer, settings.optimizer, settings.steps, settings.optimizer.decay
        ),
    )
    data = run.loader(
        Pixels(splits["train"], settings.data.object_repeats),
        batch_size=settings.batch_size,
        micro_batch_size=settings.micro_batch_size,
        collate=already_collated,
    )
    loss = partial(pixel_loss, random_background=settings.background == "random")
    evaluator = Evaluator(run, model, settings.evaluation.chunk_size)
    every, animation_frames = settings.evaluation.every, settings.evaluation.animation_frames
    if run.debug:
        splits = {name: split.first_frame_only() for name, split in splits.items()}
        animation_frames = min(animation_frames, DEBUG_ANIMATION_FRAMES)

    for step in run.steps(settings.steps):
        run.log(learner.update(loss, next(data)))
        if every and step % every == 0 and step < settings.steps:
            run.log(evaluator.score(splits["val"]))

    if run.mode == "train" and reported != "val":
        run.log(evaluator.score(splits["val"]))  # the last checkpoint competes for best on this
    if run.mode == "predict":
        evaluator.write_pictures(map(splits[reported].shot, range(len(splits[reported]))), run.output_dir / reported)
    else:
        run.log(evaluator.score(splits[reported], run.output_dir / reported))
    if run.mode != "eval":
        shots = splits[reported].animation(animation_frames, scene_moves=scene.moves)
        evaluator.write_pictures(shots, animation=run.output_dir / "animation.gif")


def _open_scene(run: toolkit.Run, settings: Settings) -> Scene:
    root = settings.data.root
    if root is None:
        root = run.dir / "data"
        with run.main_first():
            spheres.ensure_scene(root)
    scene = Scene(root, settings.data.downscale)
    # Other cameras must not move a trained field. A new run on its weights may well be of another scene.
    scene.placement = run.keep("scene placement", lambda: scene.placement, inherit=False)
    return scene
