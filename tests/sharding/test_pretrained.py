"""Hugging Face's models train sharded, verify on one rank, and load from the shared checkpoint."""

import pytest
import torch

from toolkit import open_run

from harness import toolkit


@pytest.mark.long
@pytest.mark.parametrize("name", ["llama", "openai-community/gpt2"])
def test_a_model_is_fine_tuned_on_three_ranks_and_verified_on_one(programs, tmp_path, name):
    from transformers import AutoConfig, AutoModelForCausalLM

    if name != "llama":
        try:
            AutoConfig.from_pretrained(name)
        except OSError:
            pytest.skip("needs the Hugging Face hub")
    run = tmp_path / "run"
    overrides = ("entry=pretrained.main", f"+model={name}", "nproc=3", f"run_dir={run}")
    toolkit("train", "probes.yaml", *overrides, cwd=programs, timeout=1200)
    toolkit("verify", run, "nproc=1", cwd=programs, timeout=1200)
    config = AutoConfig.from_pretrained(run / "output")
    loaded = AutoModelForCausalLM.from_pretrained(run / "checkpoints/step-00000003", config=config).state_dict()
    weights = open_run(run).weights()
    assert loaded.keys() == weights.keys()
    assert all(torch.equal(loaded[key], weights[key]) for key in weights)
