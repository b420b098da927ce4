"""`compile=true` in the built-in experiments, with the real compiler."""

import pytest
from safetensors.torch import load_file

from harness import rows, toolkit

TINY = {
    "dialog_lm": [
        *("batch_size=4", "micro_batch_size=2", "data.held_out=0.01", "samples={count:1,new_tokens:4}"),
        "model={depth:2,width:8,heads:1,context:40}",
    ],
    "mipnerf_dyn": [
        *("batch_size=16", "micro_batch_size=8", "data.downscale=16", "evaluation.animation_frames=0"),
        "model={intervals:4,octaves:1,field:{depth:1,width:8},warp:false}",
    ],
    "mipnerf_pose": [
        *("batch_size=2", "rays_per_view=8", "data.downscale=8", "evaluation.views=1", "pos_enc=narf"),
        "model={intervals:4,octaves:1,field:{depth:1,width:8}}",
    ],
}


@pytest.mark.long
@pytest.mark.parametrize("experiment", TINY)
def test_a_compiled_run_verifies_and_follows_the_plain_one(experiment, tmp_path):
    train = ["train", experiment, *TINY[experiment], "steps=4", "checkpoint.every=2", "nproc=1"]
    logging = {"TORCH_LOGS": "graph_code"}
    said = toolkit(*train, "compile=true", "run_dir=on", cwd=tmp_path, env=logging, timeout=900).output
    assert said.count("TRACED GRAPH") == 1
    assert "Dynamo detected" not in said
    toolkit("verify", "on", cwd=tmp_path, timeout=900)
    toolkit(*train, "run_dir=off", cwd=tmp_path)

    on, off = ([row["loss"] for row in rows(tmp_path / run) if "loss" in row] for run in ("on", "off"))
    # Compiled code draws other random numbers, and mipnerf_dyn's jitter is inside it.
    assert on == pytest.approx(off, rel=0.3 if experiment == "mipnerf_dyn" else 1e-3)
    on, off = (
        load_file(max((tmp_path / run).glob("checkpoints/step-*")) / "model.safetensors") for run in ("on", "off")
    )
    assert on.keys() == off.keys()
