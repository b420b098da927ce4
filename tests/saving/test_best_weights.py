"""`run.load_best`, and the recipe of docs/guides/fine-tune.md."""

import random
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from toolkit import open_run

from harness import code_block, rows, show, toolkit

PAGE = "docs/guides/fine-tune.md"
WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "slept"]
STOPS_EARLY = """
import torch


def main(run):
    model = torch.nn.Linear(1, 1)
    learner = run.learner("model", model, lambda parameters: torch.optim.SGD(parameters, 0.1))
    for step in run.steps(9):
        learner.update(lambda model, batch: model(batch).sum(), [torch.ones(1, 1)])
        run.log({"val/loss": abs(step - 2), "bias": model.bias})
        if step == 5:
            break
    model.eval()
    run.log({"best": run.load_best(), "val/loss": -1, "exported": model.bias, "training": model.training})
"""


@pytest.mark.parametrize("backend", ["exact", pytest.param("fsdp", marks=pytest.mark.long)])
def test_the_best_weights_come_back_and_what_is_logged_of_them_does_not_rate_the_last(project, backend):
    run = project / f"early-{backend}"
    (project / "early.py").write_text(STOPS_EARLY)
    toolkit(
        "train",
        "cut.yaml",
        "entry=early.main",
        "nproc=2",
        "++checkpoint.keep=1",
        f"backend={backend}",
        f"run_dir={run}",
        cwd=project,
    )
    _, second, *_, last = rows(run)
    assert (last["best"], last["exported"], last["training"]) == (2, second["bias"], False)
    assert (show(run)["best_checkpoint"], show(run)["checkpoints"]) == (2, [2, 5])
    assert open_run(run).weights(checkpoint="last")["bias"] == last["bias"]


def train_the_recipe(folder, *overrides):
    (folder / "lora.py").write_text(code_block(PAGE, "get_peft_model"))
    (folder / "lora.yaml").write_text(code_block(PAGE, "entry: lora.", "yaml"))
    (folder / "text.txt").write_text(" ".join(random.Random(0).choices(WORDS, k=300)))
    short = ("device=cpu", "length=8", "validate_every=1", "checkpoint.every=1", "checkpoint.keep=200")
    toolkit("train", "lora.yaml", "run_dir=runs/lora", *short, *overrides, cwd=folder, timeout=900)
    return open_run(folder / "runs" / "lora")


def assert_the_best_adapter_loads(run, base):
    names = {"toolkit": SimpleNamespace(open_run=open_run)}
    exec(code_block(PAGE, "PeftModel").replace("distilbert/distilgpt2", base), names)
    assert run.best_checkpoint < run.step
    torch.testing.assert_close(dict(names["model"].state_dict()), run.weights(), rtol=0, atol=0)
    names["model"].load_state_dict(run.weights(checkpoint="last"))
    exec(code_block(PAGE, "open_run"), names)
    later, within = (f"{each}/adapter_model.safetensors" for each in ("adapter", "runs/lora/output/adapter"))
    torch.testing.assert_close(safetensors.torch.load_file(later), safetensors.torch.load_file(within), rtol=0, atol=0)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_recipe_exports_the_best_adapter_of_a_tiny_model(tmp_path, monkeypatch):
    import tokenizers
    import transformers

    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: k for k, word in enumerate(WORDS)}, "the"))
    vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary).save_pretrained(tmp_path / "tiny")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)
    assert_the_best_adapter_loads(train_the_recipe(tmp_path, "base=tiny", "lr=0.3", "nproc=2"), "tiny")


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_later_checkpoint_of_distilgpt2_adds_under_2_mb(tmp_path, monkeypatch):
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("needs the Hugging Face hub")
    monkeypatch.chdir(tmp_path)
    run = train_the_recipe(tmp_path, "lr=0.03", "nproc=1")
    seen, added = set(), []
    for checkpoint in sorted(tmp_path.glob("runs/lora/checkpoints/*")):
        sizes = {each.stat().st_ino: each.stat().st_size for each in checkpoint.iterdir()}
        added.append(sum(sizes[inode] for inode in sizes.keys() - seen))
        seen |= sizes.keys()
    assert max(added[1:]) < 2e6 < added[0]
    assert_the_best_adapter_loads(run, config.name_or_path)
