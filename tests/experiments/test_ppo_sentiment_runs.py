"""The experiment through the real command, on tiny models that the tests make."""

import json
import shutil
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from toolkit import ToolkitError
from toolkit.experiments.ppo_sentiment.policy import FrozenModel
from toolkit.experiments.ppo_sentiment.pretrained import load_frozen
from toolkit.experiments.ppo_sentiment.prompts import BUILT_IN
from toolkit.experiments.ppo_sentiment.reward import Reward
from toolkit.experiments.ppo_sentiment.rollouts import Sampler

from harness import files_of, kill_9, rows, show, started, toolkit, wait_for_step

STEPS = 30


def save_tiny_models(folder):
    """A random GPT-2, and a classifier that likes texts in which most tokens have odd numbers."""
    bpe = Tokenizer(models.BPE(unk_token="?"))
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    bpe.train_from_iterator(BUILT_IN, trainers.BpeTrainer(vocab_size=70, special_tokens=["?"], show_progress=False))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, pad_token="?")
    torch.manual_seed(0)
    shape = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0}
    policy = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, **shape))
    with torch.no_grad():
        # The output layer is frozen, so it must tell even tokens from odd ones as it stands.
        policy.lm_head.weight[::2, 0] += 0.5
    config = transformers.DistilBertConfig(n_layers=1, dim=2, n_heads=1, hidden_dim=2, **shape)
    config.id2label = {0: "NEGATIVE", 1: "POSITIVE"}
    reward = transformers.DistilBertForSequenceClassification(config)
    with torch.no_grad():
        reward.distilbert.embeddings.position_embeddings.weight.zero_()
        words = reward.distilbert.embeddings.word_embeddings.weight
        words[:] = torch.eye(2)[torch.arange(len(words)) % 2]
        attention = reward.distilbert.transformer.layer[0].attention
        attention.v_lin.weight[:], attention.out_lin.weight[:] = torch.eye(2), 100 * torch.eye(2)
        reward.pre_classifier.weight[:], reward.classifier.weight[:] = torch.eye(2), 3 * torch.eye(2)
    for name, network in {"policy": policy, "reward": reward}.items():
        network.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_tiny_models(folder)
    return [
        "train",
        "ppo_sentiment",
        f"policy.model={folder / 'policy'}",
        f"reward.model={folder / 'reward'}",
        f"steps={STEPS}",
        "batch_size=24",
        "micro_batch_size=6",
        "policy={tuned_layers:1,new_tokens:12}",
        "updates={passes:3,per_pass:1,micro_batch_size:6}",
        "optimizer.lr=0.005",
        "evaluation={every:15,episodes:40}",
        "checkpoint.every=4",
        "run_dir=run",
    ]


@pytest.fixture(scope="module")
def ppo(tiny):
    return [*tiny, "alg.stop_kl=0.001"]


@pytest.fixture(scope="module")
def reference(ppo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ppo_sentiment")
    toolkit(*ppo, "nproc=1", cwd=folder)
    return folder / "run"


def samples(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def saved_parts(run_dir):
    weights = load_file(max(run_dir.glob("checkpoints/*/policy.safetensors")))
    return {".".join(name.split(".")[:2]) if "blocks" in name else name.split(".")[0] for name in weights}


def test_ppo_raises_the_held_out_reward_and_saves_only_what_it_tunes(reference):
    last = rows(reference)[-1]
    assert last["val/reward_gain"] > 0.15
    for name, metric in {"samples": "val/reward", "reference_samples": "val/reference_reward"}.items():
        rewards = [each["reward"] for each in samples(reference / f"output/{name}.jsonl")]
        assert last[metric] == pytest.approx(sum(rewards) / 40)
    assert saved_parts(reference) == {"blocks.0", "norm", "value_head"}


def test_two_ranks_a_kill_and_a_resume_on_three_change_nothing(ppo, reference, tmp_path):
    assert {2, 3} <= {row["updates"] for row in rows(reference)[1:]}, "some steps must stop early, and some not"
    run_dir = tmp_path / "run"
    with started(*ppo, "nproc=2", cwd=tmp_path) as process:
        wait_for_step(run_dir, 10, process)
        kill_9(process)
    assert show(run_dir)["status"] == "interrupted"
    toolkit("resume", "run", "nproc=3", cwd=tmp_path)
    assert show(run_dir)["digest"] == show(reference)["digest"]
    assert rows(run_dir) == rows(reference)
    assert files_of(run_dir / "output") == files_of(reference / "output")


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")
def test_cloning_learns_too_and_with_sharded_weights(tiny, tmp_path):
    toolkit(*tiny, "alg=bc", "steps=16", "backend=deepspeed", "deepspeed.stage=3", "nproc=1", cwd=tmp_path)
    assert rows(tmp_path / "run")[-1]["val/reward_gain"] > 0.15
    assert saved_parts(tmp_path / "run") == {"blocks.0", "norm"}


def test_eval_repeats_the_best_score_and_predict_continues_a_prompt(reference, tmp_path):
    output = shutil.copytree(reference, tmp_path / "run") / "output"
    toolkit("eval", "run", "nproc=1", cwd=tmp_path)
    best = max(row.get("val/reward", 0) for row in rows(reference))
    assert rows(next(output.glob("eval-*")))[-1]["val/reward"] == best
    toolkit("predict", "run", "nproc=1", "predict.prompt='The book'", "evaluation.episodes=3", cwd=tmp_path)
    texts = [each["text"] for each in samples(next(output.glob("predict-*/samples.jsonl")))]
    assert len(set(texts)) == 3
    assert all(text.startswith("The book") for text in texts)


def test_unfit_models_are_refused_by_name(tmp_path):
    save_tiny_models(tmp_path)
    run = SimpleNamespace(main_first=nullcontext, record_data=Path.exists, log=dict, device="cpu")
    policy, reward = str(tmp_path / "policy"), str(tmp_path / "reward")
    with pytest.raises(ToolkitError, match=r"has no weights for score\.weight"):
        load_frozen(run, "reward", policy, "AutoModelForSequenceClassification")
    with pytest.raises(ToolkitError, match="cannot be loaded"):
        load_frozen(run, "policy", reward, "AutoModelForCausalLM")

    classifier = load_frozen(run, "reward", reward, "AutoModelForSequenceClassification")
    with pytest.raises(ToolkitError, match="the reward model has NEGATIVE, POSITIVE"):
        Reward(*classifier, label="joy")
    with pytest.raises(ToolkitError, match="is a distilbert model, but must be a GPT-2"):
        FrozenModel(*classifier, tuned_layers=1, temperature=1)
    gpt2 = load_frozen(run, "policy", policy, "AutoModelForCausalLM")
    with pytest.raises(ToolkitError, match="is 3, but the model has 2"):
        FrozenModel(*gpt2, tuned_layers=3, temperature=1)
    with pytest.raises(ToolkitError, match="the model holds 1024 in all"):
        Sampler(FrozenModel(*gpt2, tuned_layers=2, temperature=1), None, new_tokens=1024).check_room(["The"])

    for path in tmp_path.glob("reward/tokenizer*"):
        path.unlink()
    with pytest.raises(ToolkitError, match=r"has no tokenizer|cannot be loaded"):
        load_frozen(run, "reward", reward, "AutoModelForSequenceClassification")
