"""DDP and ZeRO stages 2 and 3: the same bits at the same rank count, and an honest record at another."""

import pytest
import safetensors.torch
import torch

from harness import copy_as_if_killed, long, refused, rows, show, toolkit

BACKENDS = {"ddp": ["backend=ddp"]} | {
    f"zero{stage}": ["backend=deepspeed", f"deepspeed.config=zero{stage}", "branching=0"] for stage in (2, 3)
}


def train(project, backend, *overrides):
    toolkit("train", "tricky", "steps=25", "run_dir=run", *BACKENDS[backend], *overrides, cwd=project)
    return project / "run"


def tensors_of(checkpoint, stem):
    parts = map(safetensors.torch.load_file, checkpoint.glob(f"{stem}*.safetensors"))
    return {name: tensor for part in parts for name, tensor in part.items()}


@pytest.mark.parametrize(
    ("backend", "precision"),
    [
        *(long("ddp", "fp32"), long("ddp", "bf16"), long("ddp", "fp16")),
        *(long("zero2", "fp32"), long("zero2", "bf16"), long("zero2", "fp16")),
        *(long("zero3", "fp32"), ("zero3", "bf16"), long("zero3", "fp16")),
    ],
)
def test_a_resume_is_exact(project, backend, precision):
    run = train(project, backend, f"precision={precision}", f"nproc={3 if precision == 'fp32' else 2}")
    copy = copy_as_if_killed(run, project / "copy")
    toolkit("resume", "copy", "nproc=auto", cwd=project)
    assert rows(copy) == rows(run)
    assert (show(copy)["digest"], show(copy)["guarantee"]) == (show(run)["digest"], "repeatable")
    assert bool(show(run)["metrics"].get("overflows")) == (precision == "fp16")


@pytest.mark.parametrize(("backend", "nproc"), [("zero2", 1), long("zero3", 4)])
def test_another_rank_count_goes_on_and_is_recorded(project, backend, nproc):
    run = train(project, backend, "nproc=2")
    copy = copy_as_if_killed(run, project / "copy")
    assert "guarantee is now 'recorded'" in toolkit("resume", "copy", f"nproc={nproc}", cwd=project).stdout
    assert show(copy)["attempts"][1]["changes"] == [f"nproc: was 2, is {nproc}"]
    # The first step after the resume starts from equal weights; the rest need equal moments too.
    assert rows(copy)[21]["loss"] == rows(run)[21]["loss"]
    for file in ("model", "training-state"):
        ours, theirs = (tensors_of(each / "checkpoints" / "step-00000025", file) for each in (copy, run))
        # Before BatchNorm a bias has no gradient but rounding noise, which Adam then follows.
        noisy = ("body.0.bias", "body.1.running_mean", "state/1/")
        kept = [name for name in ours if not any(part in name for part in noisy)]
        assert ours.keys() == theirs.keys()
        torch.testing.assert_close([ours[name] for name in kept], [theirs[name] for name in kept], atol=1e-4, rtol=1e-3)
    toolkit("eval", "run", "nproc=3", cwd=project)
    assert rows(run / "output" / "eval-step25")[0]["final/loss"] == rows(run)[-1]["final/loss"]


def test_micro_batches_that_use_different_parameters_are_refused(project):
    assert "used different parameters" in refused(
        "train", "tricky", "backend=deepspeed", "deepspeed.stage=2", "nproc=2", cwd=project
    )


def test_choosing_speed_shows_in_the_guarantee(project):
    toolkit("train", "checks", "case=benchmark", "determinism.cudnn_benchmark=true", "run_dir=run", cwd=project)
    assert show(project / "run")["guarantee"] == "recorded"


def test_a_bad_config_is_refused_before_ranks_start(project):
    (project / "ds.json").write_text('{"zero_optimisation": {"stage": 2}}')
    arguments = ("train", "tricky", "backend=deepspeed", "deepspeed.config=ds.json")
    assert "Did you mean 'zero_optimization'?" in refused(*arguments, cwd=project)
    (project / "ds.json").write_text('{"train_batch_size": 32}')
    assert "train_batch_size=32, which conflicts with batch_size=28" in refused(*arguments, cwd=project)
    assert not (project / "runs").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            "{optimizer:{type:AdamW,params:{lr:0.5}}}",
            "optimizer.params.lr=0.5, which conflicts with the learner 'model'",
        ),
        ("{zero_optimization:{stage:1,overlap_com:true}}", "Did you mean 'overlap_comm'?"),
    ],
)
def test_what_only_a_rank_can_check_gets_one_message_too(project, config, message):
    assert message in refused(
        "train", "tricky", "backend=deepspeed", f"deepspeed.config={config}", "nproc=1", cwd=project
    )
