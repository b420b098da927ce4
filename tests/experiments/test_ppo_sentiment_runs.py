"""The experiment through the real command, on tiny models that the tests make."""

import json
import shutil
from contextlib import nullcontext
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from experiments.tiny import sentiment
from experiments.tiny_models import save_tiny_models
from safetensors.torch import load_file, save_file

from toolkit import ToolkitError
from toolkit.experiments.ppo_sentiment.policy import FrozenModel
from toolkit.experiments.ppo_sentiment.pretrained import load_frozen
from toolkit.experiments.ppo_sentiment.reward import Reward
from toolkit.experiments.ppo_sentiment.rollouts import Sampler

from harness import refused, rows


@pytest.fixture
def ppo(once):
    return sentiment(once, "ppo")


@pytest.fixture
def reference(ppo, once):
    return ppo.reference(once)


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


def test_some_steps_stop_their_updates_early_and_some_do_not(reference):
    """Otherwise the test of invariance would miss one of the two."""
    assert {2, 3} <= {row["updates"] for row in rows(reference)[1:]}


@pytest.mark.long
@pytest.mark.parametrize("backend", ["backend=exact", "backend=deepspeed deepspeed.stage=3"])
def test_cloning_learns_too(once, tmp_path, backend):
    if "deepspeed" in backend and not find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    sentiment(once, "bc").train("steps=16", *backend.split(), "nproc=1", cwd=tmp_path)
    assert rows(tmp_path / "run")[-1]["val/reward_gain"] > 0.15
    assert saved_parts(tmp_path / "run") == {"blocks.0", "norm"}


def test_eval_repeats_the_best_score_and_predict_continues_a_prompt(ppo, reference, tmp_path):
    output = shutil.copytree(reference, tmp_path / "run") / "output"
    ppo.toolkit("eval", "run", "nproc=1", cwd=tmp_path)
    best = max(row.get("val/reward", 0) for row in rows(reference))
    assert rows(next(output.glob("eval-*")))[-1]["val/reward"] == best
    ppo.toolkit("predict", "run", "nproc=1", "predict.prompt='The book'", "evaluation.episodes=3", cwd=tmp_path)
    texts = [each["text"] for each in samples(next(output.glob("predict-*/samples.jsonl")))]
    assert len(set(texts)) == 3
    assert all(text.startswith("The book") for text in texts)


def test_inherited_blocks_cannot_land_at_another_depth(ppo, reference, tmp_path):
    command = ppo.command(f"init_from={reference}", "policy.tuned_layers=2", "steps=1", "nproc=1")
    assert "starts from the weights of 1" in refused(*command, cwd=tmp_path, preload=ppo.preload)


@pytest.mark.long
def test_inherited_blocks_follow_their_model_to_another_folder_but_fit_no_other_model(ppo, reference, tmp_path):
    moved = shutil.copytree(rows(reference)[0]["policy_model"], tmp_path / "moved")
    overrides = [f"init_from={reference}", "policy.model=moved", "steps=0", "evaluation.episodes=1", "nproc=1"]
    ppo.train(*overrides, "precision=fp64", "run_dir=accepted", cwd=tmp_path)
    weights = load_file(moved / "model.safetensors")
    weights["transformer.h.0.mlp.c_fc.weight"] = 2 * weights["transformer.h.0.mlp.c_fc.weight"]
    save_file(weights, moved / "model.safetensors", {"format": "pt"})
    assert "on top of another model" in refused(*ppo.command(*overrides), cwd=tmp_path, preload=ppo.preload)


def test_unfit_models_are_refused_by_name(tmp_path):
    save_tiny_models(tmp_path)
    run = SimpleNamespace(main_first=nullcontext, log=dict, device="cpu")
    policy, reward = str(tmp_path / "policy"), str(tmp_path / "reward")
    with pytest.raises(ToolkitError, match=r"has no weights for score\.weight"):
        load_frozen(run, "reward", policy, "AutoModelForSequenceClassification")
    with pytest.raises(ToolkitError, match="cannot be loaded"):
        load_frozen(run, "policy", reward, "AutoModelForCausalLM")
    kept = SimpleNamespace(dir=tmp_path, keep=lambda name, make: make())
    with pytest.raises(ToolkitError, match="~no-such-user/a cannot be loaded"):  # nor is it a name on the hub
        load_frozen(kept, "policy", "~no-such-user/a", "AutoModelForCausalLM")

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
