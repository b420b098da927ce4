"""Small trainers of Transformers and TRL, for toolkit and for their own `train`."""

import copy
import random
import tempfile
from functools import partial

import datasets
import tokenizers
import torch
import transformers
from faults import strike
from torch import nn

import toolkit

WORDS = ["<pad>", "<end>", *"abcdefghijklmn"]


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def texts(count, seed):
    """Of several lengths, so that batches differ in their number of labels."""
    draw = random.Random(seed)
    return [" ".join(WORDS[(start := draw.randint(2, 8)) : start + draw.randint(2, 8)]) for _ in range(count)]


def model_of(kind=transformers.LlamaForCausalLM, dropout=0.0):
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), initializer_range=0.2, attention_dropout=dropout, **sizes)
    config.pad_token_id, config.bos_token_id, config.eos_token_id = 0, None, 1
    return kind(config)


def arguments(kind=transformers.TrainingArguments, **options):
    usual = {"output_dir": tempfile.mkdtemp(dir="."), "bf16": False, "disable_tqdm": True}
    usual |= {"use_cpu": not torch.cuda.is_initialized()}
    usual |= {"optim": "sgd", "learning_rate": 0.2, "max_steps": 20, "train_sampling_strategy": "sequential"}
    usual |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "per_device_eval_batch_size": 4}
    return kind(**usual | {"eval_strategy": "epoch", "logging_steps": 5, "save_strategy": "no"} | options)


class Watching(transformers.TrainerCallback):
    def __init__(self):
        self.events = []

    def on_step_begin(self, args, state, control, **_):
        strike(state.global_step + 1)

    def on_epoch_begin(self, args, state, control, **_):
        self.events.append(("begin", state.global_step))

    def on_epoch_end(self, args, state, control, **_):
        self.events.append(("end", state.global_step, state.epoch))


def accuracy(found):
    return {"accuracy": (found.predictions == found.label_ids).mean(), "eval_first": found.predictions.sum()}


def language(model, size=48, kind=transformers.Trainer, callbacks=(), streams=False, **options):
    words = tokenizer()
    padded = partial(words, padding=streams)  # Accelerate joins a stream's batches
    train, held_out = (datasets.Dataset.from_dict(padded(each)) for each in (texts(size, 0), texts(10, 1)))
    return kind(
        model,
        arguments(**options),
        transformers.DataCollatorForLanguageModeling(words, mlm=False),
        train.to_iterable_dataset() if streams else train,
        held_out.to_iterable_dataset() if streams else held_out,
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
        callbacks=[Watching(), *callbacks],
    )


