"""The experiment's entry: read the subject, train, then evaluate or predict."""

from functools import partial

import toolkit
from toolkit.experiments.compiling import compile_for_training
from toolkit.experiments.mipnerf_pose import studio
from toolkit.experiments.mipnerf_pose.model import PosedMipNerf
from toolkit.experiments.mipnerf_pose.settings import Settings
from toolkit.experiments.mipnerf_pose.subject import VALIDATION, Subject
from toolkit.experiments.mipnerf_pose.training import ViewSamples, make_optimizer, only_sample, view_loss
from toolkit.experiments.mipnerf_pose.views import Split
from toolkit.experiments.nerf.evaluation import Evaluator
from toolkit.experiments.nerf.schedule import make_schedule

DEBUG_VIEWS = 2


def main(run: toolkit.Run) -> None:
    settings = run.settings(Settings)
    reported = "test" if run.mode == "predict" else settings.evaluation.split
    splits = _read_splits(run, settings, reported)
    views = splits["train"].views
    motion = views[0].motion
    # Trained weights fit only their own skeleton. A new run on them may well be of another animal.
    motion.require_skeleton(run.keep("skeleton", lambda: motion.skeleton, inherit=False), "the trained model")

    model = PosedMipNerf(settings.model, settings.pos_enc, settings.snarf, bone_count=len(motion.rest_tails))
    if settings.compile:  # around the trunk, the samples near the body decide what runs
        compile_for_training(model.field.trunk, any_rows=True)
    learner = run.learner(
        "model",
        model,
        lambda _: make_optimizer(model, settings.optimizer),
        schedule=lambda optimizer: make_schedule(optimizer, settings.optimizer, settings.steps),
    )
    samples = ViewSamples(views, settings.rays_per_view, settings.model.world_dist)
    data = run.loader(samples, batch_size=settings.batch_size, micro_batch_size=1, collate=only_sample)
    loss = partial(view_loss, settings=settings)
    evaluator = Evaluator(run, model, settings.evaluation.chunk_size)
    every, most_views = settings.evaluation.every, DEBUG_VIEWS if run.debug else settings.evaluation.views
    validation = splits[VALIDATION].at_most(most_views)

    for step in run.steps(settings.steps):
        run.log(learner.update(loss, next(data)))
        if every and step % every == 0 and step < settings.steps:
            run.log(evaluator.score(validation))

    if run.mode == "train" and reported != VALIDATION:
        run.log(evaluator.score(validation))  # the last checkpoint competes for best on this
    if run.mode == "predict":
        shots = map(splits[reported].shot, range(len(splits[reported])))
        evaluator.write_pictures(shots, run.output_dir / reported, run.output_dir / "animation.gif")
    else:
        run.log(evaluator.score(splits[reported].at_most(most_views), run.output_dir / reported))


def _read_splits(run: toolkit.Run, settings: Settings, reported: str) -> dict[str, Split]:
    root = settings.data.root
    if root is None:
        root = run.dir / "data"
        with run.main_first():
            studio.ensure_subject(root)
    # Training checks the other splits too: once the run has hashed its data, it is too late to repair a file.
    splits = Subject(root, settings.data.downscale).read_splits(required=("train", VALIDATION, reported))
    views = [view for split in splits.values() for view in split.views]
    run.map(lambda index: views[index].check(settings.model.world_dist), range(len(views)))
    return splits
