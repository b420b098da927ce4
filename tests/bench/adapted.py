"""An adapter's step beside its own tool's, on one process: `python adapted.py TASK_AS_JSON` is one contender.

Both get the same module or trainer. The tools keep their defaults, but write no checkpoint and draw no progress bar.
"""

import json
import os
import sys
from types import SimpleNamespace

# By the name in the table: the tool, and the model's width.
CASES = {
    "Lightning, MLP": ("lightning", 64),
    "Lightning, transformer": ("lightning", 128),
    "Transformers, 2 layers of 32": ("transformers", 32),
    "Transformers, 2 layers of 128": ("transformers", 128),
    "TRL's SFT, 2 layers of 128": ("trl", 128),
}
_STEPS, _VOCABULARY, _LENGTH, _BATCH, _ACCUMULATED = 10**6, 256, 64, 8, 4


def language_model(width):
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=_VOCABULARY, **sizes))


def with_lightning(task, turns, run):
    import lightning
    import torch

    import toolkit

    is_small, width = task.workload.endswith("MLP"), CASES[task.workload][1]

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            layers = torch.nn.Linear(_LENGTH, width), torch.nn.GELU(), torch.nn.Linear(width, _LENGTH)
            self.net = torch.nn.Sequential(*layers) if is_small else language_model(width)

        def training_step(self, batch, number):
            if number % _ACCUMULATED == 0:
                turns.before_step()
            (x,) = batch
            loss = (self.net(x.float()) - x).square().mean() if is_small else self.net(x, labels=x).loss
            self.log("train/loss", loss, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3, fused=True)

    tokens = torch.utils.data.TensorDataset(torch.randint(_VOCABULARY, (2**14, _LENGTH)))
    loader = torch.utils.data.DataLoader(tokens, _BATCH, shuffle=True)
    options = {"max_steps": _STEPS, "accumulate_grad_batches": _ACCUMULATED, "gradient_clip_val": 1.0}
    if run:
        toolkit.lightning.fit(run, Module(), train_dataloaders=loader, **options)
    else:
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "default_root_dir": task.folder}
        lightning.Trainer(devices=1, **options, **quiet).fit(Module(), loader)


def with_transformers(task, turns, run):
    import datasets
    import tokenizers
    import torch
    import transformers

    import toolkit

    class TakingTurns(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            turns.before_step()

    tool, width = CASES[task.workload]
    tokens = torch.randint(1, _VOCABULARY, (2**12, _LENGTH)).tolist()
    data = datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens})
    options = {"output_dir": f"{task.store}-output", "max_steps": _STEPS, "save_strategy": "no", "disable_tqdm": True}
    options |= {"per_device_train_batch_size": _BATCH, "gradient_accumulation_steps": _ACCUMULATED, "bf16": False}
    parts = {"train_dataset": data, "callbacks": [TakingTurns()]}
    if tool == "trl":
        import trl

        os.environ["CI"] = "1"  # or it reports to the hub
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
        parts["processing_class"] = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
        trainer = trl.SFTTrainer(language_model(width), trl.SFTConfig(**options), **parts)
    else:
        trainer = transformers.Trainer(language_model(width), transformers.TrainingArguments(**options), **parts)
    toolkit.transformers.fit(run, trainer) if run else trainer.train()


def train(run=None):
    from contenders import Turns

    task = SimpleNamespace(**json.loads(sys.argv[1]))
    (with_lightning if CASES[task.workload][0] == "lightning" else with_transformers)(task, Turns(task), run)


if __name__ == "__main__":
    task = json.loads(sys.argv[1])
    if task["tool"] == "toolkit":
        import toolkit

        toolkit.launch(train, {"nproc": 1, "run_dir": task["folder"]})
    else:
        train()