class Weighted(transformers.Trainer):
    """A loss of its own, which ignores the number of labels, on a data set that is a list."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        loss = nn.functional.cross_entropy(outputs.logits, inputs["labels"], torch.tensor([1.0, 2.0]))
        return (loss, outputs) if return_outputs else loss


def classifying(model):
    words = tokenizer()
    samples = [words(text) | {"label": int("e" in text)} for text in texts(29, 0)]
    options = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.3}}
    sets = {"one": samples[:5], "other": samples[5:12]}
    args = arguments(metric_for_best_model="one_loss", learning_rate=0.05, **options)
    return Weighted(model, args, None, samples, sets, words, callbacks=[Watching()])


class Logging(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        self.log({"largest": outputs.logits.max().item()})
        return (loss, outputs) if return_outputs else loss


class Halting(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = control.should_epoch_stop = state.global_step == 10


def with_habits(model):
    """It is evaluated before it trains, logs inside its loss, and is stopped within an epoch."""
    (trainer := language(model, kind=Logging, callbacks=[Halting()])).evaluate()
    return trainer


def lora(dropout=0.0):
    import peft

    return peft.LoraConfig(r=2, lora_dropout=dropout, task_type="CAUSAL_LM", init_lora_weights="gaussian")


def sft(model, peft_config=None, **options):
    import trl

    train, held_out = (datasets.Dataset.from_dict({"text": each}) for each in (texts(48, 0), texts(10, 1)))
    args = arguments(trl.SFTConfig, **options)
    return trl.SFTTrainer(
        model, args, None, train, held_out, tokenizer(), callbacks=[Watching()], peft_config=peft_config
    )


def dpo(model, peft_config=None, **options):
    import trl

    def pairs(count):
        columns = {"prompt": texts(count, 0), "chosen": texts(count, 1), "rejected": texts(count, 2)}
        return datasets.Dataset.from_dict({name: [f" {each} " for each in some] for name, some in columns.items()})

    return trl.DPOTrainer(
        model,
        None if peft_config else copy.deepcopy(model),
        arguments(trl.DPOConfig, beta=0.5, **options),
        train_dataset=pairs(48),
        eval_dataset=pairs(6),
        processing_class=tokenizer(),
        callbacks=[Watching()],
        peft_config=peft_config,
    )


def stopping(model, **options):
    """The evaluation's first figure only rises and falls by chance, so the best step is not the last."""
    options |= {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    callbacks = [transformers.EarlyStoppingCallback(3, 0.2)]
    return language(model, 41, callbacks=callbacks, load_best_model_at_end=True, **options)


SHUFFLED = {"train_sampling_strategy": "random"}
CASES = {
    "plain": lambda model: language(model, warmup_steps=3, weight_decay=0.1, max_grad_norm=0.5),
    "ragged": lambda model: language(model, 41, max_steps=-1, num_train_epochs=2.5, eval_on_start=True, **SHUFFLED),
    "one_batch": lambda model: language(model, gradient_accumulation_steps=1, gradient_checkpointing=True, bf16=True),
    "stopping": stopping,
    "stream": lambda model: language(model, 200, streams=True, eval_strategy="steps"),
    "classifying": classifying,
    "habits": with_habits,
    "sft": sft,
    "sft_lora": lambda model: sft(model, lora()),
    "dpo": lambda model: dpo(model, sync_ref_model=True, ref_model_sync_steps=4),
    "dpo_lora": lambda model: dpo(model, lora()),
}
NOISY = {"optim": "adamw_torch_fused", "learning_rate": 0.02, "max_steps": 10} | SHUFFLED
NOISY_CASES = {
    "plain": lambda model: stopping(model, **NOISY | {"max_steps": 40, "neftune_noise_alpha": 1}),
    "habits": with_habits,
    "sft": lambda model: sft(model, lora(0.1), **NOISY),
    "dpo": lambda model: dpo(model, sync_ref_model=True, ref_model_sync_steps=4, disable_dropout=False, **NOISY),
}


def beside_the_trainer(run):
    is_classifier = run.config.case == "classifying"
    start, found = model_of(*[transformers.LlamaForSequenceClassification] * is_classifier), {}
    for name in ("theirs", "ours"):
        torch.manual_seed(0)  # for LoRA's weights
        trainer = CASES[run.config.case](copy.deepcopy(start))
        before = nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
        output = toolkit.transformers.fit(run, trainer) if name == "ours" else trainer.train()
        weights = nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
        found[name] = {"weights": weights, "moved": (weights - before).abs().max(), "output": output[:2]}
        (watching,) = (each for each in trainer.callback_handler.callbacks if isinstance(each, Watching))
        found[name] |= {"log": trainer.state.log_history[:-1], "events": watching.events}
    return found


def noisy(run):
    trainer = NOISY_CASES[run.config.case](model_of(dropout=0.2))
    output = toolkit.transformers.fit(run, trainer)
    trainer.save_model(run.output_dir / "model")
    loss = trainer.evaluate()["eval_loss"]
    trainer.end()
    return {"output": output, "loss": loss, "best": trainer.state.best_metric}


class Meddling(transformers.Trainer):
    def training_step(self, *arguments): ...


class Peeking(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *arguments, **options): ...


def refused(run):
    options = {"auto_find_batch_size": True, "optim": "schedule_free_sgd", "resume_from_checkpoint": "x", "fp16": True}
    options |= {"load_best_model_at_end": True, "save_strategy": "epoch", "metric_for_best_model": "accuracy"}
    trainer = language(model_of(), kind=Meddling, callbacks=[Peeking()], report_to="tensorboard", **options)
    toolkit.transformers.fit(run, trainer)


def mistaken(run):
    trainer = language(model := model_of(), streams=run.config.case == "stream", max_steps=1)
    if run.config.case == "optimizer":
        trainer.optimizer = torch.optim.SGD(model.lm_head.parameters(), 0.1)
    for _ in range(2):
        toolkit.transformers.fit(run, trainer)
