"""The experiment's entry: prepare the corpus, train, then evaluate or predict."""

from functools import partial

import toolkit
from toolkit.experiments.compiling import compile_for_training
from toolkit.experiments.dialog_lm.corpus import prepare_corpus
from toolkit.experiments.dialog_lm.evaluation import Evaluator
from toolkit.experiments.dialog_lm.model import DialogueModel
from toolkit.experiments.dialog_lm.settings import Settings
from toolkit.experiments.dialog_lm.training import collate_to_few_lengths, make_optimizer, make_schedule, token_loss
from toolkit.experiments.dialog_lm.windows import collate, count_tokens


def main(run: toolkit.Run) -> None:
    settings = run.settings(Settings)
    corpus = prepare_corpus(run, settings)
    join = collate_to_few_lengths if settings.compile else collate
    data = run.loader(corpus.train, settings.batch_size, settings.micro_batch_size, collate=join)
    steps = data.steps_for(settings.epochs) if settings.steps is None else settings.steps

    model = DialogueModel(corpus.tokenizer.size, settings.model)
    if settings.compile:  # the blocks share their kernels
        for block in model.blocks:
            compile_for_training(block)
    learner = run.learner(
        "model",
        model,
        partial(make_optimizer, settings=settings.optimizer),
        schedule=partial(make_schedule, settings=settings.optimizer, steps=steps),
        clip=settings.optimizer.clip,
    )
    evaluator = Evaluator(run, model, corpus, settings.micro_batch_size)
    run.log(vocabulary=corpus.tokenizer.size, train_tokens=corpus.train.token_count, val_tokens=corpus.val.token_count)

    for step in run.steps(steps):
        run.log(learner.update(token_loss, next(data), weight=count_tokens), epoch=data.epoch)
        if settings.evaluation.every and step % settings.evaluation.every == 0 and step < steps:
            run.log({"val/loss": evaluator.loss()})

    if run.mode != "predict":
        run.log({"val/loss": evaluator.loss()})
    if run.mode != "eval" and (samples := evaluator.samples(settings.samples)):
        run.log(sample=" ".join(samples[0].split()))
        if run.is_main:
            (run.output_dir / "samples.txt").write_text("\n\n---\n\n".join(samples) + "\n", encoding="utf-8")
