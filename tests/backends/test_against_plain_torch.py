"""Two learners, ragged weights, groups, clipping and edited weights: each backend must do what plain PyTorch does."""

import json

import pytest

from harness import long, rows, show, toolkit

# The largest gap in any weight after 20 steps, as docs/guides/shard.md states it.
TOLERANCE = 1e-5
PARAMETERS = 21_049
# As Hugging Face's guide to its Trainer lays such a file out.
FOR_TRAINER = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "cpu", "pin_memory": True},
        "overlap_comm": True,
        "sub_group_size": 1e9,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "steps_per_print": 2000,
    **dict.fromkeys(["gradient_accumulation_steps", "gradient_clipping", "train_batch_size"], "auto"),
}
STAGE_ONE_OFFLOAD = "deepspeed.config={zero_optimization:{stage:1,offload_optimizer:{device:cpu}}}"


@pytest.mark.parametrize(
    ("overrides", "shards_moments", "shards_weights"),
    [
        ("backend=exact", False, False),
        ("backend=ddp nproc=5", False, False),  # rank 2's one micro-batch has no weight
        long("backend=deepspeed deepspeed.config=zero0", False, False),
        long("backend=deepspeed deepspeed.stage=1", True, False),
        long(f"backend=deepspeed {STAGE_ONE_OFFLOAD}", True, False),
        long("backend=deepspeed deepspeed.stage=2", True, False),
        long("backend=deepspeed deepspeed.config=zero2_offload", True, False),
        long("backend=deepspeed deepspeed.config=zero3", True, True),
        ("backend=deepspeed deepspeed.config=for_trainer.json", True, True),
    ],
)
def test_weights_follow_plain_torch(project, overrides, shards_moments, shards_weights):
    (project / "for_trainer.json").write_text(json.dumps(FOR_TRAINER))
    env = {"TORCH_EXTENSIONS_DIR": str(project / "extensions")}
    toolkit("train", "versus", "nproc=3", "run_dir=run", *overrides.split(), cwd=project, env=env)
    metrics = show(project / "run")["metrics"]
    assert metrics["gap"] < TOLERANCE
    first = rows(project / "run")[0]
    assert 0.05 < first["writer/grad_norm"] == pytest.approx(first["plain_grad_norm"], rel=1e-5)
    assert (metrics["moments_held"] < 0.4 * PARAMETERS) == shards_moments
    assert (metrics["weights_held"] < 0.1 * PARAMETERS) == shards_weights
    assert not (project / "extensions").exists(), "something was compiled"
    if "deepspeed" in overrides:
        recorded = (project / "run" / "cfgs" / "deepspeed-writer.json").read_text()
        assert '"auto"' not in recorded
        assert json.loads(recorded)["zero_optimization"].get("reduce_bucket_size", 0) < 2 * PARAMETERS
        assert "train_micro_batch_size_per_gpu: unset -> 2" in (project / "run" / "logs" / "launcher.log").read_text()


@pytest.mark.parametrize(
    ("precision", "dtype", "backend"),
    [
        ("fp16", "torch.float16", "deepspeed"),
        long("bf16", "torch.bfloat16", "deepspeed"),
        ("bf16", "torch.bfloat16", "ddp"),
    ],
)
def test_half_precision_computes_in_half_and_leaves_inputs_alone(project, precision, dtype, backend):
    config = "deepspeed.config={fp16:{enabled:auto,auto_cast:true,initial_scale_power:8},zero_optimization:{stage:2}}"
    toolkit("train", "versus", f"backend={backend}", f"precision={precision}", config, "run_dir=run", cwd=project)
    metrics = show(project / "run")["metrics"]
    assert metrics["computed_in"] == dtype
    assert TOLERANCE < metrics["gap"] < 2e-2
    assert metrics.get("writer/loss_scale") == (256 if precision == "fp16" else None)
